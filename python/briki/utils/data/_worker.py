"""What runs in a worker process."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import gc
import os
import pickle
import queue
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

import briki
from briki import _context, distributed
from briki.errors import Error
from briki.utils.data import worker_info
from briki.utils.data._channel import Channel, Incoming, Outgoing, pack
from briki.utils.data._fetcher import Fetcher

GRACE_SECONDS = 5  # for a stopped worker to finish its batch, since a dataset may be writing a cache


class Reply(enum.IntEnum):
    BATCH = enum.auto()
    FAILURE = enum.auto()
    EXHAUSTED = enum.auto()


@dataclasses.dataclass
class Setup:
    fetcher: Fetcher
    worker_init_fn: Callable[[int], object] | None
    num_workers: int
    base_seed: int
    # Where this process stands in a distributed job.
    job: tuple[bool, distributed._Membership | None] = dataclasses.field(
        default_factory=lambda: (distributed._initialized, distributed._known_membership)
    )


class Parcel:
    """Takes a setup to a worker. A forked one inherits it, and any other gets `pickled` as its first message.

    `Process.start` would wait for ever to write a large argument to a child that has died. Yet the setup must be
    pickled during that call, since multiprocessing's locks and shared values allow no other time.
    """

    def __init__(self, setup: Setup | None) -> None:
        self.setup = setup
        self.pickled: pickle.PickleBuffer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = pickle.PickleBuffer(ForkingPickler.dumps(self.setup))
        return Parcel, (None,)


def _revive(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _WithoutInit:
    """Pickles an exception whose `__init__` does not take its own `args`."""

    def __init__(self, error: Exception, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = type(error), args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, self._parts


def _failure(error: Exception) -> Outgoing:
    """The traceback, and as much of the exception as survives pickling."""
    trace = "".join(traceback.format_exception(error))
    for form in (error, _WithoutInit(error, error.args, vars(error)), _WithoutInit(error, (str(error),), {})):
        with contextlib.suppress(Exception):
            if str(pickle.loads(pickle.dumps(form))) == str(error):
                return pack((Reply.FAILURE, (form, trace)))
    return pack((Reply.FAILURE, (Error(f"{type(error).__name__}: {error}"), trace)))


def _leave_signals_to_loader() -> None:
    """A Ctrl-C reaches the whole process group, and the program's own handlers are not meant to run here."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to the programs that a dataset runs
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _start(setup: Setup, number: int) -> Fetcher:
    seed = setup.base_seed + number
    random.seed(seed)
    np.random.seed(np.random.SeedSequence([setup.base_seed, number]).generate_state(4))
    # torchvision's transforms draw from PyTorch, and would repeat in every worker and epoch.
    for library in filter(None, (briki, sys.modules.get("torch"))):
        library.manual_seed(seed)
        library.set_num_threads(1)
    _context.set_mode(_context.THREADS, 0)  # the parent may have forked inside use_threads
    distributed._initialized, distributed._known_membership = setup.job
    worker_info._current = worker_info.WorkerInfo(number, setup.num_workers, seed, setup.fetcher.dataset)
    if setup.worker_init_fn:
        setup.worker_init_fn(number)
    return setup.fetcher


class _Mailbox:
    """Threads keep both directions moving, so that neither process waits for the other to read."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._stopped = channel, False
        self._requests: queue.SimpleQueue[Incoming | None] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Outgoing] = queue.SimpleQueue()
        for step in (self._receive, self._send):
            threading.Thread(target=self._repeat, args=(step,), daemon=True).start()

    def _receive(self) -> None:
        self._requests.put(self._channel.receive())

    def _send(self) -> None:
        self._channel.send(self.replies.get())

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(ConnectionError):  # the loader has stopped, or its process has died
                while True:
                    step()
            self._stopped = True
            self._requests.put(None)
            time.sleep(GRACE_SECONDS)
        except Exception:
            traceback.print_exc()  # as multiprocessing does for the main thread
        os._exit(1)

    def next_request(self) -> Incoming | None:
        request = self._requests.get()
        return None if self._stopped else request


def serve(end: socket.socket, parcel: Parcel, number: int) -> None:
    """Answers each request with one reply, in order."""
    gc.freeze()  # collecting the parent's garbage would copy its pages, and free its tensors on the GPU
    _leave_signals_to_loader()
    mailbox = _Mailbox(Channel(end))
    try:
        if not parcel.setup and (first := mailbox.next_request()):
            parcel.setup = pickle.loads(first.unpack())
        if not parcel.setup:
            return
        fetcher = _start(parcel.setup, number)
    except Exception as error:
        while mailbox.next_request():
            mailbox.replies.put(_failure(error))
        return

    current_epoch = None
    while message := mailbox.next_request():
        try:
            epoch, request = message.unpack()
            if epoch != current_epoch:
                fetcher.restart()
                current_epoch = epoch
            reply = pack((Reply.BATCH, fetcher.fetch(request)))
        except StopIteration:
            reply = pack((Reply.EXHAUSTED, None))
        except Exception as error:
            reply = _failure(error)
        mailbox.replies.put(reply)
