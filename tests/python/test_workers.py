"""A DataLoader's worker processes: what they load, and how they end."""

import contextlib
import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np

import briki
from briki.utils import data
from briki.utils.data import DataLoader, _channel, _pool
from tests.support import tap
from tests.support.device import run_python
from tests.support.scripts import like_pytorch

LARGE = 300_000  # bytes, which go in shared memory


class Made(data.Dataset):
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def samples(count, make, workers=2, **options):
    return DataLoader(Made(count, make), None, num_workers=workers, **options)


def large(index):
    return briki.full((LARGE,), index, dtype=briki.uint8)


def mapped_batches():
    return Path("/proc/self/maps").read_text().count("briki-batch")


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextlib.contextmanager
def leaving_nothing():
    """Without the help of the garbage collector."""
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    gc.disable()
    try:
        yield
        left = multiprocessing.active_children(), mapped_batches(), len(os.listdir("/proc/self/fd")) - descriptors
        assert left[:2] == ([], 0) and left[2] <= 0, left
    finally:
        gc.enable()


@contextlib.contextmanager
def patched(module, name, value):
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)


# ---- What they load ----


def test_an_image_and_its_mask_get_the_same_crop():
    def corner(seed):
        random.seed(seed), np.random.seed(seed), briki.manual_seed(seed)
        time.sleep(0.001)
        return random.random(), np.random.rand(), briki.rand(()).item()

    assert all(image == mask for image, mask in samples(16, lambda index: (corner(index), corner(index))))


def test_each_worker_opens_its_own_file():
    with tempfile.NamedTemporaryFile() as stored:
        Path(stored.name).write_bytes(bytes(range(32)))
        opened = []

        def read(index):
            opened[:] = opened or [os.open(stored.name, os.O_RDONLY)]
            os.lseek(opened[0], index, os.SEEK_SET)
            time.sleep(0.001)
            return os.read(opened[0], 1)[0]

        assert list(samples(32, read)) == list(range(32)) and not opened


def draws(_=None):
    return random.random(), np.random.rand(), briki.rand(()).item()


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), briki.manual_seed(seed)
    return seed


def test_a_dataset_does_not_reseed_the_loop():
    runs = []
    for make in (int, seed_all):
        seed_all(7)
        runs.append([draws() for _ in samples(4, make)])
    assert runs[0] == runs[1]


@tap.each([False, True])
def test_draws_differ_but_repeat_with_a_seed_when_persistent_is(persistent):
    runs = []
    for seed in (1, 1, 2):
        briki.manual_seed(seed)
        loader = samples(6, draws, 3, persistent_workers=persistent)
        first = next(iter(loader))
        runs.append([first, *loader, *loader])
    assert runs[0] == runs[1]
    assert len({value for run in runs[1:] for sample in run for value in sample}) == 2 * 13 * 3


def test_a_generator_seeds_the_workers():
    state = briki.get_rng_state()
    a, b = (list(samples(4, draws, generator=briki.Generator().manual_seed(3))) for _ in "ab")
    assert a == b and briki.equal(state, briki.get_rng_state())


def test_transforms_that_draw_from_pytorch_do_not_repeat():
    torch = tap.peer("torch")
    loader = samples(4, lambda _: torch.rand(()).item())
    assert len({*loader, *loader}) == 8


@like_pytorch
def test_worker_info(bk):
    utils = bk.utils.data

    def start(number):
        utils.get_worker_info().dataset.count = 100 + number

    def describe(_):
        info = utils.get_worker_info()
        return info.id, info.num_workers, info.dataset.count, info.seed == bk.initial_seed(), bk.get_num_threads()

    yield list(utils.DataLoader(Made(5, describe), None, num_workers=2, worker_init_fn=start)), utils.get_worker_info()


@like_pytorch
def test_sharded_streams(bk):
    utils = bk.utils.data

    class Shards(utils.IterableDataset):
        def __iter__(self):
            number = utils.get_worker_info().id
            return iter(range(10 * number, 10 * number + (7, 0, 3)[number]))

    for options in ({"batch_size": 2}, {"batch_size": 2, "drop_last": True}, {"persistent_workers": True}):
        loader = utils.DataLoader(Shards(), num_workers=3, **options)
        yield next(iter(loader)).tolist(), [batch.tolist() for batch in loader]


