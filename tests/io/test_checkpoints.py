"""What `briki.save` writes comes back, and other libraries agree on it."""

import argparse
import collections
import io
import math
import random
from pathlib import Path

import numpy as np

import briki
from briki import nn
from tests.io.files import DTYPES, ROOT, safetensors_bytes, same, scratch
from tests.support import tap
from tests.support.device import ones, values


def round_trip(value):
    with scratch() as path:
        briki.save(value, path)
        return briki.load(path, map_location=tap.DEVICE)


def every_type():
    numbers = briki.tensor([[0, 1, 2], [3, 100, 255]], device=tap.DEVICE)
    return collections.OrderedDict((name, numbers.to(getattr(briki, name))) for name in reversed(DTYPES))


def every_kind_of_value():
    """The fixture of format 1 holds this, so add nothing here."""
    tied = values([1.5, -2.0])
    return {
        "model": collections.OrderedDict({"0.weight": tied, "1.weight": tied, "steps": values(7, dtype=briki.int64)}),
        "types": every_type(),
        "optimizer": {"state": {0: {"exp_avg": values([[0.25]])}}, "param_groups": [{"betas": (0.9, 0.999)}]},
        "leaves": [nn.Parameter(values([3.0])), nn.Parameter(values([4.0]), False), values([5.0], grad=True)],
        "empty": [ones(0, 3), {}, [], ()],
        "numbers": [None, True, 2**70, 0.1, -0.0, math.inf, -math.inf, math.nan],
        "texts": ['é\U0001f600"\\\n\0', b"\0\xff", Path("runs/1")],
        "collections": [{3}, frozenset("a"), collections.Counter({30: 2}), briki.Size([2, 3]), {(1, "a"): 2}],
        "numpy": [np.array([[1, 2]], np.uint32), np.array([0.5]), np.float32(0.75), np.bool_(True)],
        "settings": argparse.Namespace(lr=0.1, dtype=briki.bfloat16, device=briki.device("cuda:1")),
    }


def test_every_kind_of_value():
    same(round_trip(every_kind_of_value()), every_kind_of_value())


def test_the_fixture_of_format_1_opens():
    loaded = briki.load(ROOT / "tests/fixtures/format_1.safetensors")
    expected = every_kind_of_value()
    for newer in ("int16", "int8", "uint16"):  # than the fixture
        del expected["types"][newer]
    same(loaded, expected)
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["1.weight"].data_ptr()


def test_values_that_are_not_dictionaries():
    for value in (values([1.0]), [values(2.0)], 5, None, "text"):
        same(round_trip(value), value)


def test_names_that_collide():
    value = {"a.b": values(1.0), "a": {"b": values(2.0)}, 1: values(3.0), "1": values(4.0), "": values(5.0)}
    value |= {"__metadata__": values(6.0), "nul\0": values(7.0), "\udc80": values(8.0)}
    same(round_trip(value), value)


def test_the_states_of_other_random_generators():
    states = [random.Random(1).getstate(), np.random.RandomState(1).get_state(), np.random.PCG64(1).state]
    same(round_trip(states), states)


def test_a_tied_layer_stays_one_parameter():
    first, second = (nn.Sequential(layer, layer).to(tap.DEVICE) for layer in (nn.Linear(2, 2), nn.Linear(2, 2)))
    loaded = round_trip(first.state_dict())
    assert list(loaded) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()
    second.load_state_dict(loaded)
    assert second[0].weight is second[1].weight
    tap.equal(second[1].weight, first[0].weight)


def test_every_key_that_does_not_fit_is_named():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).to(tap.DEVICE)
    before = round_trip(model.state_dict())
    state = round_trip({"0.weight": ones(1), "0.bias": ones(3), "1.bias": ones(4), "module.1.weight": ones(1, 3)})
    with tap.raises(briki.Error, 'missing keys: "1.weight"', '"module.1.weight"', '"0.weight"', "[3, 2]", '"1.bias"'):
        model.load_state_dict(state)
    with tap.raises(briki.Error, "params_ema", "the one with the weights"):
        model.load_state_dict({"params_ema": before})
    same(model.state_dict(), before)


def test_equal_tensors_are_not_tied():
    loaded = round_trip({"a": ones(2), "b": ones(2)})
    loaded["a"].zero_()
    tap.equal(loaded["b"], [1, 1])


def test_a_tie_that_another_program_broke():
    tied = values([1.0, 2.0])
    with scratch() as path:
        briki.save({"a": tied, "b": tied}, path)
        path.write_bytes(path.read_bytes()[:-4] + np.float32(9).tobytes())
        assert [each.tolist() for each in briki.load(path, tap.DEVICE).values()] == [[1, 2], [1, 9]]


