"""Says how a string is spelled in a Python call: for its reader, its grammar, and a history.

A string stands in either kind of quotes, has Python's escapes, and may hold raw line breaks.

LFM2.5's template puts quotes around an argument and escapes nothing, so its model has learned to
write `say(text='it's late')`. We call that kind of quote *raw*. A raw quote closes an argument only
before a comma or a parenthesis, and is text anywhere else. Strings inside a list or a dict are
always escaped, and have no raw quotes.
"""

import re

from warmfleet.chat.call_arguments import escape
from warmfleet.chat.cursor import Cursor, Emit, Step
from warmfleet.chat.grammar_rules import ANY_BYTES, literal, regex

QUOTES = ("'", '"')

_SPACE = re.compile(r"[ \t\r\n]*")
_AFTER_ARGUMENT = ",)"
_CLOSING = f"{_SPACE.pattern}[{_AFTER_ARGUMENT}]"  # what follows a raw quote that closes
_PLAIN = re.compile(r"""[^\\"']*""")
_HEX = re.compile(r"[0-9A-Fa-f]+")
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "a": "\a", "v": "\v", "\n": ""}
_ESCAPES |= {char: char for char in "\\'\""}

# The escapes that stand for one character each. Half of a surrogate pair is none.
_DIGIT = "[0-9A-Fa-f]"
_BASIC_PLANE = f"(?:[0-9A-CEFa-cef]{_DIGIT}|[Dd][0-7]){_DIGIT}{{2}}"
_ONE_CHARACTER = "|".join(
    [
        r"""\\[\\'"abfnrtv]""",
        rf"\\x{_DIGIT}{{2}}",
        rf"\\(?:u|U0000){_BASIC_PLANE}",
        rf"\\U00(?:0[1-9A-Fa-f]|10){_DIGIT}{{4}}",
        rf"\\u[Dd][89ABab]{_DIGIT}{{2}}\\u[Dd][C-Fc-f]{_DIGIT}{{2}}",
    ]
)
_OTHER_ESCAPE = r"\\[^xuU]"


def read_string(
    cursor: Cursor, emit: Emit, quote: str, is_raw: bool = False, is_enforced: bool = False
) -> Step[bool]:
    """Emits a string as JSON, from just after its opening `quote`. Returns whether it was whole."""
    follows_equals_sign = False

    def emit_plain(text: str) -> None:
        nonlocal follows_equals_sign
        follows_equals_sign = text.endswith("=")
        emit(escape(text))

    emit('"')
    while True:
        follows_equals_sign = False
        yield from cursor.run(_PLAIN, emit_plain)
        piece: str | None
        if (yield from cursor.take(quote)):
            space = yield from cursor.run(_SPACE)
            if not is_raw or (yield from cursor.peek()) in _AFTER_ARGUMENT:
                emit('"')
                return True
            # In `a='x, b='y'` the model may have left out a quote, and meant two arguments.
            is_doubtful = follows_equals_sign and not is_enforced
            piece = None if is_doubtful else escape(quote + space)
        elif (yield from cursor.take("\\")):
            piece = yield from _read_escape(cursor, quote)
        elif (yield from cursor.peek()):
            piece = escape(cursor.read(1))
        else:
            return False
        if piece is None:
            return False
        emit(piece)


def _read_escape(cursor: Cursor, quote: str) -> Step[str | None]:
    """Reads what follows a backslash, and returns it as JSON has it, or None if it is malformed."""
    if not (yield from cursor.peek()):
        return None
    char = cursor.read(1)
    if char == "/" and quote == '"':  # JSON has this escape, and Python does not.
        return char
    if char not in _NUM_HEX_DIGITS:
        # As in Python, an unknown escape keeps its backslash, which a regex's `\d` relies on.
        return escape(_ESCAPES.get(char, "\\" + char))
    digits = ""
    while len(digits) < _NUM_HEX_DIGITS[char] and (yield from cursor.peek()):
        digits += cursor.read(1)
    if len(digits) < _NUM_HEX_DIGITS[char] or not _HEX.fullmatch(digits):
        return None
    code = int(digits, 16)
    if code <= 0xFFFF:  # It stays an escape, since it may be half of a surrogate pair.
        return f"\\u{code:04x}"
    return chr(code) if code <= 0x10FFFF else None


def escape_for_raw_quotes(text: str, quote: str) -> str:
    """Escapes just what would be misread if `text` stood between two raw quotes.

    That is a backslash, and a quote that would close the argument, seem to open another, or make
    three in a row with the opening one.
    """
    misread = rf"\\|{quote}(?={_CLOSING})|(?<==){quote}|\A{quote}(?={quote}|\Z)"
    return re.sub(misread, r"\\\g<0>", text)


def escaped_text(quote: str, is_raw: bool, lengths: str = "") -> str:
    """Returns the terminal for a string's text. In `lengths`, like `{1,9}`, an escape is one."""
    plain = r"[^\\]" if is_raw else rf"[^\\{quote}]"
    options = [plain, _ONE_CHARACTER] if lengths else [plain, _ONE_CHARACTER, _OTHER_ESCAPE]
    return regex(f"(?:{'|'.join(options)}){lengths or '*'}")


def plain_text(quote: str, is_raw: bool) -> str:
    """Returns the terminal for a string's text without escapes, which a pattern can be held to."""
    return regex(r"[^\\]*" if is_raw else rf"[^\\{quote}]*")


def in_quotes(text: str, quote: str, is_raw: bool) -> str:
    """Returns the terminal for a string, given one for its text."""
    mark = literal(quote)
    if not is_raw:
        return f"{mark} ({text}) {mark}"
    closed_early = regex(rf"(?s:[^\\]|\\.)*{quote}{_CLOSING}") + f" {ANY_BYTES}"
    triple_quoted = f"{mark} ({mark} {ANY_BYTES})?"
    return f"{mark} ({text} & ~({closed_early} | {triple_quoted})) {mark}"
