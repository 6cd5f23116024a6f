"""The start of every block: what it is, how big it is, and its settings as JSON.

The magic and the version keep their place in every release, so that any release can refuse a
block of another one without touching it.
"""

import json
import os
import struct
import zlib
from typing import Any, NamedTuple

from shmreplay.errors import FormatError
from shmreplay.memory.files import OpenFile
from shmreplay.support.text import printable

MAGIC = b"SHMRPLAY"
LAYOUT_VERSIONS = (1, 2, 3)
MAX_JSON_BYTES = 32 << 20
PAGE = 4096

_PREFIX = struct.Struct("<8sIIQI")  # Magic, version, JSON bytes, body bytes, CRC-32.


class Header(NamedTuple):
    kind: str
    persist: bool
    settings: dict[str, Any]
    body_offset: int
    body_bytes: int
    version: int

    @property
    def token(self) -> Any:
        """What tells this block from any other that had or will have its name."""
        return self.settings.get("token")


def encode(
    kind: str, persist: bool, settings: dict[str, Any], body_bytes: int, version: int = 1
) -> bytes:
    """A header, padded to whole pages."""
    text = json.dumps({"kind": kind, "persist": persist, "settings": settings}).encode()
    prefix = _PREFIX.pack(MAGIC, version, len(text), body_bytes, zlib.crc32(text))
    return (prefix + text).ljust(_body_offset(len(text)), b"\0")


def read(file: OpenFile, path: str) -> Header:
    """Parse and check a block's header without mapping it."""
    descriptor = file.fileno()
    prefix = os.pread(descriptor, _PREFIX.size, 0)
    if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
        raise damaged(path, "it does not start like a shmreplay block")
    _, version, json_bytes, body_bytes, checksum = _PREFIX.unpack(prefix)
    if version not in LAYOUT_VERSIONS:
        raise FormatError(
            f"{printable(path)} has layout version {version} and this release reads versions up "
            f"to {LAYOUT_VERSIONS[-1]}. Use the release that made it; save() and load() move rows "
            "to later ones."
        )
    size, expected = os.fstat(descriptor).st_size, _body_offset(json_bytes) + body_bytes
    if json_bytes > MAX_JSON_BYTES or size < expected:  # A file may go on past its body.
        raise damaged(path, f"it has {size:,} bytes and its header asks for {expected:,}")
    text = os.pread(descriptor, json_bytes, _PREFIX.size)
    if zlib.crc32(text) != checksum:
        raise damaged(path, "its header fails the checksum")
    try:
        match json.loads(text):
            case {"kind": str(kind), "persist": bool(persist), "settings": dict(settings)}:
                return Header(
                    kind, persist, settings, _body_offset(json_bytes), body_bytes, version
                )
    except (ValueError, RecursionError):
        pass
    raise damaged(path, "its header cannot be parsed")


def damaged(path: str, reason: str) -> FormatError:
    return FormatError(f"{printable(path)} is damaged: {reason}. Remove it and load a checkpoint.")


def _body_offset(json_bytes: int) -> int:
    return -(-(_PREFIX.size + json_bytes) // PAGE) * PAGE
