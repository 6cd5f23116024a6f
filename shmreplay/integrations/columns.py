"""Named arrays in a mapping, an HDF5 file or an `.npz` file, read some rows at a time."""

import contextlib
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from shmreplay.errors import FormatError, ReplayError, SchemaError
from shmreplay.support import checks, nested
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path

BY_EPISODE = (
    "If there are arrays for each episode, add each with buffer.extend, as 'Files with arrays for "
    "each episode' in docs/integrations.md shows."
)

_MOST_PIECES_PER_READ = 16
_PIECES_PER_FORTRAN_READ = 8  # Such a read costs a system call for each value of a row.


class Column(NamedTuple):
    """An array that is not read yet. `pieces(n)` gives its rows in order, n at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Callable[[int], Iterator[np.ndarray]]
    is_written: bool = True  # HDF5 gives zeros for rows that were only declared.

    @property
    def has_rows_of_numbers(self) -> bool:
        return bool(self.shape) and self.dtype.kind in "biuf"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class DataSet:
    """An open source of columns. A member is looked at only when it is asked for.

    A "/" in a key nests as a group does.
    """

    def __init__(self, label: str, members: Mapping[Any, Any]) -> None:
        self.label = label
        self._members = members
        with _reading(label):
            self.keys = list(members.keys())

    def names_in(self, group: Path = ()) -> list[str]:
        """The names in a group, or at the top."""
        paths: list[Path] = []
        for path, member in self._reach(group) if group else [(_path(x), None) for x in self.keys]:
            paths += (
                [path + _path(key) for key in member] if isinstance(member, Mapping) else [path]
            )
        return list(dict.fromkeys(path[len(group)] for path in paths if len(path) > len(group)))

    def columns(self, name: Path) -> dict[Path, Column]:
        """The array of that name, or those in its group."""
        with _reading(f"{'/'.join(name)!r} of {self.label}"):
            return {
                path: _column(f"{'/'.join(path)!r} of {self.label}", member)
                for start, group in self._reach(name)
                for path, member in nested.leaves(group, start)
            }

    def _reach(self, name: Path) -> list[tuple[Path, Any]]:
        """The members with this name, or with one that starts with it."""

        def search(group: Mapping[Any, Any], start: Path) -> Iterator[tuple[Path, Any]]:
            for key in group:
                path = start + _path(key)
                if path[: len(name)] == name:
                    yield path, group[key]
                elif path == name[: len(path)] and isinstance(member := group[key], Mapping):
                    yield from search(member, path)

        with _reading(f"{'/'.join(name)!r} of {self.label}"):
            return list(search(self._members, ()))


def _path(key: Any) -> Path:
    return tuple(str(key).split("/"))


@contextlib.contextmanager
def opened(source: Mapping[str, Any] | str | os.PathLike[str]) -> Iterator[DataSet]:
    """The table in a mapping or at a path. A file's content tells its format, not its suffix."""
    if isinstance(source, np.lib.npyio.NpzFile):  # Indexing it would load, and maybe unpickle.
        if source.zip is None:
            raise ValueError("the .npz file is closed. Pass its path.")
        yield DataSet("the .npz file", _members_of(source.zip))
    elif isinstance(source, Mapping):
        yield DataSet("the mapping", source)
    elif isinstance(source, str | os.PathLike):
        with _opened_file(os.path.expanduser(source)) as table:
            yield table
    else:
        raise TypeError(
            "source must be a mapping of arrays, or the path of an HDF5 or .npz file; "
            f"got {type(source).__name__}. {BY_EPISODE}"
        )


@contextlib.contextmanager
def _opened_file(path: str) -> Iterator[DataSet]:
    label = repr(path)
    if os.path.exists(path) and not os.path.isfile(path):  # Opening a named pipe would hang.
        raise FormatError(f"{label} is not a regular file. Give the path of an HDF5 or .npz file.")
    with open(path, "rb") as file:
        start = file.read(32)
    if start.startswith(b"PK"):
        with _reading(label):
            archive = zipfile.ZipFile(path)
        with archive:
            yield DataSet(label, _members_of(archive))
        return
    h5py = checks.optional_module("h5py", "d4rl")
    if not h5py.is_hdf5(path):
        raise FormatError(
            f"{label} is neither an HDF5 nor an .npz file: it "
            f"{f'starts with {start!r}' if start else 'is empty'}. If it has another format, "
            "load it yourself and pass a mapping of its arrays."
        )
    with _reading(label):
        groups = h5py.File(path, "r")
    with groups:
        yield DataSet(label, groups)


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except (ReplayError, MemoryError):
        raise
    except Exception as error:  # Each library, and each decompressor in it, has its own.
        raise FormatError(
            f"{label} cannot be read ({error}). If it is damaged or cut short, fetch it again."
        ) from error


