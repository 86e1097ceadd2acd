"""The loader's side of its workers: starting them, dealing out requests, and stopping them."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing.util
import select
import signal
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from briki.errors import Error
from briki.utils.data._channel import Channel, Incoming, pack
from briki.utils.data._worker import GRACE_SECONDS, Parcel, Reply, Setup, serve

if TYPE_CHECKING:
    from briki.utils.data.dataloader import DataLoader

_CHECK_SECONDS = 1  # between looks at the processes, in case another process holds a dead worker's socket open
_NO_REQUEST = object()


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


class _Worker:
    def __init__(self, context: Any, setup: Setup, number: int) -> None:
        self.number = number
        self.replies: collections.deque[Incoming] = collections.deque()
        self.unwanted = 0  # replies still to come for an epoch that was given up
        ours, self._theirs = socket.socketpair()
        self.channel, self._parcel = Channel(ours), Parcel(setup)
        self.process = context.Process(
            target=serve, args=(self._theirs, self._parcel, number), name=f"DataLoader worker {number}", daemon=True
        )

    def start(self, method: str) -> None:
        # A Ctrl-C waits until the worker has its handler. A fork server would hand the mask to all its children.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [] if method == "forkserver" else [signal.SIGINT])
        try:
            with self._theirs:
                self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._parcel.pickled:
            self.send(self._parcel.pickled)
            self._parcel.pickled = None

    def send(self, value: Any) -> None:
        with contextlib.suppress(ConnectionError):  # waiting for the reply finds the worker dead
            self.channel.send(pack(value))

    def receive(self) -> None:
        try:
            reply = self.channel.receive()
        except ConnectionError:
            raise self.death() from None
        if self.unwanted:
            self.unwanted -= 1
        else:
            self.replies.append(reply)

    def death(self) -> Error:
        self.process.join(_CHECK_SECONDS)
        code = self.process.exitcode
        how = "" if code is None else f" with exit code {code}"
        if code is not None and code < 0:
            how = f": it was killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            how += ". If memory ran out, lower num_workers, prefetch_factor or batch_size"
        return Error(f"DataLoader worker {self.number} (pid {self.process.pid}) exited unexpectedly{how}")


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.channel.close()
        worker.replies.clear()
    processes = [worker.process for worker in workers if worker.process.pid]
    workers.clear()
    deadline = time.monotonic() + GRACE_SECONDS
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.join()
            if process.exitcode is not None:  # unknown to a program that ignores SIGCHLD
                process.close()


class WorkerIterator(Iterator[Any]):
    """Request i goes to worker i mod n, so what a worker draws for a batch does not depend on timing."""

    def __init__(self, loader: DataLoader[Any], setup: Setup) -> None:
        self._timeout, self._in_order, self._persistent = loader.timeout, loader.in_order, loader.persistent_workers
        self._prefetch_factor, self._requests = loader.prefetch_factor, loader._requests()
        self._epoch, self._rest = 0, iter(list[Any]())
        self._owing: collections.deque[_Worker] = collections.deque()  # the worker of each open request, oldest first
        self._workers: list[_Worker] = []
        # This runs once: when called, when the iterator is dropped, or at exit. In a child of fork it does nothing.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._workers,), exitpriority=0)
        context = loader.multiprocessing_context or multiprocessing.get_context()
        with self._stopping_on_failure():
            for number in range(setup.num_workers):
                self._workers.append(_Worker(context, setup, number))
                self._workers[-1].start(context.get_start_method())

    @property
    def running(self) -> bool:
        return bool(self._workers)

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """For steps that, cut short, would leave half a message behind or lose a request."""
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def start_epoch(self) -> None:
        requests = iter(self._requests)
        with self._stopping_on_failure():
            # The workers still answer what is open, since skipping it would make their random streams depend on timing.
            while self._owing:
                worker = self._owing.popleft()
                if worker.replies:
                    worker.replies.popleft()
                else:
                    worker.unwanted += 1
            self._epoch, self._rest = self._epoch + 1, requests
            for worker in self._workers * self._prefetch_factor:
                self._ask(worker)

    def _ask(self, worker: _Worker) -> None:
        if (request := next(self._rest, _NO_REQUEST)) is not _NO_REQUEST:
            self._owing.append(worker)
            worker.send((self._epoch, request))

    def _first_ready(self) -> _Worker | None:
        return next((each for each in ([self._owing[0]] if self._in_order else self._owing) if each.replies), None)

    def _wait(self, deadline: float) -> _Worker:
        """Until a worker has the next reply. After a timeout, or a Ctrl-C while waiting, the epoch can go on."""
        by_descriptor, poller = {each.channel.fileno(): each for each in self._workers}, select.poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        while not (ready := self._first_ready()):
            events = poller.poll(1000 * min(max(deadline - time.monotonic(), 0), _CHECK_SECONDS))
            with self._stopping_on_failure():
                for descriptor, _ in events:
                    by_descriptor[descriptor].receive()
                if not events and (dead := [each for each in self._workers if not each.process.is_alive()]):
                    raise dead[0].death()
            if not events and time.monotonic() >= deadline:
                late = self._owing[0].number
                raise Error(f"DataLoader timed out after {self._timeout} seconds, waiting for worker {late}")
        return ready

    def __next__(self) -> Any:
        deadline = time.monotonic() + (self._timeout or math.inf)
        while self._owing:
            if not self.running:
                raise Error("DataLoader: an earlier error stopped the workers. Start a new epoch")
            worker = self._wait(deadline)
            with self._stopping_on_failure():
                self._owing.remove(worker)
                reply, value = worker.replies.popleft().unpack()
                if reply is not Reply.EXHAUSTED:
                    self._ask(worker)
            if reply is Reply.BATCH:
                return value
            if reply is Reply.FAILURE:
                try:
                    raise value[0] from WorkerTraceback(f"in DataLoader worker {worker.number}\n{value[1].rstrip()}")
                finally:
                    del value  # a cycle through this frame would keep the workers until the next collection
        if not self._persistent:
            self._stop()
        raise StopIteration

    def __len__(self) -> int:
        return len(self._requests)

    def close(self) -> None:
        """Ends the epoch and the workers."""
        self._owing.clear()
        self._stop()
