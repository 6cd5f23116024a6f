"""Ways to damage bytes, JSON and records. Most get past the checksums, to reach the parsers."""

import copy
import io
import json
import struct
import zipfile
import zlib

import numpy as np

from shmreplay.memory import header

ODD_INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 3, 255, 2**31, 2**32, 2**60, 2**62, 2**63 - 1]
ODD_VALUES = [
    *ODD_INTEGERS,
    *[10**400, 0.5, 1e300, float("nan"), float("inf"), None, True],
    *["", "O", "V8", "float128", "\ud800", [], [[]], [-1], [2**40], {}, {"kind": "Rank"}],
]


def in_bytes(rng, data):
    data = bytearray(data)
    at, span = rng.randrange(len(data)), rng.choice([1, 2, 4, 8, 64])
    match rng.randrange(6):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            data[at : at + span] = rng.randbytes(span)
        case 2:
            data[at : at + span] = rng.choice([b"\0", b"\xff"]) * span
        case 3:
            del data[at : at + span]
        case 4:
            data[at:at] = rng.randbytes(span)
        case 5:
            del data[at:]
    return bytes(data)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def in_json(rng, text):
    document = json.loads(text)
    node, key = rng.choice(list(_places(document)))
    if rng.random() < 0.2:
        del node[key]
    elif type(node[key]) is int and rng.random() < 0.4:
        node[key] += rng.choice([-1, 1])
    else:
        node[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return json.dumps(document).encode()


def with_new_checksum(data):
    return data[:-8] + b"%08x" % zlib.crc32(data[:-8] + b"0" * 8)


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        return {name[:-4]: np.load(file.open(name)) for name in file.namelist()}


def packed(members, version=1, **options):
    with zipfile.ZipFile(data := io.BytesIO(), "w", **options) as file:
        file.comment = b"shmreplay checkpoint %d crc32 00000000" % version
        for name, array in members.items():
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return with_new_checksum(data.getvalue())


def in_manifest(rng, members, version=1):
    text = rng.choice([in_json, in_json, in_json, in_bytes])(rng, members["manifest"].tobytes())
    return packed({**members, "manifest": np.frombuffer(text, np.uint8)}, version)


def in_records(rng, members, version=1):
    """Change an id, link, mark, priority or frame id, or lose or repeat a record."""
    name = rng.choice([name for name in members if members[name].dtype.names])
    records = members[name].copy()
    at = rng.randrange(len(records))
    structural = ("id", "previous", "marks", "priority", "field0", "field4")
    column = rng.choice([column for column in records.dtype.names if column in structural])
    if rng.random() < 0.2:
        records = rng.choice([np.delete(records, at), np.insert(records, at, records[at])])
    elif column == "priority":
        records[column][at] = rng.choice([np.nan, np.inf, -1, -0.0, 3e38])
    else:
        value = rng.choice([*ODD_INTEGERS, *range(12, 50)])
        records[column][at] = np.int64(value).astype(records[column].dtype)
    return packed({**members, name: records}, version)


def in_segments(rng, members, version):
    """Change any bytes of the compressed frames, or give one of their words an odd value."""
    words = members["segments0"].view(np.int64).copy()
    words[rng.randrange(len(words))] = rng.choice(
        [*ODD_INTEGERS, *range(2000)][: rng.choice([13, None])]
    )
    data = rng.choice([words.tobytes(), in_bytes(rng, members["segments0"].tobytes())])
    return packed({**members, "segments0": np.frombuffer(data, np.uint8)}, version)


def in_header_json(rng, block):
    """A block's header with other settings, and a checksum that fits them."""
    (length,) = struct.unpack_from("<I", block, 12)
    text = rng.choice([in_json, in_json, in_json, in_bytes])(rng, block[28 : 28 + length])
    prefix = block[:12] + struct.pack("<I", len(text)) + block[16:24]
    return (prefix + struct.pack("<I", zlib.crc32(text)) + text).ljust(header.PAGE, b"\0")