def test_persistent_workers_start_each_epoch_afresh():
    with leaving_nothing():
        loader = samples(9, lambda index: (large(index), os.getpid()), persistent_workers=True)
        processes = {pid for _, pid in loader}
        for _ in range(3):
            next(iter(loader))
        assert [(image[-1].item(), pid in processes) for image, pid in loader] == [(i, True) for i in range(9)]
        del loader
    assert len(processes) == 2


def test_workers_run_ahead_by_a_bounded_amount():
    loaded = multiprocessing.RawArray("b", 100)
    batches = iter(samples(100, lambda index: loaded.__setitem__(index, 1), 1, prefetch_factor=3))
    next(batches)
    eventually(lambda: loaded[3])
    batches.close()
    assert sum(loaded) == 4 and len(batches) == 100


def test_batches_out_of_order():
    go = multiprocessing.RawValue("b")
    batches = iter(
        samples(6, lambda index: index if index else eventually(lambda: go.value), prefetch_factor=1, in_order=False)
    )
    assert [next(batches) for _ in range(5)] == [1, 2, 3, 4, 5]
    go.value = 1
    assert list(batches) == [None]


def test_large_requests_and_replies_do_not_deadlock():
    requests = [[str(number) * 400_000] for number in range(8)]
    loader = DataLoader(Made(0, str.upper), batch_sampler=requests, num_workers=1, collate_fn=list, prefetch_factor=8)
    assert list(loader) == requests


def assorted(index):
    values = briki.arange(2 * LARGE).reshape(2, -1) % (251 + index)
    kinds = briki.float32, briki.bfloat16, briki.float16, briki.int64, briki.bool
    tensors = [values.to(kind) for kind in kinds] + [values.t(), values[:, ::2], values[0, 5], values[:0]]
    return [*tensors, briki.ones(2, requires_grad=True), *map(large, range(20))]


def check_assorted(batches):
    for index, batch in enumerate(batches):
        for got, expected in zip(batch, assorted(index), strict=True):
            assert (got.dtype, got.requires_grad) == (expected.dtype, expected.requires_grad)
            tap.equal(got, expected)
            got.detach().zero_()
    assert index == 1


def test_tensors_arrive_whole():
    with leaving_nothing():
        check_assorted(samples(2, assorted))


def test_a_batch_is_a_snapshot_in_shared_memory():
    buffer = large(0)
    with leaving_nothing():
        descriptors = len(os.listdir("/proc/self/fd"))
        kept = [list(pair) for pair in samples(40, lambda index: (buffer.fill_(index), large(index)))]
        assert mapped_batches() == 80 and len(os.listdir("/proc/self/fd")) <= descriptors
        kept = [image[-2:] for image, _ in kept]
        assert mapped_batches() == 40 and [image.tolist() for image in kept] == [[i, i] for i in range(40)]
        del kept


def test_a_hoard_of_batches_leaves_room_for_other_mappings():
    with patched(_channel, "_MOST_MAPPINGS", 3):
        kept = list(samples(6, large))
    assert mapped_batches() == 3 and [image[-1].item() for image in kept] == list(range(6))


def test_without_shared_memory():
    def refuse(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    batches = list(samples(2, assorted, worker_init_fn=refuse))
    assert not mapped_batches()
    check_assorted(batches)


def test_more_descriptors_in_transit_than_the_limit():
    def lower_limit(_):
        room = max(map(int, os.listdir("/proc/self/fd"))) + 24
        resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))
        if not os.getuid():
            os.setuid(65534)  # root has no such limit

    def make(index):
        time.sleep(0.005)
        loaded.value = index
        return [large(index) for _ in range(8)]

    loaded = multiprocessing.RawValue("i")
    batches = iter(samples(20, make, 1, worker_init_fn=lower_limit, prefetch_factor=20))
    eventually(lambda: loaded.value == 19)
    assert [[image[-1].item() for image in batch] for batch in batches] == [[i] * 8 for i in range(20)]


def test_a_small_dev_shm():
    confined = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k none /dev/shm && "$@"',
        "",
    ]
    if subprocess.run([*confined, "true"], capture_output=True, check=False).returncode:
        tap.skip("there are no private mounts here")
    script = "from tests.python.test_workers import *; test_a_batch_is_a_snapshot_in_shared_memory()"
    subprocess.run([*confined, sys.executable, "-c", script], check=True, timeout=120)


