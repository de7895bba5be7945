"""Generates the arguments of tool calls, with all that is hard to spell, and schemas that fit."""

from warmfleet.chat.schemas import JSON_TYPES

PIECES = [*"abnu1 ,=/'\"\\\n\t\r\x01()[]{}<>é\u200b😀\U000e0001", "', ", '")', "None", "\\n"]
SCALARS = [None, True, False, 0, -3, 1.5, 2.5e-8, 10**15]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(6)))


def random_value(rng, depth=0):
    kind = rng.choice(["text", "text", "scalar", *(["list", "dict"] if depth < 3 else [])])
    size = range(rng.randrange(3))
    if kind == "list":
        return [random_value(rng, depth + 1) for _ in size]
    if kind == "dict":
        return {random_text(rng): random_value(rng, depth + 1) for _ in size}
    return random_text(rng) if kind == "text" else rng.choice(SCALARS)


def random_schema(rng, value):
    """One that states the value's type, and by chance holds it to more."""
    schema = {"type": JSON_TYPES[type(value)]}
    if rng.random() < 0.4:
        return schema
    # llguidance writes a listed number in plain decimals, and Python may give it an exponent.
    if rng.random() < 0.3 and "e-" not in repr(value):
        return schema | {"enum": [value]}
    if isinstance(value, str):
        return schema | {"minLength": len(value), "maxLength": len(value)}
    if isinstance(value, list):
        return schema | {"items": {"anyOf": [random_schema(rng, each) for each in value] or [{}]}}
    if isinstance(value, dict):
        return schema | {"properties": {key: random_schema(rng, value[key]) for key in value}}
    return schema


def random_call(rng, num_arguments):
    """Returns arguments, and a schema for them."""
    arguments = {f"p{index}": random_value(rng) for index in range(num_arguments)}
    properties = {key: random_schema(rng, value) for key, value in arguments.items()}
    return arguments, {"type": "object", "properties": properties}
