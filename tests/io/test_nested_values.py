"""The nested values of C and Julia, against Python's own reader and writer and PyTorch's files."""

import argparse
import collections
import math
import random
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p, string_at

import numpy as np

import briki
from briki import _dict
from briki._call import adopt
from briki._context import context
from briki._library import OUT, Handle, addresses, checked
from briki._types import open_device
from tests.io.files import ROOT, safetensors_bytes, same, scratch
from tests.io.test_bad_files import STRUCTURES, entry
from tests.io.test_checkpoints import every_kind_of_value
from tests.support import tap
from tests.support.device import values

NONE, BOOL, INT, FLOAT, STRING, TENSOR, LIST, TUPLE, DICT = range(9)


def made(name, *arguments):
    """Takes (type, value) pairs, and gives the last out-parameter."""
    handle = Handle()
    checked(name, *(kind for kind, _ in arguments), OUT)(*(value for _, value in arguments), handle)
    return handle


def to_c(value):
    if value is None or isinstance(value, int):
        kind = NONE if value is None else BOOL if isinstance(value, bool) else INT
        return made("bk_value_from_int", (c_int32, kind), (c_int64, value or 0))
    if isinstance(value, float):
        return made("bk_value_from_float", (c_double, value))
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        return made("bk_value_from_string", (c_char_p, data), (c_int64, len(data)))
    if briki.is_tensor(value):
        return made("bk_value_from_tensor", (c_void_p, value._handle))
    kind = {list: LIST, tuple: TUPLE, dict: DICT}[type(value)]
    parts = [to_c(part) for part in ([each for pair in value.items() for each in pair] if kind == DICT else value)]
    return made("bk_value_from_parts", (c_int32, kind), (c_void_p, addresses(parts)), (c_int64, len(parts)))


def read(name, handle, kind):
    result = kind()
    checked(name, c_void_p, POINTER(kind))(handle, result)
    return result.value


def from_c(handle):
    kind, count = c_int32(), c_int64()
    checked("bk_value_describe", c_void_p, POINTER(c_int32), POINTER(c_int64))(handle, kind, count)
    if kind.value <= TENSOR:
        return [
            lambda: None,
            lambda: bool(read("bk_value_int", handle, c_int64)),
            lambda: read("bk_value_int", handle, c_int64),
            lambda: read("bk_value_float", handle, c_double),
            lambda: string_at(read("bk_value_string", handle, c_void_p), count.value).decode(errors="surrogatepass"),
            lambda: adopt(made("bk_value_tensor", (c_void_p, handle))),
        ][kind.value]()
    keys = [Handle() for _ in range(count.value)]
    items = [from_c(made("bk_value_at", (c_void_p, handle), (c_int64, i), (OUT, key))) for i, key in enumerate(keys)]
    return dict(zip(map(from_c, keys), items)) if kind.value == DICT else tuple(items) if kind.value == TUPLE else items


def load(path, device=tap.DEVICE):
    return from_c(
        made("bk_value_load", (c_void_p, context()), (c_void_p, open_device(device)), (c_char_p, bytes(path)))
    )


def save(value, path):
    checked("bk_value_save", c_void_p, c_void_p, c_char_p)(context(), to_c(value), bytes(path))


def random_value(rng, depth=0):
    if depth < 4 and rng.random() < 0.6:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        keys = rng.sample(["a", "b", "a.b", "", "é", "__metadata__", 0, 1, "1", -7], len(items))
        return rng.choice([items, tuple(items), dict(zip(keys, items)), dict(zip(keys, items))])
    leaves = [None, True, False, 0, -(2**63), 2**63 - 1, 1.0, -0.0, 1e22, 5e-324, rng.random(), math.nan, -math.inf]
    return rng.choice([*leaves, "", 'é\U0001f600"\\\n\0\udc80', *(values([rng.random()]) for _ in range(12))])


def test_c_and_python_read_each_other_and_give_tensors_the_same_names():
    rng = random.Random(0)
    with scratch() as path:
        for value in [random_value(rng) for _ in range(150)]:
            stored = []
            for write in (briki.save, save):
                write(value, path)
                same(load(path), value)
                back = briki.load(path, tap.DEVICE)
                same(dict(back) if isinstance(back, dict) else back, value)
                flat = made(
                    "bk_dict_load", (c_void_p, context()), (c_void_p, open_device("cpu")), (c_char_p, bytes(path))
                )
                stored.append((list(_dict.tensors_of(flat)), list(_dict.strings_of(flat))))
            assert stored[0] == stored[1], value


