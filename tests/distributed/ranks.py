"""What each rank runs: `ranks.py SCENARIO ARGUMENT...`. A scenario that passes prints "passed" once for each rank."""

import contextlib
import datetime
import os
import signal
import sys
import time

import numpy as np

import briki
from briki import distributed as dist
from briki import nn
from briki._call import call
from tests.support import tap

DDP = nn.parallel.DistributedDataParallel


def place():
    """Ranks cannot share a GPU, so they use the one under test only when each has its own."""
    crowded = tap.DEVICE.startswith("cuda") and briki.cuda.device_count() < dist.get_world_size()
    return dist.local_device("cpu" if crowded else tap.DEVICE)


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def on_device(array, **options):
    return briki.tensor(array, device=place(), **options)


def wrapper(mode):
    return briki.compile if mode == "compiled" else lambda step: step


def collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    reducers = {"SUM": np.sum, "AVG": np.mean, "MAX": np.max, "MIN": np.min, "PRODUCT": np.prod}
    # The longest takes two rounds, the second with fewer elements than ranks.
    for length, dtype in [(0, "float32"), (5, "float64"), (70_001, "float32"), (2**20 + 1, "float64"), (9, "bfloat16"),
                          (9, "float16"), (40_003, "int64"), (9, "int32"), (9, "uint8"),
                          (9, "int16"), (9, "int8"), (9, "uint16")]:  # fmt: skip
        parts = np.random.default_rng(0).integers(0, 4, (size, length))
        for name, reducer in reducers.items():
            if (name != "AVG" or "float" in dtype) and (length < 2**20 or name == "SUM"):
                x = on_device(parts[rank], dtype=getattr(briki, dtype))
                dist.all_reduce(x, dist.ReduceOp[name])
                tap.close(x, reducer(parts, axis=0), 4e-3 if name == "AVG" else 0, f"{name} of {length} {dtype}")
        x = on_device(parts[rank], dtype=getattr(briki, dtype))
        everyones = [briki.empty_like(x) for _ in range(size)]
        dist.all_gather(everyones, x)
        tap.equal(briki.stack(everyones), parts)
        dist.broadcast(x, size - 1)
        tap.equal(x, parts[-1])
    view = on_device(noise(rank, 4, 6))[::2].t()
    joined = on_device(np.zeros((6 * size, 2)))
    dist.all_gather_into_tensor(joined, view)
    tap.equal(joined, np.concatenate([noise(each, 4, 6)[::2].T for each in range(size)]))
    with tap.raises(IndexError, f"rank {size}"):
        dist.broadcast(view, size)
    with tap.raises(TypeError, "floating"):
        dist.all_reduce(on_device([1]), dist.ReduceOp.AVG)


def gradients():
    """Rank r's loss is (r + 1) times the sum of the result."""
    rank, size = dist.get_rank(), dist.get_world_size()
    total = size * (size + 1) / 2
    for op, attrs, expected in [
        ("all_reduce", {}, total),
        ("all_reduce", {"op": "mean"}, total / size),
        ("all_gather", {}, total),
        ("broadcast", {"root": size - 1}, total * (rank == size - 1)),
    ]:
        x = on_device([1.0, 2.0], requires_grad=True)
        (call(op, x, **attrs) * (rank + 1)).sum().backward()
        tap.close(x.grad, [expected] * 2, 1e-6, op)


def barrier(folder):
    time.sleep(0.2 * dist.get_rank())
    os.mkdir(f"{folder}/{dist.get_rank()}")
    dist.barrier()
    assert len(os.listdir(folder)) == dist.get_world_size()


def captured_collectives():
    rank, size = dist.get_rank(), dist.get_world_size()

    @briki.compile
    def step(x):
        total, first, everyones = x * 2, x + 1, briki.empty(size, 3, dtype=x.dtype, device=x.device)
        dist.all_reduce(total)
        dist.broadcast(first, 0)
        dist.barrier(device_ids=[x.device.index] if x.is_cuda else None)
        dist.all_gather_into_tensor(everyones, x)
        return total + first + everyones

    for turn in range(4):
        parts = noise(turn, size, 3)
        tap.close(step(on_device(parts[rank])), 2 * parts.sum(0) + parts[0] + 1 + parts, 1e-13)
    explanation = step.explain()
    assert ("NCCL" if place().type == "cuda" else "MPI") in explanation, explanation


def network(seed):
    briki.manual_seed(seed)
    shared = nn.Conv2d(6, 6, 3, padding=1)
    layers = [nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), shared, nn.BatchNorm2d(6, momentum=None), shared]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 3)]
    return nn.Sequential(*layers).to(place(), briki.float64)


def trainer(model, mode):
    optimizer = briki.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return optimizer, wrapper(mode)(step)