def convolved(index):
    return briki.nn.functional.conv2d(briki.full((8, 64, 64), float(index)), briki.ones(8, 8, 1, 1))


def test_workers_compute_beside_the_device_and_the_thread_pool():
    usual = briki.get_num_threads()
    briki.set_num_threads(3)
    step = briki.compile(lambda x: (x * 2).mean())
    try:
        for start in (None, lambda _: briki.set_num_threads(2)):
            step(convolved(0)[None].to(tap.DEVICE))
            loader = DataLoader(Made(8, convolved), 4, num_workers=2, worker_init_fn=start, pin_memory=True)
            assert [step(batch.to(tap.DEVICE)).item() for batch in loader] == [24, 88]
        assert briki.get_num_threads() == 3
    finally:
        briki.set_num_threads(usual)


def test_a_worker_outgrows_the_kernels_that_it_inherits():
    """Its own push the parent's out of the cache, those for the device among them."""
    image, weight = briki.ones(2, 16, 9, 9, device=tap.DEVICE), briki.ones(16, 16, 3, 3, device=tap.DEVICE)

    def on_device():
        results = briki.nn.functional.conv2d(image, weight), weight.view(16, -1) @ weight.view(-1, 16)
        return tuple(round(each.mean().item()) for each in results)

    assert on_device() == (144, 144)
    assert list(samples(1, lambda _: [briki.ones(n).sum().item() for n in range(3000)], 1)) == [list(range(3000))]
    assert on_device() == (144, 144)


def test_a_dataset_on_the_device_needs_no_workers():
    loader = DataLoader(data.TensorDataset(briki.arange(4, device=tap.DEVICE)), 2, num_workers=2)
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2, 3]]


def test_a_forked_worker_cannot_use_the_gpu():
    if not tap.DEVICE.startswith("cuda"):
        tap.skip("it needs a GPU")
    values = briki.arange(4, device=tap.DEVICE)
    with tap.raises(briki.Error, "forked"):
        list(samples(4, lambda index: values[index] * 2))
    assert values.sum().item() == 6


class Counted(data.Dataset):
    """With members that can be pickled only while a process starts."""

    def __init__(self, context):
        self.calls, self.table = context.Value("i"), briki.arange(4 * LARGE).reshape(4, -1)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.calls.get_lock():
            self.calls.value += 1
        return self.table[index], draws()


@tap.each(["spawn", "forkserver"])
def test_the_start_method(method):
    runs = []
    for context in (multiprocessing.get_context("fork"), multiprocessing.get_context(method)):
        briki.manual_seed(0)
        dataset = Counted(context)
        rows, drawn = zip(*DataLoader(dataset, None, num_workers=2, multiprocessing_context=context))
        assert dataset.calls.value == 4 and briki.equal(briki.stack(rows), dataset.table)
        runs.append(drawn)
    assert runs[0] == runs[1]
    with tap.raises(Exception, "lambda"):
        list(samples(1, lambda index: index, multiprocessing_context=method))


