"""Memory shared with NumPy and PyTorch through DLPack, on the device under test."""

import gc
import weakref

import numpy as np

import briki
from briki.utils.dlpack import to_dlpack
from tests.io.files import DTYPES
from tests.support import tap
from tests.support.device import ones, run_python, values

ON_GPU = briki.device(tap.DEVICE).type == "cuda"
TORCH_DEVICE = str(briki.device(tap.DEVICE)) if ON_GPU else "cpu"
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:3],
    "expanded": lambda x: x[0, 0].expand(3, 4),
    "0-d": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
}


def pytorch():
    torch = tap.peer("torch")
    if ON_GPU and not torch.cuda.is_available():
        tap.skip("this PyTorch has no CUDA")
    return torch


def grid():
    return np.arange(24, dtype=np.float32).reshape(2, 3, 4)


class Producer:
    """Hides the kind of an array, and with `versions` off speaks the protocol as it was before they came."""

    def __init__(self, array, versions=True):
        self.array, self.versions = array, versions

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        if options and not self.versions:
            raise TypeError(f"unexpected {list(options)}")
        return self.array.__dlpack__(stream=stream, **options)


@tap.each(DTYPES)
def test_types_with_pytorch(name):
    torch = pytorch()
    theirs = torch.tensor(grid(), device=TORCH_DEVICE).to(getattr(torch, name))
    ours = values(grid()).to(getattr(briki, name))
    imported, exported = briki.from_dlpack(theirs), torch.from_dlpack(ours)
    assert imported.dtype is ours.dtype and imported.is_cuda == ON_GPU and imported.data_ptr() == theirs.data_ptr()
    assert (
        exported.dtype is theirs.dtype and exported.device == theirs.device and exported.data_ptr() == ours.data_ptr()
    )
    tap.equal(imported, theirs)
    tap.equal(exported, theirs)


@tap.each(VIEWS)
def test_views_with_pytorch(view):
    torch = pytorch()
    expected = view(torch.tensor(grid()))
    tap.equal(briki.from_dlpack(view(torch.tensor(grid(), device=TORCH_DEVICE))) * 2, expected * 2)
    tap.equal(torch.from_dlpack(view(values(grid()))) * 2, expected * 2)


def test_writes_are_seen_both_ways():
    torch = pytorch()
    ours, theirs = ones(3), torch.ones(3, device=TORCH_DEVICE)
    torch.from_dlpack(ours).mul_(2)
    briki.from_dlpack(theirs).mul_(3)
    tap.equal(ours, [2, 2, 2])
    tap.equal(theirs, [3, 3, 3])


def test_a_hidden_layout_is_not_shown():
    torch = pytorch()
    x, w = torch.randn(2, 16, 9, 9), torch.randn(32, 16, 3, 3)
    y = briki.nn.functional.conv2d(values(x.numpy()), values(w.numpy()))
    tap.close(torch.from_dlpack(y), torch.nn.functional.conv2d(x.double(), w.double()), 1e-4)


def test_weights_that_the_other_library_changes():
    torch = pytorch()
    weight, x = ones(16, 16, 3, 3), ones(1, 16, 3, 3)
    shared = torch.from_dlpack(weight)
    for value in (1, 2, 3):
        shared.fill_(value).sum().item()
        tap.equal(briki.nn.functional.conv2d(x, weight).flatten(), [144 * value] * 16)


def test_capsules():
    torch = pytorch()
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(2, device=TORCH_DEVICE))
    tap.equal(briki.from_dlpack(capsule), [1, 1])
    with tap.raises(TypeError, "not yet used"):
        briki.from_dlpack(capsule)
    tap.equal(torch.from_dlpack(to_dlpack(ones(2, requires_grad=True))), [1, 1])


def test_negative_strides_reach_pytorch_as_a_copy():
    backwards = briki.from_numpy(grid()[::-1])
    tap.equal(tap.peer("torch").from_dlpack(backwards), grid()[::-1])


@tap.each({"versioned": True, "unversioned": False})
def test_numpy(versions):
    for name in set(DTYPES) - {"bfloat16"}:
        array = grid().astype(name)[:, ::2].T
        tensor = briki.from_dlpack(Producer(array, versions))
        back = np.from_dlpack(Producer(tensor, versions))
        tap.equal(tensor, array)
        assert back.dtype == array.dtype and back.strides == array.strides and back.ctypes.data == array.ctypes.data
    tap.equal(briki.from_dlpack(Producer(grid()[::-1, :, ::-2], versions)), grid()[::-1, :, ::-2])