def batch(step, rank=0, size=1):
    labels = np.random.default_rng(step).integers(0, 3, 12)
    return on_device(3 + noise(step, 12, 2, 8, 8)[rank::size]), on_device(labels[rank::size])


def same_state(got, expected):
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        error = np.abs(tap.as_array(got[key]) - tap.as_array(value)).max()
        assert error <= 1e-10, f"{key} is off by {error}"


def same_on_all_ranks(model):
    for key, value in model.state_dict().items():
        for other in call("all_gather", value):
            tap.equal(other, value, key)


def joined_batch(mode):
    """Each rank starts from other weights, and small buckets make many messages."""
    rank, size = dist.get_rank(), dist.get_world_size()
    alone = network(0)
    together = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(network(rank)), bucket_cap_mb=0.001)
    (_, step_alone), (_, step_together) = trainer(alone, "eager"), trainer(together, mode)
    for step in range(10):
        step_alone(*batch(step))
        step_together(*batch(step, rank, size))
    assert np.abs(tap.as_array(alone[0].weight) - tap.as_array(network(0)[0].weight)).max() > 0.01
    same_state(together.module.state_dict(), alone.state_dict())
    same_on_all_ranks(together)


def uneven_statistics():
    """Rank r has r samples: none, one, and more."""
    rank, size = dist.get_rank(), dist.get_world_size()
    first, total = rank * (rank - 1) // 2, size * (size - 1) // 2
    results = []
    for kind, rows in ((nn.BatchNorm1d, slice(None)), (nn.SyncBatchNorm, slice(first, first + rank))):
        norm, x = kind(3).to(place(), briki.float64), on_device(noise(0, total, 3)[rows], requires_grad=True)
        y = norm(x)
        (y * on_device(noise(1, total, 3)[rows])).sum().backward()
        results.append((y, x.grad, norm.running_var))
    (y, grad, variance), ours = results
    for got, expected in zip(ours, (y[first : first + rank], grad[first : first + rank], variance), strict=True):
        tap.close(got, expected, 1e-11)
    with tap.raises(ValueError, "channels"):
        nn.SyncBatchNorm(4).to(place())(on_device(np.zeros((2, 3), np.float32)))


def plain_batch_norm(mode):
    """Every rank ends each step with the statistics of rank 0, which can then evaluate alone."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model, first = DDP(network(0)), network(0)
    trainer(model, mode)[1](*batch(0, rank, size))
    first(batch(0, 0, size)[0])
    same_state(dict(model.module.named_buffers()), dict(first.named_buffers()))
    if rank == 0:
        model.eval()(batch(1)[0])
    same_on_all_ranks(model)


def accumulation(mode):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = DDP(nn.Linear(3, 1, bias=False).to(place(), briki.float64))
    backward = wrapper(mode)(lambda x: model(x).sum().backward())
    for turn in range(3):
        model.zero_grad()
        inputs = noise(turn, 3, size, 1, 3)
        with model.no_sync():
            backward(on_device(inputs[0, rank]))
            backward(on_device(inputs[1, rank]))
        tap.close(model.module.weight.grad, inputs[:2, rank].sum(0), 1e-13, "before the sync")
        backward(on_device(inputs[2, rank]))
        tap.close(model.module.weight.grad, inputs.sum(0).mean(0), 1e-13, "after the sync")
    model = model.module  # without the wrapper, gradients are local again
    model.zero_grad()
    backward(on_device(inputs[0, rank]))
    tap.close(model.weight.grad, inputs[0, rank], 1e-13, "unwrapped")


def chosen_inputs(mode):
    """As a GAN's generator gets its gradients, through a critic that must get none."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model, critic = (DDP(nn.Linear(n, 1, bias=False).to(place(), briki.float64)) for n in (3, 1))
    nn.init.ones_(critic.module.weight)
    backward = wrapper(mode)(lambda x: critic(model(x)).sum().backward(inputs=list(model.parameters())))
    inputs = noise(0, 3, size, 1, 3)
    for turn in range(3):
        backward(on_device(inputs[turn, rank]))
        tap.close(model.module.weight.grad, inputs[: turn + 1].sum(0).mean(0), 1e-13)
    assert critic.module.weight.grad is None


