"""Files as the library takes them: by path."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from briki.errors import ArgumentError, WrongTypeError


def encoded_path(path: Any) -> bytes:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise WrongTypeError(f"expected a path or a binary file, not {type(path).__name__}")
    if b"\0" in (encoded := os.fsencode(path)):
        raise ArgumentError(f"the path {path!r} has a NUL character")
    return encoded


@contextlib.contextmanager
def _scratch_path() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        yield os.fsencode(os.path.join(folder, "stream"))


@contextlib.contextmanager
def path_to_read(source: Any) -> Iterator[bytes]:
    """`source` is a path, or an open file, which is copied to one."""
    if not hasattr(source, "read"):
        yield encoded_path(source)
        return
    with _scratch_path() as path:
        with open(path, "wb") as copy:
            shutil.copyfileobj(source, copy)
        yield path


@contextlib.contextmanager
def path_to_write(target: Any) -> Iterator[bytes]:
    """`target` is a path, or an open file, which afterwards gets what was written to one."""
    if not hasattr(target, "write"):
        yield encoded_path(target)
        return
    with _scratch_path() as path:
        yield path
        with open(path, "rb") as written:
            shutil.copyfileobj(written, target)
