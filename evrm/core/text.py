"""Turn the bytes of a file that a user saved into text."""

import json
import logging
from typing import NamedTuple

from bs4.dammit import UnicodeDammit

# It warns of lost characters when a file is merely empty.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)

_PIECE_BYTES = 2**20
_MULTIBYTE = bytes(range(0x80, 0xF5))  # what UTF-8 makes its longer characters of


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(raw: bytes) -> Decoded:
    """Read by the byte-order mark, or in the first of these encodings that fits."""
    # Statistical detectors mistake short UTF-8 files. This is a fixed order, and Latin-1 fits all.
    found = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252", "latin-1"])
    return Decoded(found.unicode_markup or "", found.original_encoding or "utf-8")


def encoding_of(raw: bytes) -> str:
    """The encoding of a file that may be cut short, or too large to hold as one string."""
    # JSON's rule tells UTF-16 and UTF-32 with a byte-order mark or without. Four NULs are padding.
    wide = json.detect_encoding(raw)
    if not wide.startswith("utf-8") and any(raw[:4]):
        return wide
    # A piece, or the file, may end inside a character.
    pieces = (raw[i : i + _PIECE_BYTES].strip(_MULTIBYTE) for i in range(0, len(raw), _PIECE_BYTES))
    return "utf-8" if all(decode(piece).encoding == "utf-8" for piece in pieces) else "windows-1252"