def test_the_fixture_of_format_1_opens_whole():
    loaded, saved = load(ROOT / "tests/fixtures/format_1.safetensors"), every_kind_of_value()
    expected = {
        **saved,
        "model": dict(saved["model"]),
        "types": {name: each for name, each in saved["types"].items() if name not in ("int16", "int8", "uint16")},
        "leaves": [each.detach() for each in saved["leaves"]],
        "numbers": [None, True, str(2**70), 0.1, -0.0, math.inf, -math.inf, math.nan],
        "texts": [saved["texts"][0], values([0, 255], dtype=briki.uint8), "runs/1"],
        "collections": [[3], ("a",), {30: 2}, (2, 3), {(1, "a"): 2}],
        "numpy": [
            values([[1, 2]], dtype=briki.int64),
            values([0.5], dtype=briki.float64),
            values(0.75),
            values(True, dtype=briki.bool),
        ],
        "settings": {"lr": 0.1, "dtype": "bfloat16", "device": "cuda:1"},
    }
    same(loaded, expected)
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["1.weight"].data_ptr()
    assert load(ROOT / "tests/fixtures/format_1.safetensors", "meta")["numpy"][0].shape == (1, 2)


def test_a_state_dict_with_versions():
    state = briki.nn.BatchNorm1d(2).to(tap.DEVICE).state_dict()
    with scratch() as path:
        briki.save(state, path)
        same(load(path), dict(state))


class Node:
    def __init__(self, following):
        self.following = following


def test_a_file_of_pytorch():
    torch = tap.peer("torch")
    module, circle, chain = torch.nn.Linear(2, 1), Node(None), None
    circle.following = circle
    for _ in range(150):
        chain = Node(chain)
    large = [2**70 + 5, -(2**70), -(2**70) - 1]
    others = {"options": argparse.Namespace(rate=0.5), "counts": collections.Counter(a=2), "chain": chain}
    others |= {"array": np.array([[1.5, 2]], np.float32), "bytes": b"ab", "complex": torch.ones(2, dtype=torch.cfloat)}
    with scratch() as path:
        torch.save({"model": module, "ema": module, "circle": circle, "large": large, **others}, path)
        loaded = load(path)
        save(loaded, path)
        assert list(briki.load(path)) == list(loaded) == ["model", "ema", "circle", "large", *others]
    for name in ("model", "ema"):
        assert list(loaded[name]) == ["weight", "bias"]
        tap.equal(loaded[name]["weight"], module.weight)
    name = f"{__name__}.Node"
    assert loaded["circle"] == {"class": name, "args": (), "state": {"following": name}}
    assert [int(each, 16) for each in loaded["large"]] == large
    assert loaded["options"] == {"rate": 0.5} and loaded["counts"] == {"a": 2} and "complex64" in loaded["complex"]
    assert loaded["array"].tolist() == [[1.5, 2]] and loaded["bytes"].tolist() == [97, 98]


def test_flattening():
    value = {"w": values([1.0]), "groups": [{"lr": 0.5, "betas": (1, 0.5), "on": True, "ids": [3], "no": None}], 2: "s"}
    flat = made("bk_value_flatten", (c_void_p, context()), (c_void_p, to_c(value)))
    found = {name: (tensor.dtype, tensor.tolist()) for name, tensor in _dict.tensors_of(flat).items()}
    assert found == {
        "w": (briki.float32, [1]),
        "groups.0.lr": (briki.float64, 0.5),
        "groups.0.betas": (briki.float64, [1, 0.5]),
        "groups.0.on": (briki.bool, True),
        "groups.0.ids": (briki.int64, [3]),
    }
    assert _dict.strings_of(flat) == {"2": "s"}


DAMAGED = {
    **{name: text for name, text in STRUCTURES.items() if name not in ("objects", "endless")},
    "a stray comma": "[1,]",
    "an open string": '"a\\',
    "a bad number": "1-2",
    "two values": "1 2",
    "two kinds": '{"tuple": [], "set": []}',
    "no object": '{"object": 0}',
    "too deep": "[" * 102 + "]" * 102,
    "a bad digit": '{"hex_bytes": "0g"}',
}


@tap.each(DAMAGED)
def test_a_damaged_structure(text):
    with scratch() as path:
        path.write_bytes(safetensors_bytes({"__metadata__": {"briki.structure": text}, "a": entry()}, bytes(4)))
        with tap.raises(briki.errors.FormatError, "structure", path.name):
            load(path)


def test_a_few_shared_objects_cannot_stand_for_endless_values():
    rows = ",".join(f'["list","a",null,null,[{{"object":{i + 1}}},{{"object":{i + 1}}}]]' for i in range(60))
    text = f'{{"with_objects":[{{"object":0}},[{rows},["list","a",null,null,[]]]]}}'
    with scratch() as path:
        path.write_bytes(safetensors_bytes({"__metadata__": {"briki.structure": text}}))
        with tap.raises(briki.Unsupported, "limit"):
            load(path)


def test_bad_calls():
    deepest = 0
    for _ in range(100):
        deepest = [deepest]
    with scratch() as path:
        save(deepest, path)
        assert briki.load(path) == load(path) == deepest
        with tap.raises(briki.Error, "deeper"):
            to_c([deepest])
        with tap.raises(TypeError, "key"):
            save({(values(1.0),): 1}, path)
    with tap.raises(TypeError, "is a string, not an integer"):
        read("bk_value_int", to_c("1"), c_int64)
    with tap.raises(IndexError, "item 1 among 1"):
        made("bk_value_at", (c_void_p, to_c([0])), (c_int64, 1), (c_void_p, None))


if __name__ == "__main__":
    tap.main()
