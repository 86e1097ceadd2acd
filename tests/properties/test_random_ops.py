"""Seeded random convolutions, poolings, views and broadcasts. BRIKI_TEST_SEEDS=1000 runs more of each."""

import random

import numpy as np

import briki
from tests.support import inputs, table, tap
from tests.support.table import SEEDS, Row

CHANNELS = [1, 2, 3, 4, 5, 8, 15, 16, 17, 20, 33]


def convolution(rng):
    rank, transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.25
    groups = rng.choice([1, 1, 1, 2, rng.choice(CHANNELS)])
    ins, outs = (rng.choice(CHANNELS if groups == 1 and rank < 3 else [1, 1, 2, 5]) for _ in range(2))
    common = rng.random() < 0.3  # the geometry that has algorithms of its own
    size, stride, dilation = (
        [usual if common else rng.choice(choices) for _ in range(rank)]
        for usual, choices in ((3, [1, 2, 3, 4, 5][: 6 - rank]), (1, [1, 1, 2, 3]), (1, [1, 1, 1, 2]))
    )
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation)]
    padding = [rng.randint(0, (span - 1) // 2 if transposed else min(span, 3)) for span in spans]
    least = [1 if transposed else max(span - 2 * pad, 1) for span, pad in zip(spans, padding)]
    x = (rng.randint(1, 3), groups * ins, *(low + rng.randint(0, [30, 8, 3][rank - 1]) for low in least))
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    if transposed:
        call = f"F.conv_transpose{rank}d(x, w / 8, b, {options}, output_padding={[rng.randrange(s) for s in stride]})"
        return Row(call, x=x, w=(groups * ins, outs, *size), b=(groups * outs,))
    return Row(f"F.conv{rank}d(x, w / 8, b, {options})", x=x, w=(groups * outs, ins, *size), b=(groups * outs,))


def pooling(rng):
    rank = rng.randint(1, 3)
    size, stride = ([rng.randint(1, high) for _ in range(rank)] for high in (4, 3))
    padding, dilation = [rng.randint(0, k // 2) for k in size], [rng.randint(1, 2) for _ in size]
    x = (rng.randint(1, 2), rng.choice(CHANNELS), *(k * d + rng.randint(0, 9 // rank) for k, d in zip(size, dilation)))
    window = f"{size}, {stride}, {padding}, ceil_mode={rng.random() < 0.5}"
    calls = [
        f"F.max_pool{rank}d(x, {window}, dilation={dilation}, return_indices={rng.random() < 0.5})",
        f"F.avg_pool{rank}d(x, {window}, count_include_pad={rng.random() < 0.5})",
        f"F.adaptive_{rng.choice(['avg', 'max'])}_pool{rank}d(x, {size})",
    ]
    return Row(rng.choice(calls), x=x)


def broadcast(rng):
    shape = [rng.choice([1, 2, 3, 5, 17]) for _ in range(rng.randint(1, 4))]
    x, y, z = (tuple(rng.choice([n, n, 1]) for n in shape[rng.randint(0, len(shape)) :]) for _ in range(3))
    body = rng.choice(["x * y + z", "(x - y) / (z * z + 1)", "bk.where(x > y, z, x * y)", "bk.maximum(x, y) * z"])
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    reduction = rng.choice(["", f".sum({axes})", f".mean({axes}, keepdim=True)", f".amax({axes})"])
    return Row(f"({body}).expand({shape}){reduction}", x=x, y=y, z=z)


def next_view(rng, array):
    """A view as text, and what it makes of the array."""
    axis, order = rng.randrange(array.ndim), rng.sample(range(array.ndim), array.ndim)
    start, step, skipped = rng.randrange(array.shape[axis]), rng.randint(1, 2), [":"] * axis
    indexes = [f"{start}::{step}", f":{start + 1}", *["None"] * (array.ndim < 6), *[f"{-1 - start}"] * (array.ndim > 1)]
    index = f"[{', '.join([*skipped, rng.choice(indexes)])}]"
    part = rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
    sliced = index, eval(f"array{index}")
    permuted = f".permute({order})", array.transpose(order)
    return rng.choice([sliced, sliced, permuted, permuted, (f".reshape({part}, -1)", array.reshape(part, -1))])


def views(rng, array):
    text = ""
    for _ in range(rng.randint(1, 5)):
        step, array = next_view(rng, array)
        text += step
    return text, array


def random_shape(rng):
    return tuple(rng.randint(2, 6) for _ in range(rng.randint(1, 4)))


def view(rng):
    shape = random_shape(rng)
    text, _ = views(rng, np.empty(shape))
    if "reshape" in text or rng.random() < 0.5:  # whether reshape copies depends on the layout
        return Row(f"x{text}.square()", x=shape)
    return Row(f"(y := x * x, y{text}.mul_(x{text}))[0]", x=shape)


def rows(check):
    made = {f"{kind.__name__} {seed}": kind(random.Random(seed)) for kind in KINDS for seed in SEEDS}
    return tap.each({f"{name}: {row}": row for name, row in made.items()})(check)


KINDS = convolution, pooling, broadcast, view


@rows
def test_the_device_agrees_with_the_reference(row):
    rng = random.Random(str(row))
    layout = rng.choice([inputs.contiguous, inputs.channels_last, inputs.strided])
    table.check_device(row, rng.choice(["float32", "float32", "float64"]), layout, order=1)


@rows
def test_the_reference_agrees_with_pytorch(row):
    row.order = 1
    table.check_against_pytorch(row)


@tap.each(SEEDS)
def test_views_agree_with_numpy(seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    tensor = briki.tensor(array, device=tap.DEVICE)
    text, viewed = views(rng, array)
    tensor_view = eval(f"tensor{text}", {"tensor": tensor})
    tap.equal(tensor_view, viewed, text)
    viewed += 1000
    tensor_view += 1000
    tap.equal(tensor, array, f"the base, after adding to {text}")


if __name__ == "__main__":
    tap.main()
