"""Finds personal data and API keys in text.

Time is linear in the text: every pattern is either bounded, or can start only where a run of its characters starts.
"""

import re
from collections.abc import Callable
from string import ascii_letters, digits

# Most text: an id; or no @, and either one run of digits that is too short for a card, or too few for anything.
_is_plain = re.compile(
    r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|[^0-9@+]*+[0-9]{0,12}+[^0-9@]*+|[^0-9@]*+(?:[0-9][^0-9@]*+){0,7}"
).fullmatch

_API_KEY = re.compile(r"cf_[\w-]{32,}|\b[sr]k_(?:live|test|org)_[\w*]+|\b[Bb]earer [\w.~+/=-]{16,}", re.ASCII)
_SECRET_ASSIGNMENT = re.compile(
    r"""((?:pass(?:word|wd|phrase)|pwd|secret|token|api[_-]?key)[ ]?=[ ]?)(?:"[^"]{0,512}"|'[^']{0,512}'|[^\s&;]++)""",
    re.ASCII | re.IGNORECASE,
)
# HTTP clients quote the URL in their errors, with any password and key in it.
_URL = re.compile(r"""://(?:[^\s/?'"]{0,512}@)?(?P<place>[^\s?'"]*+)(?P<query>\?[^\s'"]++)?""")
_EMAIL = re.compile(r"(?<![\w.%+-])(?=[\w.%+-])(?:[\w.%+-]*+@(?:[\w-]++\.){1,16}[^\W\d_][\w-]*[^\W_])+")
_NUMBER = re.compile(
    r"""
    # Matched only to be stepped over: some ids hold a valid card number or IBAN by chance.
      (?P<id> [\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12} | (?<![\da-f])[\da-f]{32,} | key_[\da-f]{16} )
    | (?<![a-z\d])
      (?P<iban> [a-z]{2}\d\d (?: [a-z\d]{11,30} | (?:[ -][a-z\d]{4}){2,7} (?:[ -][a-z\d]{1,3})? ) ) (?![a-z\d])
    | (?=[\d+(]) (?<!\d) (?:
        (?P<ssn> \d{3}-\d\d-\d{4} | \d{3}[ ]\d\d[ ]\d{4} )
      | (?P<phone>
            \+[1-9] (?:[ .()-]{0,2}\d){7,40} (?![a-f])
          | (?: \(\d{3}\)[ ]? | \d{3}[ .-] ) \d{3}[ .-]\d{4}
          | (?<!\d[.:/-]) (?: \(0[1-9]\d{0,3}\) | 0[1-9]\d{0,3} ) [ ]\d(?:[ ]?\d){5,7}
        )
      | (?<!\d\.) (?P<card> \d{13,19} | \d{4}[ -]\d{6}[ -]\d{4,5} | (?:\d{4}[ -]){3}\d{1,4}(?:[ -]\d{1,3})? )
    ) (?!\d)
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)

_LUHN_KEPT = bytes.maketrans(b"0123456789", bytes(range(10)))
_LUHN_DOUBLED = bytes.maketrans(b"0123456789", bytes([0, 2, 4, 6, 8, 1, 3, 5, 7, 9]))
_IBAN_DIGITS = str.maketrans({char: str(int(char, 36)) for char in digits + ascii_letters})


def redact_text(text: str) -> str:
    """The text, with a marker such as `[email]` for each email, phone, card, IBAN, US SSN and API key in it."""
    if "_" in text or "earer " in text:
        text = _API_KEY.sub("[api key]", text)
    if "://" in text:
        text = _URL.sub(lambda url: f"://{url['place']}{'?[query]' if url['query'] else ''}", text)
    if "=" in text:
        text = _SECRET_ASSIGNMENT.sub(r"\1[redacted]", text)
    if _is_plain(text):
        return text
    if "@" in text:
        text = _EMAIL.sub("[email]", text)
    pieces: list[str] = []
    copied = position = 0
    while match := _NUMBER.search(text, position):
        kind, (start, end) = match.lastgroup, match.span()
        if kind in _CHECKS:
            end = start + _valid_length(match[0], _CHECKS[kind])
        if kind != "id" and end > start:
            pieces += text[copied:start], f"[{kind}]"
            copied = end
        # A candidate that fails its check may overlap one that passes.
        position = max(end, start + 1)
    return "".join([*pieces, text[copied:]])


def is_card(number: str) -> bool:
    # Padded ids and timestamps begin so, and one in ten of them passes Luhn's check.
    if not 13 <= len(number) <= 19 or number.startswith(("0", "1", "20")):
        return False
    raw = number.encode()
    return sum(raw[::-2].translate(_LUHN_KEPT) + raw[-2::-2].translate(_LUHN_DOUBLED)) % 10 == 0


def _is_iban(compact: str) -> bool:
    return len(compact) >= 15 and int((compact[4:] + compact[:4]).translate(_IBAN_DIGITS)) % 97 == 1


_CHECKS: dict[str | None, Callable[[str], bool]] = {"card": is_card, "iban": _is_iban}


def _valid_length(candidate: str, is_valid: Callable[[str], bool]) -> int:
    """How much of a candidate passes its check: its last groups may be an expiry date, or the next words."""
    candidate = candidate.replace("-", " ")
    while len(candidate) >= 13:
        if is_valid(candidate.replace(" ", "")):
            return len(candidate)
        candidate = candidate.rpartition(" ")[0]
    return 0
