"""Orders in which to visit a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from briki._functions.factories import rand, randint, randperm
from briki._host import as_tensor
from briki._types import float64
from briki.errors import ArgumentError
from briki.random import Generator

T_co = TypeVar("T_co", covariant=True)


class Sampler(Generic[T_co]):
    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError("Subclasses of Sampler should implement __iter__.")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        if self.num_samples <= 0 or not len(data_source):
            raise ArgumentError(f"RandomSampler: cannot draw {self.num_samples} samples from {len(data_source)}")

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        total = len(self.data_source)
        if self.replacement:
            return iter(randint(total, (len(self),), generator=self.generator).tolist())
        rounds = (randperm(total, generator=self.generator).tolist() for _ in range(0, len(self), total))
        return itertools.islice(itertools.chain.from_iterable(rounds), len(self))

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[each] for each in randperm(len(self), generator=self.generator).tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Draws each index with a probability in proportion to its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        if not isinstance(num_samples, int) or num_samples <= 0:
            raise ArgumentError(f"num_samples should be a positive integer, but got {num_samples!r}")
        self.weights = as_tensor(weights, dtype=float64).detach().cpu()
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        self._checked_weights()

    def _checked_weights(self) -> np.ndarray:
        weights = np.asarray(self.weights, np.float64)
        if weights.ndim != 1 or not np.isfinite(weights).all() or (weights < 0).any():
            raise ArgumentError("WeightedRandomSampler: weights must be a list of finite numbers that are not negative")
        if (positive := np.count_nonzero(weights)) < (1 if self.replacement else self.num_samples):
            raise ArgumentError(
                f"WeightedRandomSampler: cannot draw {self.num_samples} from {positive} positive weights"
            )
        return weights / weights.max()

    def __iter__(self) -> Iterator[int]:
        weights = self._checked_weights()
        draws = rand(len(self) if self.replacement else len(weights), dtype=float64, generator=self.generator).numpy()
        if self.replacement:
            totals = weights.cumsum()
            return iter(totals.searchsorted(draws * totals[-1], "right").tolist())
        with np.errstate(all="ignore"):  # each index arrives after an exponential wait, and never with a weight of 0
            return iter((-np.log1p(-draws) / weights).argsort()[: len(self)].tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        if not isinstance(batch_size, int) or batch_size <= 0:
            raise ArgumentError(f"batch_size should be a positive integer, but got {batch_size!r}")
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while len(batch := list(itertools.islice(indices, self.batch_size))) >= self._least():
            yield batch

    def _least(self) -> int:
        return self.batch_size if self.drop_last else 1

    def __len__(self) -> int:
        return (len(self.sampler) + self.batch_size - self._least()) // self.batch_size