def test_copies_and_moves():
    array, tensor = grid(), values(grid())
    assert briki.from_dlpack(array, copy=False).data_ptr() == array.ctypes.data
    assert briki.from_dlpack(array, copy=True).data_ptr() != array.ctypes.data
    assert briki.from_dlpack(array, device="reference").device.type == "reference"
    assert briki.from_dlpack(tensor).data_ptr() == tensor.data_ptr()
    assert briki.from_dlpack(tensor.__dlpack__(copy=True)).data_ptr() != tensor.data_ptr()
    tap.equal(briki.from_dlpack(tensor.__dlpack__(dl_device=(1, 0))).numpy(), array)


def test_read_only_memory_is_never_written():
    if np.lib.NumpyVersion(np.__version__) < "2.1.0":
        tap.skip("this NumPy does not share read-only memory")
    frozen = bytes(8)
    tap.equal(briki.from_dlpack(Producer(np.frombuffer(frozen))).add_(1), [1])
    assert frozen == bytes([0] * 8)
    with tap.raises(BufferError, "read-only"):
        briki.from_dlpack(np.frombuffer(frozen), copy=False)


def test_imported_memory_is_let_go_with_its_last_view():
    array = grid()
    watcher, view = weakref.ref(array), briki.from_dlpack(array)[1]
    del array
    assert watcher() is not None
    del view
    assert watcher() is None


def test_exported_memory_lives_as_long_as_its_consumer_or_capsule():
    gc.collect()
    before = briki.cuda.memory_allocated(tap.DEVICE)
    consumer, unused = briki.from_dlpack(ones(100_000)), ones(100_000).__dlpack__()
    assert briki.cuda.memory_allocated(tap.DEVICE) >= before + 800_000
    briki.zeros(100_000, device=tap.DEVICE)
    tap.equal(consumer, np.ones(100_000))
    del consumer, unused
    assert briki.cuda.memory_allocated(tap.DEVICE) < before + 400_000


def test_shared_memory_at_exit():
    script = "import briki, numpy; a = numpy.from_dlpack(briki.ones(2)); b = briki.from_dlpack(numpy.ones(2)); "
    assert run_python(script + "numpy.kept = a, b, b.__dlpack__(), briki.from_dlpack(b)") == ""


def test_refusals():
    with tap.raises(BufferError, "detach"):
        np.from_dlpack(briki.ones(1, requires_grad=True))
    with tap.raises(BufferError, "meta"):
        np.from_dlpack(briki.ones(1, device="meta"))
    with tap.raises((RuntimeError, BufferError), "dtype"):  # NumPy drops the capsule while it raises
        np.from_dlpack(briki.ones(1).bfloat16())
    with tap.raises(ValueError, "stream"):
        ones(1).__dlpack__(stream=0)
    with tap.raises(BufferError, "type 10"):
        ones(1).__dlpack__(dl_device=(10, 0))
    with tap.raises(BufferError, "needs a copy"):
        briki.ones(1).__dlpack__(dl_device=(2, 0), copy=False)
    with tap.raises(TypeError, "list"):
        briki.from_dlpack([1])
    for array, word in (
        (np.ones(1, np.uint32), "uint32"),
        (np.ones([1] * 9), "9"),
    ):
        with tap.raises(briki.Error, word):
            briki.from_dlpack(array)


def gpu_streams():
    if not ON_GPU:
        tap.skip("only a GPU has streams")
    torch = pytorch()
    return torch, [torch.cuda.default_stream(), torch.cuda.Stream()]


def slow_ones(library):
    """Keeps the queue busy for tens of milliseconds."""
    x = mean = library.full((4096, 4096), 2.0**-12, device=TORCH_DEVICE)
    for _ in range(10):
        x = x @ mean
    return x * 4096


def test_pytorch_waits_for_briki():
    torch, streams = gpu_streams()
    for turn, stream in enumerate(streams * 3, 2):
        with torch.cuda.stream(stream):
            assert (torch.from_dlpack(slow_ones(briki) * turn) == turn).all().item()


def test_briki_waits_for_pytorch():
    torch, streams = gpu_streams()
    for turn, stream in enumerate(streams * 3, 2):
        with torch.cuda.stream(stream):
            assert (briki.from_dlpack(slow_ones(torch) * turn) == turn).all().item()


def test_memory_is_not_reused_under_a_running_kernel():
    torch, _ = gpu_streams()
    for producer, consumer in [(torch, briki), (briki, torch)] * 3:
        shared = consumer.from_dlpack(producer.full((4096, 4096), 5.0, device=TORCH_DEVICE))
        product = slow_ones(consumer) * shared
        del shared
        producer.zeros(4096, 4096, device=TORCH_DEVICE)
        assert (product == 5).all().item()


if __name__ == "__main__":
    tap.main()
