"""Datasets and loaders."""

import collections

import numpy as np

import briki
from briki.utils import data
from tests.support import tap
from tests.support.scripts import like_pytorch

Pair = collections.namedtuple("Pair", "first second")


def numbers(count):
    return data.TensorDataset(briki.arange(count, device=tap.DEVICE))


def flat(loader):
    return [value for (batch,) in loader for value in batch.tolist()]


@like_pytorch
def test_batches(bk):
    utils = bk.utils.data
    dataset = utils.TensorDataset(bk.data(7, 2), bk.labels(5, 7))
    for source in (dataset, utils.Subset(dataset, [6, 1, 1, 0]), dataset + dataset):
        for options in ({}, {"drop_last": True}, {"sampler": [3, 0, 2, 1]}):
            loader = utils.DataLoader(source, 3, **options)
            yield len(loader), [type(batch) for batch in loader]
            yield from (part for batch in loader for part in batch)
    yield [len(x) for x, _ in utils.DataLoader(dataset, batch_sampler=[[0], [1, 2]])]
    yield [tuple(x.shape) for x, _ in utils.DataLoader(dataset, None)]


@like_pytorch
def test_collation(bk):
    samples = [{"a": Pair(np.full(2, n, np.float32), n), "b": (n / 2, n > 0), "name": str(n)} for n in range(3)]
    (batch,) = bk.utils.data.DataLoader(samples, 3)
    tensors = [*batch["a"], *batch["b"]]
    yield type(batch["a"]), batch["name"], [str(each.dtype).split(".")[1] for each in tensors]
    yield from tensors


@tap.each([0, 3])
def test_shuffling_visits_all_and_repeats_with_a_seed(workers):
    loader, runs = data.DataLoader(numbers(50), 8, shuffle=True, num_workers=workers), []
    for _ in range(2):
        briki.manual_seed(4)
        runs.append([flat(loader), flat(loader)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1] and sorted(runs[0][0]) == list(range(50))


def test_the_number_of_workers_changes_no_draw():
    runs = []
    for workers in (0, 2):
        briki.manual_seed(4)
        loader = data.DataLoader(data.TensorDataset(briki.arange(20)), 8, shuffle=True, num_workers=workers)
        runs.append([flat(loader), flat(loader), briki.rand(()).item()])
    assert runs[0] == runs[1]


@like_pytorch
def test_samples_without_batches(bk):
    sample = collections.OrderedDict(a=(np.ones(2, np.float32), 3, "c"), b=Pair(np.int64(4), np.array(["d"])))
    (got,) = bk.utils.data.DataLoader([sample], None)
    (batch,) = bk.utils.data.DataLoader([collections.UserDict(a=1)])
    yield type(got), type(batch), type(got["a"]), got["a"][1:], type(got["b"]), type(got["b"].second)
    yield from (got["a"][0], got["b"].first, batch["a"])


@like_pytorch
def test_chained_streams(bk):
    class Countdown(bk.utils.data.IterableDataset):
        def __iter__(self):
            self.left = 3
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    for stream in (Countdown(), Countdown() + Countdown()):
        for options in ({"batch_size": 2}, {"batch_size": 4, "drop_last": True}):
            yield [batch.tolist() for batch in bk.utils.data.DataLoader(stream, **options)]


def test_a_subset_loads_whole_batches():
    class Table(data.Dataset):
        def __getitem__(self, index):
            return index

        def __getitems__(self, indices):
            return [10 * index for index in indices]

    class Negated(data.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    for kind, expected in ((data.Subset, [30, 10]), (Negated, [-3, -1])):
        tap.equal(next(iter(data.DataLoader(kind(Table(), [3, 1]), 2))), expected)


def test_random_split():
    parts, again = (data.random_split(numbers(11), [0.5, 0.3, 0.2], briki.Generator().manual_seed(1)) for _ in "ab")
    assert [len(part) for part in parts] == [6, 3, 2] and parts[0].indices == again[0].indices
    assert sorted(value for part in parts for value in flat(data.DataLoader(part, 4))) == list(range(11))


def test_mistakes():
    for mistake, word in (
        (lambda: data.DataLoader(numbers(3), 0), "batch_size"),
        (lambda: data.DataLoader(numbers(3), shuffle=True, sampler=[0]), "shuffle"),
        (lambda: data.DataLoader(numbers(3), timeout=-1), "timeout"),
        (lambda: data.DataLoader(numbers(3), num_workers=1, multiprocessing_context="thread"), "spawn"),
        (lambda: data.TensorDataset(briki.ones(2), briki.ones(3)), "[2, 3]"),
        (lambda: data.random_split(numbers(3), [2, 2]), "3"),
        (lambda: data.default_collate([np.ones(2), np.ones(3)]), "(3,)"),
    ):
        with tap.raises(ValueError, word):
            mistake()


def test_weighted_sampling():
    sampler, weights = briki.utils.data.WeightedRandomSampler, [1, 0, 3, 6]
    briki.manual_seed(0)
    tap.close(np.bincount(list(sampler(weights, 20000))) / 2000, weights, 0.03)
    orders = [list(sampler(briki.tensor(weights), 3, replacement=False)) for _ in range(1000)]
    assert all(sorted(order) == [0, 2, 3] for order in orders)
    assert abs(orders.count([3, 2, 0]) / 1000 - 0.6 * 0.75) < 0.05
    seeded = [list(sampler(weights, 9, generator=briki.Generator().manual_seed(1))) for _ in range(2)]
    assert seeded[0] == seeded[1]
    for bad in (([1, -1], 1), ([[1]], 1), ([0, 0], 1), (weights, 0), (weights, 4, False)):
        with tap.raises(ValueError):
            sampler(*bad)


if __name__ == "__main__":
    tap.main()
