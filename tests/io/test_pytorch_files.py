"""Files that PyTorch wrote, and files that only pretend to be."""

import argparse
import collections
import gc
import io
import os
import pickle
import time
import weakref
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

import briki
from tests.io.files import DTYPES, FORMATS, archive, legacy, opened, refused, same, saved, scratch, tar, tensor_pickle
from tests.support import tap
from tests.support.device import run_python


@tap.each({f"{name}, protocol {n}": {**FORMATS[name], "pickle_protocol": n} for name in FORMATS for n in (2, 4, 5)})
def test_a_training_checkpoint(options):
    torch = tap.peer("torch")
    model = torch.nn.DataParallel(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 5, 5)).square().sum().backward()
    optimizer.step()
    x = torch.arange(24.0).reshape(2, 3, 4)
    value = {
        "params_ema": model.to(memory_format=torch.channels_last).state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict(),
        "types": [x.to(getattr(torch, name)) for name in DTYPES],
        "views": [x.permute(2, 0, 1), x[1, 1:, ::2], x[0, 0].expand(3, 4), x[1, 2, 3], x[:0], torch.empty(0, 2)],
        "leaves": [torch.nn.Parameter(x), torch.ones(1, requires_grad=True)],
        "numpy": [np.float64(31.5), np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.zeros(0), np.bool_(True)],
        "plain": [None, True, 2**70, -0.5, "é", b"\xff", b"", {1}, frozenset([2]), (1, 2, 3, 4), Path("runs/1")],
        "torch": [x.shape, torch.float16, torch.device("cuda:1")],
        "args": argparse.Namespace(lr=0.1),
    }
    same(opened(saved(value, **options)), value)


@tap.each(FORMATS)
def test_ties_survive(options):
    torch = tap.peer("torch")
    layer = torch.nn.Linear(2, 2)
    loaded = opened(saved(torch.nn.Sequential(layer, layer).state_dict(), **options))
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr() != loaded["0.bias"].data_ptr()


def test_dropping_a_checkpoint_frees_it_without_the_collector():
    content = legacy(b"}U\1w" + tensor_pickle(1, 0, (1,), (1,)) + b"s", [5])
    gc.disable()
    try:
        assert weakref.ref(opened(content)["w"])() is None
    finally:
        gc.enable()


def test_a_tensor_with_attributes_and_a_defaultdict():
    tensor = tap.peer("torch").ones(2)
    tensor.note = "scale"
    same(opened(saved(collections.defaultdict(list, a=tensor))), {"a": tensor})


def test_a_file_from_python_2_and_a_gpu_opens_without_pytorch():
    tensor = tensor_pickle(5, 1, (2, 2), (1, 2), b"torch.cuda")
    with scratch("old.pth") as path:
        path.write_bytes(legacy(b"ccollections\nOrderedDict\n]](U\6weight" + tensor + b"ea\x85R", [9, 1, 2, 3, 4]))
        script = f"import sys, briki; print(briki.load({str(path)!r})['weight'].tolist(), 'torch' in sys.modules)"
        assert run_python(script) == "[[1.0, 3.0], [2.0, 4.0]] False\n"


def test_a_big_endian_archive_that_was_compressed():
    members = {"data.pkl": tensor_pickle(2, 0, (2,), (1,)) + b".", "data/0": np.array([1, 2], ">f4").tobytes()}
    assert opened(archive({**members, "byteorder": b"big"}, zipfile.ZIP_DEFLATED)).tolist() == [1, 2]


def test_checksums():
    torch = tap.peer("torch")
    tensor = torch.full((100,), 7, dtype=torch.uint8)
    refused(saved(tensor).replace(bytes([7] * 100), bytes([8] * 100)), "CRC")
    torch.serialization.set_crc32_options(False)
    try:
        same(opened(saved(tensor)), tensor)
    finally:
        torch.serialization.set_crc32_options(True)


@tap.each(FORMATS)
def test_a_file_cut_anywhere(options):
    whole = saved({"weight": tap.peer("torch").ones(10, 10)}, **options)
    for length in range(4, len(whole), 11):
        refused(whole[:length], "truncated")


def test_torchscript_is_refused():
    torch, script = tap.peer("torch"), io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), script)
    refused(script.getvalue(), "TorchScript", kind=briki.Unsupported)


# {"w": Parameter}, as the first torchvision models were published
OLD_PARAMETER = b"ccollections\nOrderedDict\n)RU\1wctorch.nn.parameter\nParameter\n)\x81(U\0013QNN\x88\x89tbs"


def test_the_tar_format():
    content = tar(OLD_PARAMETER, range(8), 2, 2, 3, 1, 2, 1)
    weight = opened(content)["w"]
    assert weight.tolist() == [[2, 4, 6], [3, 5, 7]] and isinstance(weight, briki.nn.Parameter) and weight.requires_grad
    for length in range(300, len(content.rstrip(b"\0")), 97):
        refused(content[:length], "truncated")
    refused(tar(OLD_PARAMETER, range(8), 1, 2, -1, 1), "outside its storage")
    refused(content.replace(b"storages", b"model.pt"), "tar archive", "unpack")
    with scratch() as path:
        path.write_bytes(content)
        tap.equal(weight, tap.peer("torch").load(path, weights_only=False)["w"])


