"""Checkpoints as people publish them: with objects, whole modules and element types that Briki does not have."""

import collections
import copy
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import time
import types
import typing

import numpy as np

import briki
from briki.serialization import StandIn
from tests.io.files import FORMATS, archive, opened, same, saved, saved_again, scratch
from tests.support import tap

PROTOCOLS = {f"{name}, protocol {n}": {**FORMATS[name], "pickle_protocol": n} for name in FORMATS for n in (2, 4, 5)}


class Log:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("rate",)


class Options(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Layers(list):
    pass


class Stage(enum.Enum):
    FIT = "fit"


class Pair(typing.NamedTuple):
    first: object
    second: object


def plain_data():
    zone = datetime.timezone(datetime.timedelta(hours=-2), "west")
    return {
        "times": [datetime.datetime(2024, 1, 2, 3, 4, 5, 200, zone), datetime.date(2024, 1, 2), datetime.time(1, 2)],
        "paths": [pathlib.PureWindowsPath("C:/runs/a"), pathlib.Path("/runs")],
        "ranges": [range(1, 10**12, 3), slice(None, 2), collections.deque([1.0, [2]], maxlen=5)],
        "numbers": [
            1 + 2j,
            decimal.Decimal("0.10"),
            -(2**200),
            2**63,
            -(2**63),
            -129,
            1e-310,
            0.1 + 0.2,
            float("-inf"),
        ],
        "texts": ['\0"\\\n\U0001f600', "\udc80"],
        "settings": types.SimpleNamespace(lr=0.1, inner=types.SimpleNamespace(depth=3)),
    }


@tap.each(PROTOCOLS)
def test_plain_data_comes_as_itself(options):
    loaded = opened(saved(plain_data(), **options))
    same(loaded, plain_data())
    same(saved_again(loaded), plain_data())


def test_the_digits_of_protocol_1():
    numbers = [True, False, 2**40, -(2**70)]
    same(opened(saved(numbers, pickle_protocol=1)), numbers)


@tap.each(PROTOCOLS)
def test_numpy_arrays_of_any_kind(options):
    arrays = [np.array([["cat", "é"], ["", "dog"]]).T, np.array([b"ab", b"c"]), np.array(["big"], ">U3")]
    arrays += [np.array([[1, "a"], [None, (2, 3)]], object).T, np.array([1 + 2j], ">c8"), np.array([-3, 4], ">i2")]
    arrays += [np.ones((1,) * 9), np.arange(24.0).reshape(2, 3, 4)[:, ::2], np.int8(-3)]
    loaded = opened(saved([*arrays, np.zeros(2, "i4,f4")], **options))
    for values in (loaded, saved_again(loaded)):
        for got, expected in zip(values, arrays):
            assert (got.dtype, got.tolist()) == (expected.dtype.newbyteorder("="), expected.tolist()), got
        assert isinstance(values[-1], StandIn)


def test_the_version_of_pytorch_is_a_string():
    version = tap.peer("torch").__version__
    same(opened(saved(version)), str(version))


@tap.each(PROTOCOLS)
def test_objects_become_stand_ins(options):
    torch, slotted = tap.peer("torch"), Slotted()
    slotted.rate = 0.5
    value = {"log": Log(values=np.ones(2), best=torch.tensor(3.0)), "slotted": slotted, "stage": Stage.FIT}
    value |= {"options": Options(lr=0.1), "layers": Layers([1, 2]), "pair": Pair(1, torch.ones(1)), "keys": {Log: 4}}
    loaded = opened(saved(value, **options))
    for got in (loaded, saved_again(loaded), copy.deepcopy(loaded)):
        assert got["log"].pickled_class == f"{__name__}.Log" and "Log with values, best" in repr(got["log"])
        assert got["log"].values.tolist() == [1, 1] and got["log"].best.item() == 3 and got["slotted"].rate == 0.5
        assert got["options"] == {"lr": 0.1} and got["options"].lr == 0.1 and got["layers"] == [1, 2]
        assert got["stage"].pickled_args[-1] in ("fit", "FIT") and got["pair"].pickled_args[1].tolist() == [1]
        assert [(key.pickled_class, item) for key, item in got["keys"].items()] == [(f"{__name__}.Log", 4)]
    with tap.raises(AttributeError, "Log", "'step'"):
        loaded["log"].step()


def test_objects_that_hold_each_other():
    nodes = [Log(number=number) for number in range(50)]
    for node in nodes:
        node.all, node.circle = nodes, []
        node.circle.append(node.circle)
    loaded = opened(saved({"first": nodes[0]}))
    for got in (loaded["first"], saved_again(loaded)["first"]):
        assert got.all[7].all[0] is got and got.all[49].number == 49 and isinstance(got.circle[0], StandIn)


def test_a_long_chain_of_objects():
    link = b"cm\nLink\nq\0" + b"h\0)\x81}X\4\0\0\0next" * 5000 + b"K\7" + b"sb" * 5000
    start = time.thread_time()
    value = saved_again(opened(archive({"data.pkl": link + b"."})))
    for _ in range(5000):
        value = value.next
    assert value == 7 and time.thread_time() - start < 5


def test_arguments_that_would_take_for_ever_are_not_used():
    vast = pickle.dumps(range(10**18), 4)[11:-1]
    calls = [b"ccollections\ndeque\n" + vast, b"ctorch\nSize\n" + vast, b"cbuiltins\nbytearray\n\x8a\6\0\0\0\0\0\1"]
    for call in calls:
        assert isinstance(opened(archive({"data.pkl": call + b"\x85R."})), StandIn)


@tap.each(FORMATS)
def test_a_pickled_module_gives_its_state_dict(options):
    torch = tap.peer("torch")
    shared = torch.nn.Linear(2, 2, bias=False)
    block = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.SiLU())
    model = torch.nn.ModuleDict({"block": block, "first": shared, "second": shared}).half()
    model.register_buffer("grid", torch.ones(2), persistent=False)
    model.register_buffer("anchors", torch.rand(3))
    model.names, model.stride = {0: "person"}, torch.tensor([8.0])
    loaded = opened(saved({"model": model, "epoch": -1}, **options))
    expected = collections.OrderedDict(model.state_dict())
    same(loaded["model"].state_dict(), expected)
    same(saved_again(loaded)["model"], expected)
    same(loaded["model"].block.state_dict(), block.state_dict())
    assert loaded["model"].names == {0: "person"} and loaded["model"].stride.item() == 8
    assert loaded["model"]["first.weight"].data_ptr() == loaded["model"]["second.weight"].data_ptr()
    twin = briki.nn.Sequential(briki.nn.Conv2d(1, 2, 3), briki.nn.BatchNorm2d(2)).to(tap.DEVICE)
    twin.load_state_dict(loaded["model"].block)
    tap.equal(twin[0].weight, block[0].weight.float())


