"""Times several libraries fairly: each in a process of its own, in turns."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

_SHORT_STEP = 0.1  # in seconds. Longer steps do not feel sleeping threads or cold caches


class Failure(Exception):
    """A worker raised, crashed or hung. `details` is its traceback, if it has one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class Runner:
    """Something to time."""

    _last_seconds = 0.0

    def step(self) -> Any:
        raise NotImplementedError

    def wait(self) -> None:
        """Returns once the device has done all steps."""

    def lap(self, seconds: float) -> float:
        """The time of one step, over a run of at least `seconds`."""
        if self._last_seconds < _SHORT_STEP:
            self.step()
            self.wait()
        began, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - began < seconds:
            for _ in range(1 + steps // 4):  # lets a GPU's queue fill
                self.step()
                steps += 1
            self.wait()
        self._last_seconds = (time.perf_counter() - began) / steps
        return self._last_seconds


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last task, and would take the next worker's cores."""
    deadline, busy = time.monotonic() + 1, 1.0
    while busy > 0.001 and time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(0.02)
        busy = time.process_time() - before


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    warnings.simplefilter("ignore")
    held = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            action, arguments = pipe.recv()
            answer = None
            try:
                if isinstance(action, str):
                    answer = getattr(held, action)(*arguments)
                else:
                    held = action(*arguments)
            except Exception as error:
                answer = Failure(str(error).strip() or type(error).__name__, traceback.format_exc())
            _wait_until_idle()
            pipe.send(answer)


class Worker:
    """A process that holds one object and calls its methods. Each answer is awaited for at most `timeout` seconds."""

    def __init__(self, name: str, timeout: float | None = None, start_method: str = "spawn") -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.name, self._timeout = name, timeout
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()

    def hold(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._ask(make, arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._ask(method, arguments)

    def _ask(self, action: Any, arguments: tuple[Any, ...]) -> Any:
        try:
            self._pipe.send((action, arguments))
            if not self._pipe.poll(self._timeout):
                self._process.kill()
                raise Failure(f"{self.name} gave no answer in {self._timeout:g} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise Failure(f"{self.name} crashed: {cause}") from None
        if isinstance(answer, Failure):
            raise Failure(f"{self.name} failed: {answer}", answer.details)
        return answer

    def close(self) -> None:
        """Kills it, since libraries take seconds to unload, and it has nothing to save."""
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def take_turns(
    workers: Sequence[Worker], laps: int, seconds: float, patience: float = float("inf")
) -> tuple[dict[str, float], dict[str, Failure]]:
    """Each worker's median seconds a step, and the failures of those that dropped out.

    No new round starts after `patience` seconds.
    """
    times: dict[str, list[float]] = {worker.name: [] for worker in workers}
    failures, deadline = {}, time.monotonic() + patience
    for _ in range(laps):
        for worker in (worker for worker in workers if worker.name in times):
            try:
                times[worker.name].append(worker.call("lap", seconds))
            except Failure as failure:
                failures[worker.name] = failure
                del times[worker.name]
        if time.monotonic() > deadline:
            break
    return {name: statistics.median(each) for name, each in times.items()}, failures


def milliseconds(seconds: float) -> str:
    """With three digits, or more before the point."""
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.09995 else f"{1e3 * seconds:#.3g}"