class _Npy(NamedTuple):
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo


def _members_of(archive: zipfile.ZipFile) -> dict[str, _Npy]:
    files = [info for info in archive.infolist() if not info.is_dir()]
    return {info.filename.removesuffix(".npy"): _Npy(archive, info) for info in files}


def _column(label: str, member: Any) -> Column:
    column = _npy_column(member) if isinstance(member, _Npy) else _sliced_column(label, member)

    def pieces(rows: int) -> Iterator[np.ndarray]:
        with _reading(label):
            yield from column.pieces(rows)

    return column._replace(pieces=pieces)


def _sliced_column(label: str, array: Any) -> Column:
    """An array, a tensor, an HDF5 data set or a list."""
    if isinstance(array, np.ndarray) and array.dtype.kind == "O":
        array = array.tolist()
    if isinstance(array, list | tuple):
        array = _stacked(label, list(array))
    elif not getattr(array, "shape", None):
        array = np.asarray(array)
    elif np.ma.is_masked(array):
        raise SchemaError(f"{label} is a masked array that hides values; pass its filled(value)")
    height = (getattr(array, "chunks", None) or (1,))[0] if hasattr(array, "compression") else 1

    def pieces(rows: int) -> Iterator[np.ndarray]:
        # HDF5 unpacks a whole chunk for any row of it, so reads are about as tall as its chunks.
        step = rows * min(math.ceil(height / rows), _MOST_PIECES_PER_READ)
        for start in range(0, len(array), step):
            yield from _split(to_array(array[start : start + step]), rows)

    dtype = to_array(array[:0]).dtype if array.shape else array.dtype
    is_written = not hasattr(array, "is_virtual") or _is_written(array)
    return Column(tuple(array.shape), dtype, pieces, is_written)


def _is_written(array: Any) -> bool:
    """Whether an HDF5 data set has storage for all of its rows."""
    if array.is_virtual:
        folder = os.path.dirname(array.file.filename)
        files = {source.file_name for source in array.virtual_sources()}
        return bool(files) and all(
            os.path.exists(file) or os.path.exists(os.path.join(folder, file)) for file in files
        )
    if not array.size:
        return True
    if array.chunks:
        return array.id.get_num_chunks() * array.chunks[0] >= len(array)
    return array.id.get_storage_size() > 0


def _stacked(label: str, items: list[Any]) -> np.ndarray:
    """A list as one array, or an error that names its first odd item."""

    def shape_of_numbers(item: Any) -> tuple[int, ...] | None:
        with contextlib.suppress(ValueError):
            if (array := to_array(item)).dtype.kind in "biuf":
                return array.shape
        return None

    with contextlib.suppress(ValueError):
        if (array := to_array(items)).dtype.kind in "biuf":
            return array
    first = shape_of_numbers(items[0])
    for row, item in enumerate(items):
        if shape_of_numbers(item) != first:
            raise SchemaError(
                f"row {row:,} of {label} is {item!r:.80}, but row 0 is {items[0]!r:.80}. "
                f"Each row must be numbers of the same shape. {BY_EPISODE}"
            )
    return np.empty(len(items), object)  # No row is numbers, so none will be read.


def _npy_column(member: _Npy) -> Column:
    """`np.load` would hold all of a member in memory."""
    with member.archive.open(member.info) as file:
        shape, by_column, dtype = _npy_header(file)
        nbytes = member.info.file_size - file.tell()
    if not dtype.hasobject and nbytes != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it has {nbytes:,} bytes for {dtype} values of shape {shape}")

    def pieces(rows: int) -> Iterator[np.ndarray]:
        with member.archive.open(member.info) as file:
            _npy_header(file)
            if by_column:
                yield from _fortran_pieces(file, shape, dtype, rows)
            else:
                while data := file.read(rows * (nbytes // shape[0])):
                    yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])

    return Column(shape, dtype, pieces)


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _fortran_pieces(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, rows: int
) -> Iterator[np.ndarray]:
    """A row is spread over the whole member, in which a zip cannot jump. A copy on disk can."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        length, width = shape[0], math.prod(shape[1:])
        step = rows * _PIECES_PER_FORTRAN_READ
        for start in range(0, length, step):
            block = np.empty((width, min(step, length - start)), dtype)
            for number, run in enumerate(block):
                copy.seek((number * length + start) * dtype.itemsize)
                copy.readinto(run)
            yield from _split(block.reshape(*shape[:0:-1], -1).T, rows)


def _split(block: np.ndarray, rows: int) -> Iterator[np.ndarray]:
    return (block[start : start + rows] for start in range(0, len(block), rows))
