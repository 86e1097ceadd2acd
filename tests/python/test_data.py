"""Datasets and loaders."""

import collections
import threading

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


class Noise(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return (briki.rand(()),)


def test_workers_draw_repeatably():
    runs = []
    for workers in (1, 4):
        briki.manual_seed(0)
        runs.append(flat(data.DataLoader(Noise(), 2, num_workers=workers)))
    assert runs[0] == runs[1] and len(set(runs[0])) == 40


def test_workers_run_ahead_by_a_bounded_amount():
    loaded, ahead = [], threading.Event()

    def note(samples):
        loaded.extend(samples)
        if len(loaded) == 3:
            ahead.set()

    batches = iter(data.DataLoader(range(100), num_workers=1, collate_fn=note))
    next(batches)
    assert ahead.wait(60)
    batches.close()
    assert loaded == [0, 1, 2]


def test_a_workers_exception_reaches_the_loop():
    seen = []
    with tap.raises(ZeroDivisionError):
        seen.extend(data.DataLoader([2, 1, 0, 4], None, num_workers=2, collate_fn=lambda n: 2 // n))
    assert seen == [1, 2]


@tap.each([0, 2])
def test_a_stream(workers):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    assert [batch.tolist() for batch in data.DataLoader(Stream(), 2, num_workers=workers)] == [[0, 1], [2, 3], [4]]


def test_random_split():
    parts, again = (data.random_split(numbers(11), [0.5, 0.3, 0.2], briki.Generator().manual_seed(1)) for _ in "ab")
    assert [len(part) for part in parts] == [6, 3, 2] and parts[0].indices == again[0].indices
    assert sorted(value for part in parts for value in flat(data.DataLoader(part, 4))) == list(range(11))


def test_mistakes():
    for mistake, word in (
        (lambda: data.DataLoader(numbers(3), 0), "batch_size"),
        (lambda: data.DataLoader(numbers(3), shuffle=True, sampler=[0]), "shuffle"),
        (lambda: data.TensorDataset(briki.ones(2), briki.ones(3)), "[2, 3]"),
        (lambda: data.random_split(numbers(3), [2, 2]), "3"),
        (lambda: data.default_collate([np.ones(2), np.ones(3)]), "(3,)"),
    ):
        with tap.raises(ValueError, word):
            mistake()


if __name__ == "__main__":
    tap.main()
