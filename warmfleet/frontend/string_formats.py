"""Says which of JSON Schema's string formats and patterns can be enforced, and how."""

import re

_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_DATE = f"(?:[0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_TIME_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DATE_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_MAILBOX_WORD = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_URI_TEXT = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    """Returns the pattern for eight groups, or for at most seven around one `::`."""
    group = f"{_HEX}{{1,4}}"

    def groups(fewest: int, most: int) -> str:
        return f"(?:{group}(?::{group}){{{fewest - 1},{most - 1}}})"

    options = [groups(8, 8), f"::{groups(1, 7)}?", f"{groups(7, 7)}::"]
    options += [f"{groups(count, count)}::{groups(1, 7 - count)}?" for count in range(1, 7)]
    return f"(?:{'|'.join(options)})"


# The formats that llguidance knows in JSON, as patterns for the strings that are not JSON.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DATE_SPAN}(?:{_TIME_SPAN})?|{_TIME_SPAN}|[0-9]+W)",
    "email": rf"{_MAILBOX_WORD}(?:\.{_MAILBOX_WORD})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
}

# The first two options step over escapes and character classes, so the group finds only syntax.
_LOOKAROUND = re.compile(r"\\[^bBk1-9]|\[(?:\\.|[^\]\\])*\]?|(\\.|\(\?<?[=!])")


def is_plain_pattern(pattern: str) -> bool:
    """Whether a pattern does without look-around, word boundaries and back-references."""
    return not any(match[1] for match in _LOOKAROUND.finditer(pattern))
