"""Batches, made ahead of time on threads."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from briki._functions.factories import randint
from briki.errors import ArgumentError
from briki.random import Generator, drawing_from
from briki.utils.data.collate import default_collate
from briki.utils.data.dataset import IterableDataset, Subset, TensorDataset
from briki.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

T_co = TypeVar("T_co", covariant=True)

_END = object()


def _gathers(dataset: Any) -> bool:
    """Whether indexing with a list gives a whole batch at once."""
    return _gathers(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


class DataLoader(Generic[T_co]):
    """Workers are threads, so a dataset is shared and not copied. `pin_memory` and `persistent_workers` are hints.

    With workers, each batch draws from a generator of its own, so a seeded run repeats whatever their timing.
    """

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
        *,
        generator: Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        streams, ordered = isinstance(dataset, IterableDataset), bool(shuffle) or sampler is not None
        for conflict, reason in (
            (num_workers < 0, "num_workers cannot be negative"),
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
        self.collate_fn = collate_fn or (None if batch_sampler is None else default_collate)
        self.num_workers, self.prefetch_factor, self.generator = num_workers, prefetch_factor or 2, generator
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers

    def _requests(self) -> Any:
        """Indices or lists of them; from an IterableDataset, the samples themselves."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._requests())

    def _load(self, request: Any) -> Any:
        dataset = self.dataset
        if isinstance(dataset, IterableDataset):
            loaded = request
        elif self.batch_sampler is None:
            loaded = dataset[request]
        elif self.collate_fn is default_collate and _gathers(dataset):
            return list(dataset[list(request)])
        elif hasattr(dataset, "__getitems__"):
            loaded = dataset.__getitems__(request)
        else:
            loaded = [dataset[index] for index in request]
        return self.collate_fn(loaded) if self.collate_fn else loaded

    def __iter__(self) -> Iterator[Any]:
        return self._prefetch() if self.num_workers else (self._load(request) for request in self._requests())

    def _prefetch(self) -> Iterator[Any]:
        from concurrent.futures import ThreadPoolExecutor  # slow to import

        streams, requests = isinstance(self.dataset, IterableDataset), iter(self._requests())
        first_seed = int(randint(2**31, (), generator=self.generator))

        def load(number: int, request: Any) -> Any:
            with drawing_from(Generator().manual_seed(first_seed << 32 | number)):
                request = next(requests, _END) if streams else request  # reading a stream is the work itself
                return _END if request is _END else self._load(request)

        pool = ThreadPoolExecutor(1 if streams else self.num_workers, "briki-loader")
        futures = (pool.submit(load, *job) for job in enumerate(itertools.repeat(None) if streams else requests))
        try:
            pending = collections.deque(itertools.islice(futures, self.num_workers * self.prefetch_factor))
            while pending and (batch := pending.popleft().result()) is not _END:
                pending.extend(itertools.islice(futures, 1))
                yield batch
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
