"""How large a request may be. Past any of these it is refused before it is tokenised."""

MAX_MESSAGE_BYTES = 16 * 2**20  # a gRPC message or an HTTP body
MAX_CHARS_PER_TOKEN = 32  # times the context's length: the most text that a prompt may have
MAX_CHAT_ITEMS = 16384  # messages, and tools
MAX_CHOICES = 128  # `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_LOGPROBS = 20  # alternatives for each token
MAX_SALT_CHARS = 1024
MAX_REQUEST_ID_CHARS = 128
MAX_CONSTRAINT_CHARS = 256 * 2**10  # a schema, or all choices together
MAX_REGEX_CHARS = 2048  # a regular expression, in a schema too
MAX_SCHEMA_VALUES = 16384  # JSON values in a schema; also the number of choices
MAX_SCHEMA_WIDTH = 1024  # entries in one object or list of a schema
MAX_SCHEMA_PROPERTIES = 4096  # in all of its objects together
MAX_PATTERN_PROPERTIES = 16  # in one object
MAX_REFERENCE_DEPTH = 1024  # the depths at which a schema's different `$ref`s stand, added up
MAX_JSON_FIELD_CHARS = 2**20  # each gRPC field that holds JSON
MAX_JSON_VALUES = 2**21  # in a body, or in all the JSON strings of a request
JSON_VALUE_WEIGHT = 8  # what a value counts as, unless it is an integer
MAX_JSON_DEPTH = 64  # of a schema, a tool or a message
MAX_UNREAD_TOKENS = 2**16  # how far a stream's reader may fall behind before the stream is ended
