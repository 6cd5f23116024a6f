"""The container: an uncompressed zip of `.npy` members, with a checksum over the whole file.

The zip's comment ends the file: `shmreplay checkpoint <version> crc32 <8 hex digits>`. The CRC-32
is taken with its own digits as zeros. A reader checks it before it parses anything.
"""

import contextlib
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

import numpy as np

from shmreplay.errors import FormatError
from shmreplay.memory import files
from shmreplay.memory.files import OpenFile, open_file
from shmreplay.memory.linux import require_linux
from shmreplay.support.text import printable

FORMAT_VERSIONS = (1, 2, 3)

_UNSET = b"0" * 8
_TRAILER = re.compile(rb"shmreplay checkpoint (\d{1,9}) crc32 ([0-9a-f]{8})\Z")
_TRAILER_BYTES = 64
_READ_BYTES = 1 << 20
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_ERRORS = (zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError, OverflowError)


class _ChecksummedFile:
    """It cannot seek, so `zipfile` never goes back over bytes that are already summed."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.nbytes = self.checksum = 0

    def write(self, data: bytes) -> int:
        rest = memoryview(data)
        # An interrupted member writes on when it is collected, and by then the file is closed.
        with contextlib.suppress(ValueError):
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
            if len(data) > _READ_BYTES:  # The disk works while we fetch and sum the next member.
                files.start_writing(self._file)
        self.checksum = zlib.crc32(data, self.checksum)
        self.nbytes += len(data)
        return len(data)

    def tell(self) -> int:
        return self.nbytes

    def flush(self) -> None:
        pass


class _Zip(zipfile.ZipFile):
    def __del__(self) -> None:
        """An unfinished archive is dropped, not closed."""


def checked_target(given: str) -> str:
    path, shown = os.path.realpath(os.path.expanduser(given)), printable(given)
    if given.endswith(os.sep) or os.path.isdir(path):
        raise IsADirectoryError(f"{shown} names a folder. Give the checkpoint a file's name.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileExistsError(f"{shown} is not a regular file. Give the checkpoint another name.")
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(f"the folder of {shown} does not exist. Create it first.")
    return path


class Draft:
    """A checkpoint being written. Until `finish`, the file has no name."""

    def __init__(self, file: OpenFile, version: int) -> None:
        self._file = file
        self._summed = _ChecksummedFile(file)
        self._zip = _Zip(cast(IO[bytes], self._summed), "w")
        self._zip.comment = b"shmreplay checkpoint %d crc32 %s" % (version, _UNSET)

    def add(self, name: str, array: np.ndarray) -> None:
        """Add a contiguous array."""
        describe = np.lib.format.write_array_header_1_0
        if array.dtype.names:  # The later header has room for many fields.
            describe = np.lib.format.write_array_header_2_0
        with self._zip.open(f"{name}.npy", "w", force_zip64=True) as member:
            describe(member, np.lib.format.header_data_from_array_1_0(array))
            member.write(array.view(np.uint8).data)

    def finish(self, path: str) -> None:
        self._zip.close()
        descriptor, end = self._file.fileno(), self._summed.nbytes
        os.pwrite(descriptor, b"%08x" % self._summed.checksum, end - len(_UNSET))
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(os.stat(path).st_mode))
        files.replace(self._file, path)


class Archive:
    """An open checkpoint. Members are read as the dtype that the caller expects."""

    def __init__(self, file: IO[bytes], shown: str, verify: bool) -> None:
        self._shown = shown
        self.nbytes = os.fstat(file.fileno()).st_size
        self._check_trailer(file, verify)
        with self._parsing("its table of contents"):
            self._zip = zipfile.ZipFile(file)

    def damaged(self, reason: str) -> FormatError:
        return FormatError(
            f"{self._shown} is damaged: {printable(reason)}. Load another checkpoint."
        )

    def read(self, name: str, dtype: np.dtype, max_bytes: int) -> np.ndarray:
        """A member's items. Its own description is skipped, never evaluated."""
        with self._parsing(f"its member {name}"):
            info = self._zip.getinfo(f"{name}.npy")
            if (
                info.compress_type != zipfile.ZIP_STORED
                or not 0 <= info.header_offset < self.nbytes
            ):
                raise ValueError("it is compressed or misplaced")
            if max(info.file_size, info.compress_size) > min(max_bytes, self.nbytes):
                raise ValueError("it is too large")
            data = self._zip.read(info)
            if not data.startswith(_NPY_MAGIC):
                raise ValueError("it is not an array")
            length = struct.Struct("<8xH" if data[6:7] == b"\x01" else "<8xI")
            return np.frombuffer(data, dtype, offset=length.size + length.unpack_from(data)[0])

    @contextlib.contextmanager
    def _parsing(self, part: str) -> Iterator[None]:
        try:
            yield
        except (*_ZIP_ERRORS, struct.error) as error:
            raise self.damaged(f"{part} cannot be read ({error})") from None

    def _check_trailer(self, file: IO[bytes], verify: bool) -> None:
        file.seek(max(self.nbytes - _TRAILER_BYTES, 0))
        trailer = _TRAILER.search(file.read(_TRAILER_BYTES))
        if not trailer:
            raise FormatError(
                f"{self._shown} is cut short, or is not a shmreplay checkpoint. "
                "Load a whole file that save() wrote."
            )
        self.version = int(trailer[1])
        if self.version not in FORMAT_VERSIONS:
            raise FormatError(
                f"{self._shown} has format version {self.version} and this release reads "
                f"versions up to {FORMAT_VERSIONS[-1]}. Upgrade shmreplay."
            )
        if verify:
            file.seek(0)
            checksum, end = 0, self.nbytes - len(_UNSET)
            for start in range(0, end, _READ_BYTES):
                checksum = zlib.crc32(file.read(min(_READ_BYTES, end - start)), checksum)
            if zlib.crc32(_UNSET, checksum) != int(trailer[2], 16):
                raise self.damaged("it fails its checksum")


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], verify: bool = True) -> Iterator[Archive]:
    require_linux()
    path = os.path.expanduser(os.fsdecode(path))
    shown = printable(path)
    if os.path.isdir(path):
        raise IsADirectoryError(f"{shown} is a folder. Give the name of a checkpoint's file.")
    # Without O_NONBLOCK a named pipe would hang.
    with (
        open_file(path, os.O_RDONLY | os.O_NONBLOCK) as opened,
        open(opened.fileno(), "rb", closefd=False) as file,
    ):
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise FormatError(f"{shown} is not a regular file. Copy the checkpoint to one first.")
        yield Archive(file, shown, verify)
