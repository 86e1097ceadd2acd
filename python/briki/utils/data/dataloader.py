"""Batches, made in this process or ahead of time in others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from briki._functions.factories import randint
from briki.errors import ArgumentError, WrongTypeError
from briki.random import Generator
from briki.utils.data._fetcher import Fetcher
from briki.utils.data.collate import default_collate, default_convert
from briki.utils.data.dataset import ConcatDataset, IterableDataset, Subset, TensorDataset
from briki.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from briki.utils.data._pool import WorkerIterator

T_co = TypeVar("T_co", covariant=True)


def _is_on_gpu(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return _is_on_gpu(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return any(map(_is_on_gpu, dataset.datasets))
    return isinstance(dataset, TensorDataset) and any(getattr(each, "is_cuda", False) for each in dataset.tensors)


def _process_context(choice: str | BaseContext | None) -> BaseContext | None:
    if choice is None:
        return None
    import multiprocessing  # slow to import

    if isinstance(choice, multiprocessing.context.BaseContext):
        return choice
    if not isinstance(choice, str):
        raise WrongTypeError(f"DataLoader: multiprocessing_context must be a name or a context, not {choice!r}")
    if choice not in (methods := multiprocessing.get_all_start_methods()):
        raise ArgumentError(f"DataLoader: multiprocessing_context must be one of {methods}, not {choice!r}")
    return multiprocessing.get_context(choice)


class _Requests:
    """What an epoch asks for: indices, lists of them, or from an IterableDataset just more."""

    def __init__(self, source: Any, streams: bool) -> None:
        self._source, self._streams = source, streams

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(None) if self._streams else iter(self._source)

    def __len__(self) -> int:
        return len(self._source)


class _LocalIterator(Iterator[Any]):
    def __init__(self, fetcher: Fetcher, requests: _Requests) -> None:
        self._fetcher, self._requests, self._rest = fetcher, requests, iter(requests)
        fetcher.restart()

    def __next__(self) -> Any:
        return self._fetcher.fetch(next(self._rest))

    def __len__(self) -> int:
        return len(self._requests)

    def close(self) -> None:
        self._rest = iter(())


class DataLoader(Generic[T_co]):
    """Each worker is a process, with its own copy of the dataset and its own seeds. `pin_memory` is a hint."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        streams, ordered = isinstance(dataset, IterableDataset), bool(shuffle) or sampler is not None
        for conflict, reason in (
            (num_workers < 0, "num_workers cannot be negative"),
            (not timeout >= 0, "timeout cannot be negative"),
            (prefetch_factor is not None and min(prefetch_factor, num_workers) < 1, "prefetch_factor needs workers"),
            (shuffle and sampler is not None, "sampler excludes shuffle"),
            (streams and (ordered or batch_sampler is not None), "an IterableDataset has an order of its own"),
            (
                batch_sampler is not None and (batch_size != 1 or ordered or drop_last),
                "batch_sampler excludes batch_size, shuffle, sampler and drop_last",
            ),
            (batch_size is None and drop_last, "drop_last needs a batch_size"),
        ):
            if conflict:
                raise ArgumentError(f"DataLoader: {reason}")
        if sampler is None and not streams:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.dataset = dataset
        self.sampler = dataset if sampler is None else sampler
        self.batch_size = batch_size if batch_sampler is None else None
        if self.batch_size is not None:
            batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        self.batch_sampler, self.drop_last = batch_sampler, drop_last
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.num_workers, self.prefetch_factor, self.generator = num_workers, prefetch_factor or 2, generator
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.timeout, self.in_order, self.worker_init_fn = timeout, in_order, worker_init_fn
        self.multiprocessing_context = _process_context(multiprocessing_context)
        self.persistent_workers = persistent_workers
        self._persistent: WorkerIterator | None = None

    def _requests(self) -> _Requests:
        source = self.sampler if self.batch_sampler is None else self.batch_sampler
        return _Requests(source, isinstance(self.dataset, IterableDataset))

    def __len__(self) -> int:
        return len(self._requests())

    def __iter__(self) -> Iterator[Any]:
        fetcher = Fetcher(
            self.dataset, self.collate_fn, self.batch_sampler is not None, self.batch_size, self.drop_last
        )
        # Drawn with or without workers, so that their number changes neither the order nor the program's later draws.
        base_seed = randint(2**53, (), generator=self.generator)
        if not self.num_workers or _is_on_gpu(self.dataset):
            return _LocalIterator(fetcher, self._requests())
        from briki.utils.data import _pool, _worker  # slow to import

        batches = self._persistent
        if batches is None or not batches.running:
            setup = _worker.Setup(fetcher, self.worker_init_fn, self.num_workers, int(base_seed))
            batches = _pool.WorkerIterator(self, setup)
            self._persistent = batches if self.persistent_workers else None
        batches.start_epoch()
        return batches

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_persistent": None}
