"""How large a request may be, and what it and its tenant may cost a gateway."""

# A request and its prompt.
MAX_MESSAGE_BYTES = 16 * 2**20  # a gRPC message or an HTTP body
MAX_CHARS_PER_TOKEN = 32  # times the context's length: the most text that a prompt may have
# Tokenising takes 70 bytes of memory for each byte of text. So a prompt may have MAX_TEXT_BYTES, or
# MAX_BYTES_PER_TOKEN times the context's length if that is more.
MAX_TEXT_BYTES = 2 * 2**20
MAX_BYTES_PER_TOKEN = 8
MAX_TEXT_TOKENS = 2**18  # or the context's length, if that is more
MAX_CHAT_ITEMS = 16384  # messages, tools, and documents
MAX_TOOLS = 512  # with a `tool_choice`, which HTTP always has
MAX_REQUEST_ID_CHARS = 128
MAX_POOLING_INPUTS = 2048  # texts to embed, or documents to score, in one call

# Sampling parameters.
MAX_CHOICES = 128  # `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_ALLOWED_TOKEN_IDS = 2**18
MAX_BAD_WORDS = 512
MAX_BAD_WORD_CHARS = 128
MAX_SALT_CHARS = 1024
MAX_RETENTION_S = 24 * 3600  # A longer one is shortened.

# Constraints.
MAX_CONSTRAINT_CHARS = 256 * 2**10  # a schema, a grammar, or all choices together
MAX_CALL_GRAMMAR_CHARS = 4 * 2**20  # what the schemas of enforced tools may unfold to
MAX_REGEX_CHARS = 2048  # a regular expression, in a schema too
MAX_SCHEMA_VALUES = 16384  # JSON values in a schema; also the number of choices
MAX_SCHEMA_WIDTH = 1024  # entries in one object or list of a schema
MAX_SCHEMA_PROPERTIES = 4096  # in all of its objects together
MAX_PATTERN_PROPERTIES = 16  # in one object
MAX_REFERENCE_DEPTH = 1024  # the depths at which a schema's different `$ref`s stand, added up
MAX_COMPILE_S = 1.0  # of CPU time, for a constraint
MAX_COMPILE_BYTES = 128 * 2**20

# Parsing.
MAX_JSON_FIELD_CHARS = 2**20  # each gRPC field that holds JSON
MAX_JSON_VALUES = 2**21  # in a body, or in all the JSON strings of a request
JSON_VALUE_WEIGHT = 8  # what a value counts as, unless it is an integer
MAX_JSON_DEPTH = 64  # of a schema, a tool or a message
MAX_PROTOBUF_FIELDS = 2**18  # in a gRPC message; a packed list is one

# Replies, tenants and connections.
MAX_UNREAD_TOKENS = 2**16  # how far a stream's reader may fall behind before the stream is ended
MAX_REPLY_BYTES = 32 * 2**20  # as frontend/budget.py counts them
MAX_TENANT_BYTES = 256 * 2**20  # of requests and replies, past the `SMALL_BYTES` of each call
MAX_TENANT_CALLS = 16384
SMALL_BYTES = 64 * 2**10  # of a request or a reply, which takes about a millisecond
MAX_HEAD_BYTES = 64 * 2**10  # of an HTTP request's line and headers
MAX_CONNECTIONS = 8192  # on each port
CLIENT_TIMEOUT_S = 60.0  # for a client to send a request, or to go on reading