def test_a_traced_module():
    torch = tap.peer("torch")
    model = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    same(opened(saved(model)).state_dict(), model.state_dict())


WIDENED = {"int8": "int8", "int16": "int16", "uint16": "uint16", "uint32": "int64", "uint64": "int64"}
WIDENED |= {f"float8_{name}": "float16" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
WIDENED |= {"float8_e8m0fnu": "float32"}


@tap.each(list(WIDENED))
def test_every_value_is_widened_exactly(name):
    torch = tap.peer("torch")
    dtype = getattr(torch, name)
    codes = torch.arange(256, dtype=torch.uint8)
    narrow = (codes // 2 if name == "uint64" else codes).view(dtype).reshape(2, -1)
    expected = narrow.to(getattr(torch, WIDENED[name]))
    for options in FORMATS.values():
        same(opened(saved([narrow, narrow.T], **options)), [expected, expected.T])
    if "fnu" not in name:  # which the safetensors library does not write
        same(opened(tap.peer("safetensors.torch").save({"a": narrow}))["a"], expected)


def test_tensors_that_only_numpy_can_hold():
    torch = tap.peer("torch")
    tensors = {"complex": torch.tensor([[1 + 2j, 3j]]), "deep": torch.arange(4.0).reshape(2, *[1] * 7, 2)}
    tensors["vast"] = torch.tensor([2**64 - 1], dtype=torch.uint64)
    for content in (saved(tensors), tap.peer("safetensors.torch").save(tensors)):
        loaded = opened(content)
        for name, tensor in tensors.items():
            same(loaded[name], tensor.numpy())


def test_tensors_that_become_stand_ins():
    torch = tap.peer("torch")
    quantised = torch.quantize_per_tensor(torch.tensor([-1.0, 2.0]), 0.5, 0, torch.qint8)
    half = torch.ones(2, dtype=torch.int32).view(torch.complex32)
    value = [quantised, half, torch.eye(2).to_sparse(), torch.ones(1)._neg_view(), torch.empty(2, device="meta")]
    for options in FORMATS.values():
        *others, weight = saved_again(opened(saved([*value, torch.ones(1)], **options)))
        assert all(isinstance(each, StandIn) for each in others) and weight.tolist() == [1]
        assert others[0].pickled_args[0].tolist() == [-2, 4] and others[0].pickled_args[4][1] == 0.5
        assert (others[1].dtype, others[1].shape, others[1].data.tolist()) == ("complex32", (2,), [1, 0, 0, 0] * 2)


def test_the_versions_of_modules_survive():
    torch = tap.peer("torch")
    state = torch.nn.Sequential(
        torch.nn.BatchNorm1d(2), torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))
    ).state_dict()
    flat, nested = opened(saved(state)), opened(saved({"model": state}))
    for loaded in (flat, saved_again(flat), nested["model"], saved_again(nested)["model"]):
        assert loaded._metadata == state._metadata and loaded._metadata["0"] == {"version": 2}
    with scratch() as path:
        briki.save(flat, path)
        with tap.peer("safetensors").safe_open(path, "np") as file:
            assert sorted(file.keys()) == sorted(state) and "running_mean" not in file.metadata()["briki.structure"]


def test_strings_of_python_2():
    content = archive({"data.pkl": b"(U\2\xc3\xa9U\1\xe9U\1at."})
    for options, expected in [
        ({}, ("é", "é", "a")),
        ({"encoding": "latin1"}, ("Ã©", "é", "a")),
        ({"encoding": "bytes"}, (b"\xc3\xa9", b"\xe9", b"a")),
        ({"encoding": "ascii", "errors": "ignore"}, ("", "", "a")),
    ]:
        assert briki.load(io.BytesIO(content), None, pickle, mmap=True, weights_only=False, **options) == expected
    with tap.raises(ValueError, "unknown encoding"):
        briki.load(io.BytesIO(content), encoding="utf-9")


if __name__ == "__main__":
    tap.main()
