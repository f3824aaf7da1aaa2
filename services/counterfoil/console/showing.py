"""How values look on a page. Every template escapes, and no payload is shown unredacted."""

from datetime import UTC, datetime
from decimal import Decimal
from unicodedata import category

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from counterfoil.contracts import format_money
from counterfoil.gateway import parsed
from counterfoil.runtime import redact, redact_text

MAX_SHOWN_CHARS = 20_000

_UNITS = ("d", 86_400), ("h", 3600), ("min", 60)
_TONES = {
    "good": ("fulfilled", "applied", "succeeded"),
    "warn": ("awaiting_approval", "held", "unknown", "parked", "retrying", "waiting", "paused"),
    "bad": ("refused", "denied", "failed", "dead"),
    "busy": ("pending", "unsent", "scheduled", "dispatching", "reconciling"),
}

# Decimals, so that no number is shown rounded.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def document(value: object) -> str:
    """JSON, or a value read from it, redacted and laid out."""
    if isinstance(value, bytes | msgspec.Raw):
        try:
            value = _decode(value)
        except ValueError, RecursionError, ArithmeticError:
            return f"{len(bytes(value)):,} bytes that are not JSON, and so cannot be redacted."
    text = msgspec.json.format(_encode(redact(value)), indent=2).decode()
    left_out = len(text) - MAX_SHOWN_CHARS
    return text if left_out <= 0 else f"{text[:MAX_SHOWN_CHARS]}\n… and {left_out:,} more characters"


def duration(seconds: float) -> str:
    for unit, length_s in _UNITS:
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:,.0f} {unit}"
    return f"{seconds:.0f} s"


def relative(moment: datetime) -> str:
    ahead_s = (moment - datetime.now(UTC)).total_seconds()
    return f"in {duration(ahead_s)}" if ahead_s > 0 else f"{duration(-ahead_s)} ago"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def tone(state: str) -> str:
    return next((tone for tone, states in _TONES.items() if state in states), "plain")


def _visible(value: object) -> object:
    """An invisible or direction-changing character could pass one account off as another, so it is spelt out."""
    if type(value) is not str or value.isprintable():
        return "" if value is None else value
    hidden = {char for char in value if category(char) in ("Cc", "Cf", "Cs")} - set("\n\t")
    return value.translate({ord(char): ascii(char)[1:-1] for char in hidden})


templates = Environment(
    loader=PackageLoader("counterfoil.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= {
    "counted": counted,
    "document": document,
    "duration": duration,
    "last_line": lambda text: text.rpartition("\n")[2],
    "moment": datetime.fromisoformat,
    "parsed": parsed,
    "money": format_money,
    "number": "{:,.0f}".format,
    "redacted": redact_text,
    "relative": relative,
    "tone": tone,
    "utc": lambda moment: moment.astimezone(UTC),
    "words": lambda name: name.replace("_", " ").capitalize(),
}
templates.tests["past"] = lambda moment: moment <= datetime.now(UTC)
