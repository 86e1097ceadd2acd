"""Checkpoints: `save` writes safetensors, and `load` reads those and PyTorch's files."""

from __future__ import annotations

import os
from collections.abc import Callable
from ctypes import c_char_p, c_void_p
from typing import IO, Any

from briki import _dict, _structure
from briki._context import context
from briki._library import OUT, Handle, checked
from briki._paths import path_to_read, path_to_write
from briki._tensor import Tensor
from briki._types import DeviceLike, open_device
from briki.errors import FileError, FormatError, MissingFileError, Unsupported

__all__ = ["load", "save"]

FileLike = str | bytes | os.PathLike[str] | IO[bytes]
Mover = Callable[[Tensor, str], Tensor | None]

_save = checked("bk_dict_save", c_void_p, c_void_p, c_char_p)
_load = checked("bk_dict_load", c_void_p, c_void_p, c_char_p, OUT)

_STRUCTURE = "briki.structure"


def save(obj: Any, f: FileLike) -> None:
    """Writes tensors, arrays and plain values, nested in dictionaries, lists and tuples, as a safetensors file.

    A path keeps what it held until the new file is whole and on the disk.
    """
    tensors, structure = _structure.flatten(obj)
    with path_to_write(f) as path:
        _save(context(), _dict.new_dict(tensors, {_STRUCTURE: structure} if structure else None), path)


def _is_pytorch(path: bytes) -> bool:
    os.stat(path)
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    return start[4:] != b"\0\0\0\0{" and start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def _load_path(path: bytes, device: DeviceLike | None, move: Callable[[Tensor], Tensor] | None = None) -> Any:
    name = os.fsdecode(path)
    try:
        if _is_pytorch(path):
            from briki._pytorch import read

            return read(name, device, move)
    except FileError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot load {name}: {error.strerror or error}") from None
    handle = Handle()
    _load(context(), open_device(device), path, handle)
    tensors = {key: move(tensor) if move else tensor for key, tensor in _dict.tensors_of(handle).items()}
    try:
        return _structure.rebuild(tensors, _dict.strings_of(handle).get(_STRUCTURE))
    except FormatError as error:
        raise FormatError(f"cannot load {name}: {error}") from None


def load(f: FileLike, map_location: DeviceLike | Mover | None = None, *, weights_only: bool | None = None) -> Any:
    """Opens a safetensors file, or PyTorch's .pth or .pt in either format, whatever the name ends in.

    Tensors arrive on the CPU, or on the device `map_location`, which may also be a function of a tensor and "cpu".
    No code from the file is run, whatever `weights_only` says.
    """
    if isinstance(map_location, dict):
        raise Unsupported("load: map_location cannot be a dictionary. Name the one device to load onto")
    with path_to_read(f) as path:
        if not callable(map_location):
            return _load_path(path, map_location)
        return _load_path(path, None, lambda tensor: tensor if (to := map_location(tensor, "cpu")) is None else to)
