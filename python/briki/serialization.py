"""Checkpoints: `save` writes safetensors, and `load` reads those and PyTorch's files."""

from __future__ import annotations

import codecs
import errno
import functools
import os
from collections.abc import Callable, Mapping
from ctypes import c_char_p, c_void_p
from typing import IO, Any

from briki import _dict, _structure
from briki._context import context
from briki._library import OUT, Handle, checked
from briki._paths import path_to_read, path_to_write
from briki._stand_ins import StandIn
from briki._tensor import Tensor
from briki._types import DeviceLike, open_device
from briki.errors import ArgumentError, FileError, FormatError, MissingFileError

__all__ = ["StandIn", "load", "save"]

FileLike = str | bytes | os.PathLike[str] | IO[bytes]
Mover = Callable[[Tensor, str], Tensor | None]

_save = checked("bk_dict_save", c_void_p, c_void_p, c_char_p)
_load = checked("bk_dict_load_structured", c_void_p, c_void_p, c_char_p, OUT)

_LOCATION = "briki.location."


def save(obj: Any, f: FileLike) -> None:
    """Writes tensors, arrays and plain values, nested in dictionaries, lists and tuples, as a safetensors file.

    A path keeps what it held until the new file is whole and on the disk.
    """
    tensors, strings = _structure.flatten(obj)
    with path_to_write(f) as path:
        _save(context(), _dict.new_dict(tensors, strings), path)


def _move_by_table(places: Mapping[str, DeviceLike], tensor: Tensor, location: str) -> Tensor | None:
    return tensor.to(places[location]) if location in places else None


def _moved(tensors: dict[str, Tensor], strings: dict[str, str], move: Mover) -> dict[str, Tensor]:
    """Tied tensors are moved once, so that they stay tied."""
    results: dict[int | None, Tensor] = {}
    for name, tensor in tensors.items():
        if tensor._handle.value not in results:
            result = move(tensor, strings.get(_LOCATION + name, "cpu"))
            results[tensor._handle.value] = tensor if result is None else result
    return {name: results[tensor._handle.value] for name, tensor in tensors.items()}


def _decoder(encoding: str, errors: str) -> Callable[[bytes], str | bytes]:
    """Python 2 kept binary data in strings too. One that does not decode is taken for Latin-1, which loses nothing."""
    if encoding == "bytes":
        return bytes
    try:
        codecs.lookup(encoding)
        codecs.lookup_error(errors)
    except LookupError as error:
        raise ArgumentError(f"load: {error}") from None

    def decode(data: bytes) -> str:
        try:
            return data.decode(encoding, errors)
        except UnicodeDecodeError:
            return data.decode("latin-1")

    return decode


def load(
    f: FileLike,
    map_location: DeviceLike | Mover | Mapping[str, DeviceLike] | None = None,
    pickle_module: object = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str = "utf-8",
    errors: str = "strict",
    fix_imports: bool = True,
) -> Any:
    """Opens a safetensors file, a file of PyTorch's, or the index of shards, whatever the name ends in.

    Tensors arrive on the CPU, or on the device `map_location`. That may also be a dictionary from the device that
    PyTorch saved a tensor from, or a function of the tensor and that device's name. `encoding` and `errors` are for
    the strings of Python 2. The other options change nothing: no code from the file is run, and an object of an unknown
    class comes as a `StandIn`.
    """
    decode, handle = _decoder(encoding, errors), Handle()
    if isinstance(map_location, Mapping):
        map_location = functools.partial(_move_by_table, map_location)
    with path_to_read(f) as path:
        try:
            _load(context(), open_device(None if callable(map_location) else map_location), path, handle)
        except FileError as error:
            raise (MissingFileError(*error.args) if str(error).endswith(os.strerror(errno.ENOENT)) else error) from None
    tensors, strings = _dict.tensors_of(handle), _dict.strings_of(handle)
    if callable(map_location):
        tensors = _moved(tensors, strings, map_location)
    try:
        return _structure.rebuild(tensors, strings, decode)
    except FormatError as error:
        raise FormatError(f"cannot load {os.fsdecode(path)}: {error}") from None
