"""Recognises what a word processor does to a policy file, so that the error names that and not its symptom."""

import re
import unicodedata

from counterfoil.gateway.policy.faults import Fault

_FORMATS = {
    b"PK\x03\x04": "a Word, Pages or OpenDocument file",
    b"\xd0\xcf\x11\xe0": "a Word 97 document",
    b"{\\rtf": "rich text (RTF)",
    b"%PDF": "a PDF",
    b"<!DOCTYPE": "HTML",
    b"<html": "HTML",
    b"<?xml": "XML",
    b"\xff\xfe": "UTF-16, not UTF-8",
    b"\xfe\xff": "UTF-16, not UTF-8",
}
_ASCII_EQUIVALENTS = {
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"'),
    **dict.fromkeys("\u2018\u2019\u201a\u201b", "'"),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\u2022\u25e6\uf0b7", "-"),
    **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060", ""),
    "\uff1a": ":",
}
# Comments and quoted values may hold any character, so they are matched only to be skipped.
_TYPOGRAPHY = re.compile(rf"""(?:^|[ \t])#.*|"[^"]*"|'[^']*'|([{"".join(_ASCII_EQUIVALENTS)}])""")


def detect_document_format(data: bytes) -> Fault | None:
    """Return a fault if `data` starts with the signature of a format other than UTF-8 text."""
    for signature, description in _FORMATS.items():
        if data.startswith(signature):
            return Fault(None, f"the file is {description}", "Save it as plain text in UTF-8.")
    return None


def replace_typography(text: str) -> tuple[str, list[Fault]]:
    """Return `text` with ASCII for its typographic characters, and a fault for the first one of each line."""
    lines, faults = text.split("\n"), []
    for index, line in enumerate(lines):
        if characters := [character for character in _TYPOGRAPHY.findall(line) if character]:
            lines[index] = _TYPOGRAPHY.sub(lambda match: _ASCII_EQUIVALENTS.get(match[0], match[0]), line)
            character, equivalent = characters[0], _ASCII_EQUIVALENTS[characters[0]]
            name = unicodedata.name(character, "bullet").lower()
            fix = f"Replace it with the ASCII {unicodedata.name(equivalent).lower()}" if equivalent else "Remove it"
            cause = f"there is a {name} (U+{ord(character):04X}), as a word processor writes"
            faults.append(Fault(index + 1, cause, f"{fix}, in a plain-text editor."))
    return "\n".join(lines), faults
