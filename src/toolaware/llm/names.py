"""Tool names in the form that every provider accepts."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from zlib import crc32

MAX_LENGTH = 64

_ALLOWED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # Gemini is the one that minds the first character
_OTHER = re.compile(r"[^A-Za-z0-9_-]")


def wire_names(names: Iterable[str]) -> dict[str, str]:
    """Each registry name's name on the wire. No two are alike, and the order given makes no difference.

    A name that is allowed stays. `calendar.listEvents` becomes `calendar_listEvents`, with a checksum added
    only where that is taken or too long, or where the name is not ASCII.
    """
    return {**_wire_names(*names)}


@lru_cache(maxsize=128)
def _wire_names(*names: str) -> dict[str, str]:
    wire = {name: name for name in names}
    taken = set(filter(_ALLOWED.fullmatch, wire))
    for name in sorted(wire.keys() - taken):
        plain = _OTHER.sub("_", unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode())
        if not _ALLOWED.match(plain):
            plain = f"_{plain}"
        candidate, checksum = plain, 0
        while candidate in taken or len(candidate) > MAX_LENGTH or not (checksum or name.isascii()):
            checksum = crc32(name.encode(errors="replace"), checksum + 1)
            # The end of a long name is kept: it is the tool, after the server and the group.
            stem = plain if len(plain) <= 55 else f"{plain[:20]}_{plain[-34:]}"
            candidate = f"{stem}_{checksum:08x}"
        taken.add(candidate)
        wire[name] = candidate
    return wire


def registry_names(names: Iterable[str]) -> dict[str, str]:
    """The way back, from each name on the wire."""
    return {wire: name for name, wire in wire_names(names).items()}
