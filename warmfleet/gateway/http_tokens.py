"""The routes that turn text into tokens and back, and run no model."""

from warmfleet.api import checks
from warmfleet.api.limits import MAX_TEXT_TOKENS
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects import ChatTranslation, CompletionTranslation
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.translation import Origin, Translation
from warmfleet.frontend.budget import TEXT_BYTES, TOKEN_BYTES
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.http_exchange import HttpExchange


async def tokenize(exchange: HttpExchange) -> None:
    """vLLM's: the body of a chat or of a completion."""
    body, frontend = await exchange.json(), exchange.frontend
    wanted = body.pop("return_token_strs", None)
    has_pieces = await exchange.parse(lambda: checks.flag("return_token_strs", wanted or False))
    is_chat = body.get("messages") is not None
    tokens = await _tokens(exchange, ChatTranslation if is_chat else CompletionTranslation, body)
    exchange.account.hold_reply("prompt", TOKEN_BYTES * len(tokens) * (1 + has_pieces))

    def shape(is_large: bool) -> bytes:
        ids = tokens.tolist()
        pieces = list(map(frontend.preparer.tokenizer.piece, ids)) if has_pieces else None
        sizes = {"count": len(ids), "max_model_len": frontend.info.max_model_len}
        return encode({**sizes, "tokens": ids, "token_strs": pieces}, is_large)

    await exchange.respond(await exchange.shape(shape))


async def count_tokens(exchange: HttpExchange) -> None:
    """Anthropic's: the body of a message, which needs no `max_tokens` here."""
    tokens = await _tokens(exchange, exchange.dialect, await exchange.json() | {"max_tokens": 1})
    await exchange.respond(encode({"input_tokens": len(tokens)}))


async def detokenize(exchange: HttpExchange) -> None:
    body, info = await exchange.json(), exchange.frontend.info
    tokenizer = exchange.frontend.preparer.tokenizer

    def read() -> tuple[list[int], int]:
        for name in sorted(body.keys() - {"model", "tokens"}):
            raise InvalidRequestError(name[:100], "there is no such parameter.")
        limit = max(MAX_TEXT_TOKENS, info.max_model_len)
        ids = checks.token_ids("tokens", body.get("tokens"), info.vocab_size, limit).tolist()
        return ids, sum(map(len, map(tokenizer.token_bytes, ids)))

    ids, num_bytes = await exchange.parse(read)
    exchange.account.hold_reply("tokens", TEXT_BYTES * num_bytes)
    data = await exchange.shape(
        lambda is_large: encode({"prompt": tokenizer.decode(ids)}, is_large)
    )
    await exchange.respond(data)


def describe_tokenizer(frontend: Frontend) -> Json:
    """Returns vLLM's `/tokenizer_info`, from which lm-eval learns the tokens that end a text."""
    template = frontend.preparer.template
    # A client may look for a name before it asks whether the model has such a token.
    special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"))
    return {
        **special_tokens,
        **template.special_tokens,
        "tokenizer_class": "TokenizersBackend",  # in transformers, of every tokenizer that we run
        "model_max_length": frontend.info.max_model_len,
        "chat_template": template.source,
    }


async def _tokens(exchange: HttpExchange, dialect: type[Translation], body: Json) -> Tokens:
    def read() -> Translation:
        translation = dialect(body, Origin(exchange.request_id, exchange.tenant))
        if len(translation.call.requests) > 1:
            raise InvalidRequestError("prompt", "must be one prompt.")
        return translation

    translation = await exchange.parse(read)
    with translation.naming_fields():
        return await exchange.frontend.tokenize(translation.call.requests[0])