def test_an_archive_with_the_fields_of_one_over_4_gb():
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 4):
        content = archive({"data.pkl": tensor_pickle(2, 0, (2,), (1,)) + b".", "data/0": np.float32([1, 2]).tobytes()})
    assert b"PK\6\6" in content and opened(content).tolist() == [1, 2]


def test_no_values_are_read_on_meta():
    damaged = saved(tap.peer("torch").full((100,), 7.0)).replace(np.float32(7).tobytes(), bytes(4))
    assert briki.load(io.BytesIO(damaged), "meta").shape == (100,)


def test_a_dictionary_as_map_location():
    content = legacy(tensor_pickle(1, 0, (1,), (1,)), [5])  # saved from cuda:0
    for places, expected in (({"cuda:0": "reference"}, "reference"), ({"cuda:1": "reference"}, "cpu")):
        assert briki.load(io.BytesIO(content), places).device.type == expected


def test_other_archives_and_pickles():
    refused(archive({"a.npy": b""}), "zip archive", "not one that torch.save wrote")
    refused(pickle.dumps({"a": 1}), "pickle", "not one that torch.save wrote")


def test_a_small_file_that_doubles_60_times_is_refused_quickly():
    start = time.thread_time()
    refused(legacy(b"]q\0" + b"".join(b"](h%ch%ceq%c" % (n, n, n + 1) for n in range(60))), "limit of 10000000")
    assert time.thread_time() - start < 2


def test_sets_that_take_for_ever_to_compare_are_refused():
    doubled = b"q\0" + b"(h\0K\1\x86h\0K\2\x86\x91q\0" * 60
    refused(legacy(b"(N" + doubled + b"q\1N" + doubled + b"(h\0h\1\x91t"), "limit of 10000000")


@tap.each(FORMATS)
def test_a_function_as_map_location(options):
    torch = tap.peer("torch")
    weight = torch.nn.Parameter(torch.ones(2))
    content = saved([weight, weight.detach()], **options)
    parameter, tied = briki.load(io.BytesIO(content), lambda tensor, _: tensor.to("reference"))
    assert parameter.device.type == "reference" and parameter.data_ptr() == tied.data_ptr()
    assert parameter.requires_grad and not tied.requires_grad and tied.tolist() == [1, 1]
    with tap.raises(KeyError, "cpu"):  # the function's own fault is not the file's
        briki.load(io.BytesIO(content), lambda _, location: {}[location])


def test_no_code_runs():
    with scratch("made") as mark:

        class MakesAFolder:
            def __reduce__(self):
                return os.mkdir, (str(mark),)

        pickles = [pickle.dumps(MakesAFolder(), protocol) for protocol in (2, 4)]
        for each in pickles:
            refused(each, "not one that torch.save wrote")
            assert "mkdir" in opened(archive({"data.pkl": each})).pickled_class
        assert not mark.exists()


ONE = tensor_pickle(1, 0, (1,), (1,))
MALFORMED = {
    "outside its storage": legacy(tensor_pickle(2, 1, (2,), (1,)), [1, 2]),
    "negative": legacy(tensor_pickle(2, 1, (2,), (-1,)), [1, 2]),
    "truncated": legacy(tensor_pickle(2**40, 0, (2**40,), (1,)), [1]),
    "another size": legacy(ONE, [1, 2]),
    "list of storages": legacy(ONE),
    "its tensors need 8": archive({"data.pkl": tensor_pickle(2, 0, (2,), (1,)) + b".", "data/0": bytes(4)}),
    "data/0": archive({"data.pkl": tensor_pickle(2, 0, (2,), (1,)) + b"."}),
    "bytes for a file of its size": legacy(tensor_pickle(1, 0, (2**20, 2**20), (0, 0)), [1]),
    "limit of 100": legacy(b")" + b"\x85" * 100_000),
    "holds itself": legacy(b"]q\0h\0a"),
    "nests deeper": legacy(b"})" + b"\x85" * 100_000 + b"Ns"),
    "sets the state": legacy(b"ccollections\nOrderedDict\n}b"),
    "calls a": legacy(b"N)R"),
    "lacks its operands": legacy(b"N(\x85"),
    "never stored": legacy(b"h\7"),
    "two sizes": legacy(b"(" + ONE + tensor_pickle(2, 0, (1,), (1,)) + b"t", [1]),
    "overflows": legacy(tensor_pickle(1, 0, (2**40, 2**40), (0, 0)), [1]),
    "instruction 0x82": legacy(b"\x82\1"),
}


@tap.each(list(MALFORMED))
def test_malformed(words):
    refused(MALFORMED[words], words)


if __name__ == "__main__":
    tap.main()