def unused_parameters():
    rank, size = dist.get_rank(), dist.get_world_size()

    def make(**options):
        return DDP(nn.ParameterList([nn.Parameter(on_device([1.0])) for _ in range(size + 1)]), **options)

    model = make(find_unused_parameters=True, bucket_cap_mb=1e-6)
    for _ in range(2):
        model.zero_grad()
        (model.module[rank] * size).sum().backward()
        tap.close([each.grad.item() for each in list(model.module)[:size]], [1.0] * size, 1e-6)
        assert model.module[size].grad is None
    model = make()
    with tap.raises(briki.Error, f'"{size}" got no gradient', "find_unused_parameters"):
        model.module[rank].sum().backward()
    model.zero_grad()
    model.module[size].requires_grad_(False)
    (sum(model.module) * rank).sum().backward()
    tap.close(model.module[0].grad, [(size - 1) / 2], 1e-6, "with a frozen parameter")
    model = DDP(model.module)
    with tap.raises(briki.Error, "was frozen"):
        model.module[size].requires_grad_().sum().backward()


def failed_backward():
    """After a pass that fails half-way on every rank, the next is right."""

    class Fails(briki.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            raise ZeroDivisionError

    rank, size = dist.get_rank(), dist.get_world_size()
    model = DDP(nn.ParameterList([nn.Parameter(on_device([1.0])) for _ in range(2)]), bucket_cap_mb=1e-6)
    first, last = model.module
    with tap.raises(ZeroDivisionError):
        (Fails.apply(first) * last * 100).sum().backward()
    model.zero_grad()
    (first * last * rank).sum().backward()
    tap.close([first.grad.item(), last.grad.item()], [(size - 1) / 2] * 2, 1e-6)


def mismatches():
    odd = dist.get_rank() == 1
    for model, options, words in [
        (nn.Linear(3, 5 if odd else 4), {}, ['"weight"', "[4, 3]", "rank 1", "[5, 3]"]),
        (nn.Linear(3, 4, bias=odd), {}, ['"bias"']),
        (nn.Linear(3, 4).to(briki.float64 if odd else briki.float32), {}, ["f32", "f64"]),
        (nn.Linear(3, 4).requires_grad_(odd), {}, ["trainable"]),
        (nn.Linear(3, 4), {"bucket_cap_mb": 2 if odd else 1}, ["bucket_cap_mb=1", "bucket_cap_mb=2"]),
    ]:
        with tap.raises(briki.Error, "models differ", *words):
            DDP(model, **options)
    with tap.raises(briki.Error, "of 3 f32", "rank 1", "of 4 f32"):
        dist.all_reduce(briki.ones(4 if odd else 3))
    with tap.raises(briki.Error, "all_reduce", "broadcast"):
        dist.broadcast(briki.ones(3), 0) if odd else dist.all_reduce(briki.ones(3))
    model = DDP(nn.Linear(3, 4)).double()
    with tap.raises(briki.Error, "was f32", "now f64"):
        model(briki.ones(3, dtype=briki.float64)).sum().backward()
    dist.all_reduce(total := briki.ones(1))
    assert total.item() == dist.get_world_size(), "the job must go on after these errors"


def stuck_rank():
    dist.init_process_group(timeout=datetime.timedelta(seconds=0.5))
    time.sleep(100 * dist.get_rank())
    dist.barrier()


DEATHS = {"signal": lambda: os.kill(os.getpid(), signal.SIGKILL), "exception": lambda: 1 / 0, "exit": sys.exit}


def checkpoints(path, mode, death=None):
    """Six steps with a checkpoint after each. Rank 1 may die in the fourth."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model = DDP(network(rank))
    (optimizer, step), done = trainer(model, mode), 0
    with contextlib.suppress(FileNotFoundError):
        saved = briki.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]
        print(f"resumed after {done}")
    for turn in range(done, 6):
        if turn == 3 and rank == 1 and death:
            DEATHS[death]()
        step(*batch(turn, rank, size))
        if rank == 0:
            briki.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": turn + 1}, path)


def beside_mpi4py(order):
    if order == "second":
        dist.init_process_group()
    if order == "without threads":
        tap.peer("mpi4py").rc.thread_level = "single"
    world = tap.peer("mpi4py.MPI").COMM_WORLD
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    pending = world.irecv(source=(world.rank + 1) % world.size)
    accumulation("eager")
    world.send(world.rank, (world.rank - 1) % world.size)
    assert pending.wait() == (world.rank + 1) % world.size


def loader_workers():
    dist.init_process_group()
    indices = briki.arange(8)
    sampler = briki.utils.data.DistributedSampler(indices)
    loader = briki.utils.data.DataLoader(
        indices, 2, sampler=sampler, num_workers=2, collate_fn=lambda batch: (sum(batch), dist.get_rank())
    )
    total = 0
    for part, rank in loader:
        assert rank == dist.get_rank()
        dist.all_reduce(part)
        total += part.item()
    assert total == 28, total


def threads(expected):
    dist.init_process_group()
    assert briki.get_num_threads() == int(expected), briki.get_num_threads()
    assert len(os.sched_getaffinity(0)) >= int(expected)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    sys.stdout.write("passed\n")
