"""From requests to batches, in whichever process does the loading."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from briki.errors import Error
from briki.utils.data.collate import default_collate
from briki.utils.data.dataset import IterableDataset, Subset, TensorDataset, get_items


def _gathers(dataset: Any) -> bool:
    """Whether indexing with a list gives a whole batch at once."""
    return _gathers(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


@dataclasses.dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    _stream: Iterator[Any] | None = None

    def restart(self) -> None:
        if isinstance(self.dataset, IterableDataset):
            self._stream = iter(self.dataset)

    def _read(self, stream: Iterator[Any]) -> Any:
        # Only next() is called, since `__iter__` may rewind a dataset that is its own iterator.
        samples = list(map(next, itertools.repeat(stream, self.batch_size or 1)))
        if len(samples) < (self.batch_size or 1):
            self._stream = iter(())
            if self.drop_last or not samples:
                raise StopIteration
        return samples if self.batched else samples[0]

    def fetch(self, request: Any) -> Any:
        """`request` is an index or a list of them. An IterableDataset ignores it, and ends with StopIteration."""
        streamed = None if self._stream is None else self._read(self._stream)
        try:
            if self._stream is not None:
                return self.collate_fn(streamed)
            if self.batched and self.collate_fn is default_collate and _gathers(self.dataset):
                return list(self.dataset[list(request)])
            return self.collate_fn(get_items(self.dataset, request) if self.batched else self.dataset[request])
        except StopIteration as error:  # it would pass for the end of the epoch
            raise Error("DataLoader: the dataset or collate_fn raised StopIteration") from error
