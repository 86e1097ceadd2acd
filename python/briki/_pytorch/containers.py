"""PyTorch's two formats: a zip archive since version 1.6, and before that a row of pickles and raw storages."""

from __future__ import annotations

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from briki._pytorch.storages import Destination
from briki._pytorch.unpickle import Budget, unpickle
from briki._pytorch.vocabulary import Vocabulary
from briki._tensor import Tensor
from briki._types import DeviceLike, open_device
from briki.errors import Error, FormatError, OutOfMemoryError, Unsupported

# Compression and overlapping views let a file stand for more than its size: this many times, plus these bytes.
MAX_EXPANSION, FREE_BYTES = 32, 256 << 20

_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_SYMPTOMS_OF_DAMAGE = (
    *(ValueError, TypeError, LookupError, OverflowError, EOFError, DeprecationWarning),
    *(RuntimeError, struct.error, zipfile.BadZipFile, zlib.error),
)


def _read_legacy(file: IO[bytes], size: int, vocabulary: Vocabulary, destination: Destination) -> Any:
    def next_pickle() -> Any:
        try:
            return unpickle(file, size, vocabulary, vocabulary.steps)
        except ValueError as error:
            if isinstance(error, Error) or file.tell() < size:
                raise
            raise FormatError("the file is truncated") from None

    def next_number() -> int | None:
        return number if type(number := next_pickle()) is int else None

    if next_number() != _LEGACY_MAGIC or next_number() != _LEGACY_VERSION:
        raise FormatError("it is a Python pickle, but not one that torch.save wrote")
    next_pickle()  # describes the machine, on which the format does not depend
    value, keys = next_pickle(), next_pickle()
    if (
        not isinstance(keys, list)
        or any(type(key) is not str for key in keys)
        or sorted(keys) != sorted(vocabulary.storages)
    ):
        raise FormatError("its list of storages does not match its tensors")
    if (missing := file.tell() + sum(8 + each.bytes for each in vocabulary.storages.values()) - size) > 0:
        raise FormatError(f"the file is truncated: its last {missing} bytes are missing")
    for key in keys:
        storage = vocabulary.storages[key]
        if int.from_bytes(file.read(8), "little") != storage.count:
            raise FormatError("a storage has another size than its tensors say")
        storage.fill(file.read(storage.bytes), "<", destination)
    return value


def _open_archive(file: IO[bytes]) -> tuple[zipfile.ZipFile, str]:
    """The archive, and the folder that its members are in."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise FormatError("the file is truncated or damaged: its zip archive has no directory") from None
    names = archive.namelist()
    folder = names[0].partition("/")[0] if names else ""
    if f"{folder}/constants.pkl" in names:
        raise Unsupported("it is a TorchScript program. In PyTorch, save its state_dict(), or export it to ONNX")
    if f"{folder}/data.pkl" not in names:
        raise FormatError("it is a zip archive, but not one that torch.save wrote")
    return archive, folder


def _read_zip(file: IO[bytes], size: int, vocabulary: Vocabulary, destination: Destination) -> Any:
    archive, folder = _open_archive(file)

    def member(name: str) -> bytes:
        info = archive.getinfo(f"{folder}/{name}")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unsupported("its archive is compressed in a way that PyTorch's are not")
        if not 0 <= info.header_offset <= size - info.compress_size:
            raise FormatError("the file is truncated or damaged: a member lies outside its archive")
        destination.memory.spend(info.file_size)
        if info.CRC == 0:  # PyTorch can be told to leave checksums out
            del info.CRC
        with archive.open(info) as opened:
            return opened.read(info.file_size)

    big_endian = f"{folder}/byteorder" in archive.namelist() and member("byteorder") == b"big"
    pickled = member("data.pkl")
    value = unpickle(io.BytesIO(pickled), len(pickled), vocabulary, vocabulary.steps)
    for key, storage in vocabulary.storages.items():
        if len(data := member(f"data/{key}")) != storage.bytes:
            raise FormatError(f"a storage has {len(data)} bytes, but its tensors need {storage.bytes}")
        storage.fill(data, ">" if big_endian else "<", destination)
    return value


def read(path: str, device: DeviceLike | None, move: Callable[[Tensor], Tensor] | None) -> Any:
    """Loads onto `device`, and then passes the tensors through `move`, whose failures are not the file's."""
    open_device(device)  # so that a missing device is not taken for damage
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        memory = Budget(MAX_EXPANSION * size + FREE_BYTES, "bytes for a file of its size")
        vocabulary, reader = Vocabulary(memory), _read_zip if file.read(2) == b"PK" else _read_legacy
        file.seek(0)
        try:
            value = vocabulary.finished(reader(file, size, vocabulary, Destination(device, memory)))
        except (FormatError, Unsupported, OutOfMemoryError) as error:
            raise type(error)(f"cannot load {path}: {error}") from None
        except _SYMPTOMS_OF_DAMAGE as error:
            raise FormatError(f"cannot load {path}: it is damaged ({type(error).__name__}: {error!s:.200})") from None
    if move:
        for storage in vocabulary.storages.values():
            for view in storage.views.values():
                view.move(move)
    return value
