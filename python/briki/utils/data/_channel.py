"""Messages between a loader and a worker. Large arrays travel in shared memory, and the rest through a socket.

The shared memory is `memfd` files. They have no name to leak, and the size of /dev/shm does not limit them.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import errno
import io
import mmap
import os
import pickle
import socket
import struct
import weakref
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

import numpy as np

from briki import _host
from briki._tensor import Tensor
from briki.errors import Error, OutOfMemoryError

_SHARED_FROM_BYTES = 256 << 10  # a smaller array is quicker to copy than to map
_MOST_FILES = 16  # in one message. Each array has its own, so that keeping the masks does not keep the images
_MOST_MAPPINGS = 16384  # Linux allows a process 65530 in all

_HEADER = struct.Struct(f"=B?{1 + _MOST_FILES}Q")  # files, whether they are attached, and the bytes of body and files

# Python's own mmap holds a descriptor for each mapping, and some builds of Python lack memfd_create.
_libc = ctypes.CDLL(None, use_errno=True)
_memfd_create = ctypes.CFUNCTYPE(c_int, c_char_p, c_uint)(("memfd_create", _libc))
_mmap = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64, use_errno=True)(("mmap", _libc))
_munmap = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t)(("munmap", _libc))
_MFD_CLOEXEC, _MAP_FAILED = 1, c_void_p(-1).value

_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _shared_copy(data: memoryview) -> int | None:
    """A descriptor, or None where the system refuses."""
    if (file := int(_memfd_create(b"briki-batch", _MFD_CLOEXEC))) < 0:
        return None
    try:
        while data:
            data = data[os.write(file, data) :]
    except OSError:
        os.close(file)
        return None
    return file


def _contents(file: int, size: int) -> Any:
    address = _mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE, file, 0)
    if address == _MAP_FAILED:
        raise OutOfMemoryError(f"DataLoader: cannot map a batch of {size} bytes: {os.strerror(ctypes.get_errno())}")
    # NumPy holds the owner of the memory for as long as any view of it lives.
    owner = _Mapping(address, size)
    if len(_mappings) >= _MOST_MAPPINGS:
        return np.array(owner)
    _mappings[address] = owner
    return np.asarray(owner)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "typestr": "|u1", "shape": (size,)}
        weakref.finalize(self, _munmap, address, size).atexit = False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Spares the usual tensor a copy on each side."""
        if type(value) is not Tensor or value.device.type != "cpu" or value.requires_grad:
            return NotImplemented
        if value.dtype._numpy is None:
            return NotImplemented
        return _host.from_numpy, (np.require(value.numpy(), requirements="C"),), value._extras() or None


class Outgoing(NamedTuple):
    body: bytes
    files: list[int]


class Incoming(NamedTuple):
    body: bytearray
    arrays: list[Any]

    def unpack(self) -> Any:
        return pickle.loads(self.body, buffers=self.arrays)


def pack(value: Any) -> Outgoing:
    """A snapshot, which owns its files until it is sent."""
    body, files = io.BytesIO(), list[int]()

    def stays_in_body(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) < _SHARED_FROM_BYTES or len(files) == _MOST_FILES or (file := _shared_copy(data)) is None:
            return True
        files.append(file)
        return False

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_close_all, files)
        _Pickler(body, 5, buffer_callback=stays_in_body).dump(value)
        on_failure.pop_all()
    return Outgoing(body.getvalue(), files)


def _close_all(files: Any) -> None:
    for file in files:
        os.close(file)


class Channel:
    """One end of a socket pair. Sending and receiving raise `ConnectionError` once the other end is gone."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        end.set_inheritable(False)
        self._socket = end
        _channels.add(self)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def send(self, message: Outgoing) -> None:
        try:
            self._send(message, attach=True)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # all of a user's processes share a limit on descriptors in transit
                raise
            self._send(message, attach=False)
        finally:
            _close_all(message.files)

    def _send(self, message: Outgoing, attach: bool) -> None:
        body, files = message
        sizes = [os.fstat(file).st_size for file in files]
        header = _HEADER.pack(len(files), attach, len(body), *sizes, *[0] * (_MOST_FILES - len(files)))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if attach and files else []
        sent = self._socket.sendmsg([header, body], rights, socket.MSG_NOSIGNAL)
        rest: list[Any] = [header[sent:], memoryview(body)[max(sent - len(header), 0) :]]
        for part in rest if attach else [*rest, *map(_contents, files, sizes)]:
            if len(part):
                self._socket.sendall(part, socket.MSG_NOSIGNAL)

    def receive(self) -> Incoming:
        start, files, flags, _ = socket.recv_fds(self._socket, _HEADER.size, _MOST_FILES)
        try:
            if flags & socket.MSG_CTRUNC:
                raise Error("DataLoader: this process has too many open files to receive a batch. Raise `ulimit -n`")
            count, attached, body_size, *sizes = _HEADER.unpack(start + self._read(_HEADER.size - len(start)))
            body = self._read(body_size)
            return Incoming(body, list(map(_contents, files, sizes) if attached else map(self._read, sizes[:count])))
        finally:
            _close_all(files)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            rest = rest[count:]
        return data


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _drop_inherited_channels() -> None:
    """While a child held a copy of one end, the other end would not see its owner die."""
    for channel in _channels:
        channel._socket.close()


os.register_at_fork(after_in_child=_drop_inherited_channels)