def test_views_and_hidden_layouts():
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    x, image = values(array), briki.rand(2, 8, 5, 5, device=tap.DEVICE)
    views = {
        "scalar": values(7, dtype=briki.int64),
        "expanded": values([1, 2]).expand(3, 2),
        "permuted": x.permute(2, 0, 1),
        "sliced": x[1:, ::2, 1:3],
        "row": x[1, 2],
        "reversed": briki.from_numpy(array[:, ::-1]),
        "convolved": nn.functional.conv2d(image, ones(16, 8, 3, 3)),
    }
    loaded = round_trip(views)
    same(dict(loaded), views)
    assert loaded["scalar"].shape == () and loaded["expanded"].tolist() == [[1, 2]] * 3
    tap.equal(loaded["permuted"], array.transpose(2, 0, 1))


def test_a_tensor_larger_than_the_staging_buffer():
    large = briki.arange(5_000_001, dtype=briki.int32, device=tap.DEVICE)
    tap.equal(round_trip(large), np.arange(5_000_001))


def test_many_tensors():
    tensor = ones(1)
    assert list(round_trip({f"{i}.weight": tensor + i for i in range(5000)}).values())[-1].item() == 5000


def test_the_safetensors_library_reads_what_briki_writes():
    tap.peer("torch")
    library = tap.peer("safetensors.torch")
    with scratch() as path:
        briki.save({"types": every_type(), "none": ones(0, 2), "one": values(1.0)}, path)
        read = library.load_file(path)
        with tap.peer("safetensors").safe_open(path, "pt") as file:
            assert file.metadata()["briki.format"] == "1"
    same(every_type(), collections.OrderedDict((name, read[f"types.{name}"]) for name in reversed(DTYPES)))
    assert read["none"].shape == (0, 2) and read["one"].shape == ()


def test_briki_reads_what_the_safetensors_library_writes():
    arrays = {name: np.array([[0, 1, 200]]).astype(name) for name in DTYPES if name != "bfloat16"}
    arrays |= {"empty": np.zeros((2, 0), np.float32), "scalar é": np.array(2.5)}
    with scratch() as path:
        tap.peer("safetensors.numpy").save_file(arrays, path, {"format": "np"})
        loaded = briki.load(path, tap.DEVICE)
    assert sorted(loaded) == sorted(arrays)
    for name, array in arrays.items():
        same(loaded[name].cpu().numpy(), array, name)


def test_any_byte_but_zero_is_true():
    header = {"a": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]}}
    assert briki.load(io.BytesIO(safetensors_bytes(header, b"\0\2\xff")), tap.DEVICE)["a"].sum().item() == 2


def test_open_files():
    stream = io.BytesIO()
    briki.save({"a": [values([1.0])]}, stream)
    stream.seek(0)
    same(briki.load(stream), {"a": [values([1.0])]})


def test_where_tensors_arrive():
    with scratch() as path:
        briki.save({"a": ones(2, 3)}, path)
        assert briki.load(str(path))["a"].device.type == "cpu"
        assert briki.load(path, "reference", weights_only=True)["a"].device.type == "reference"
        assert briki.load(path, lambda tensor, _: tensor.to("reference"))["a"].device.type == "reference"
        described = briki.load(path, "meta")["a"]
        assert described.is_meta and described.shape == (2, 3)


def test_what_cannot_be_saved_leaves_the_file_alone():
    circle = []
    circle.append(circle)
    cases = [
        ({"model": nn.Linear(1, 1)}, "'model'", "state_dict()"),
        ({"a": [print]}, "'a.0'", "never code"),
        ({"a": np.zeros(1, "i4,f4")}, "ndarray"),
        ({"a": briki.ones(1, device="meta")}, '"a"', "meta"),
        (circle, "holds itself"),
    ]
    with scratch() as path:
        briki.save(1, path)
        for value, *words in cases:
            with tap.raises(briki.Error, *words):
                briki.save(value, path)
        assert briki.load(path) == 1 and list(path.parent.iterdir()) == [path]


def test_a_compiled_function_saves_and_loads_on_every_call():
    with scratch() as path:

        @briki.compile
        def through_a_file(x):
            briki.save(x + 1, path)
            return briki.load(path, tap.DEVICE) * 2

        for turn in range(5):
            assert through_a_file(ones(1) * turn).item() == 2 * (turn + 1) and briki.load(path).item() == turn + 1


if __name__ == "__main__":
    tap.main()