def test_a_spawning_script_without_a_main_guard():
    script = """
        import briki
        list(briki.utils.data.DataLoader(briki.ones(10**6), num_workers=1, multiprocessing_context="spawn"))
    """
    with tempfile.NamedTemporaryFile(suffix=".py") as file:
        Path(file.name).write_text(textwrap.dedent(script))
        done = subprocess.run([sys.executable, file.name], capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode and "__main__" in done.stderr and "exited unexpectedly" in done.stderr, done.stderr


# ---- How they end ----


@tap.each([0, 2])
def test_an_epoch_goes_on_after_an_exception(workers):
    batches = iter(samples(4, lambda index: 6 // (2 - index), workers))
    assert [next(batches), next(batches)] == [3, 6]
    with tap.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [-6]


class Unreadable(OSError):
    def __init__(self, path, line):
        super().__init__(f"{path} is damaged at line {line}")
        self.line = line


def raised_by(make, **options):
    with leaving_nothing():
        try:
            list(samples(3, make, **options))
        except Exception as error:
            return error.with_traceback(None)
    raise AssertionError("nothing was raised")


def throw(error):
    raise error


def test_exceptions_keep_their_class_and_say_where():
    class Local(Exception):
        pass

    error = raised_by(lambda _: os.stat("/no/such/image"))
    assert type(error) is FileNotFoundError and error.filename == "/no/such/image"
    assert "worker 0" in str(error.__cause__) and "os.stat" in str(error.__cause__)
    error = raised_by(lambda _: throw(Unreadable("labels", 3)))
    assert (type(error), str(error), error.line) == (Unreadable, "labels is damaged at line 3", 3)
    assert str(raised_by(lambda _: throw(Local("lost")))) == "Local: lost"
    assert type(raised_by(lambda _: throw(ValueError(sys.stdin, 1)))) is ValueError
    assert type(raised_by(int, worker_init_fn=lambda _: 1 / 0)) is ZeroDivisionError
    assert "pickle" in str(raised_by(lambda index: (large(index), sys.stdin)))
    for workers in (0, 2):
        assert "StopIteration" in str(raised_by(lambda _: next(iter(())), workers=workers))


@tap.each(
    {
        "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
        "terminated": (lambda: os.kill(os.getpid(), signal.SIGTERM), "signal 15"),
        "exits": (lambda: sys.exit(0), "exit code 0"),
    }
)
def test_a_dead_worker(case):
    usual = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        message = str(raised_by(lambda index: case[0]() if index == 1 else large(index)))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert "worker 1" in message and case[1] in message, message


def test_a_dead_worker_is_noticed_while_another_is_stuck():
    with patched(_pool, "GRACE_SECONDS", 0):
        assert "exit code 3" in str(raised_by(lambda index: os._exit(3) if index else time.sleep(600)))


def test_persistent_workers_are_replaced_after_a_death():
    loader = samples(4, lambda _: os.getpid(), persistent_workers=True)
    victim = max(loader)
    os.kill(victim, signal.SIGKILL)
    batches = iter(loader)
    for words in (f"pid {victim}", "earlier error"):
        with tap.raises(briki.Error, words):
            list(batches)
    assert len(list(loader)) == 4


def test_a_timeout():
    go = multiprocessing.RawValue("b")
    batches = iter(samples(1, lambda _: eventually(lambda: go.value), timeout=0.05))
    with tap.raises(briki.Error, "timed out after 0.05 seconds"):
        next(batches)
    go.value, got = 1, []
    while not got:
        with contextlib.suppress(briki.Error):
            got.append(next(batches))
    assert got == [None]


def test_leaving_early_lets_a_worker_finish_its_batch():
    begun, finished = multiprocessing.RawValue("i"), multiprocessing.RawValue("i")

    def make(index):
        begun.value += 1
        time.sleep(0.1 * index)
        finished.value += 1
        return large(index)

    with leaving_nothing():
        for _ in samples(50, make, 1, prefetch_factor=20):
            eventually(lambda: begun.value > 1)
            break
        del _
    assert begun.value == finished.value < 20


ENDLESS = """
    import os, time
    from tests.python.test_workers import samples
    loader = samples(10**9, lambda index: (time.sleep(0.01), os.getpid())[1], persistent_workers=True)
    for _ in range(2):
        try:
            for index, pid in enumerate(loader):
                if index < 2:
                    print(pid, flush=True)
        except KeyboardInterrupt:
            pass
"""


@contextlib.contextmanager
def endless_program():
    """Gives it and its workers' ids, and afterwards checks that those have ended."""
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + textwrap.dedent(ENDLESS)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **streams) as program:
        try:
            workers = [int(program.stdout.readline()) for _ in range(2)]
            yield program
            eventually(lambda: all(map(has_ended, workers)))
        finally:
            program.kill()


def test_ctrl_c_reaches_only_the_loop():
    with endless_program() as program:
        os.killpg(program.pid, signal.SIGINT)
        workers = [int(program.stdout.readline()) for _ in range(2)]
        os.killpg(program.pid, signal.SIGINT)
        assert (program.stdout.read(), program.wait()) == ("", 0) and all(map(has_ended, workers))


def test_workers_end_when_the_program_is_killed():
    with endless_program() as program:
        program.kill()


def test_exit_in_the_middle_of_an_epoch_is_silent():
    script = """
        import os
        from tests.python.test_workers import samples, large
        batches = iter(samples(50, large))
        kept = next(batches)
        if not os.fork():
            del batches
            os._exit(0)
        os.wait()
        print([next(batches)[0].item() for _ in range(9)][-1])
    """
    assert run_python(script, PYTHONWARNINGS="error::ResourceWarning") == "9\n"


if __name__ == "__main__":
    tap.main()
