"""A model that is only run holds each weight once, and nothing else shows it."""

import copy
import gc
import io
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import briki
from briki import nn
from tests.plans.twins import PATHS, settle
from tests.support import tap

WIDTH = 256
briki.backends.cpu.winograd = False  # whether it can unpack depends on the machine, so it has a test of its own


def network():
    """Nearly all of its memory is weights, for a product and for convolutions."""
    if tap.DEVICE != "cpu":
        tap.skip("only the CPU packs weights")
    briki.manual_seed(0)
    convolutions = nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * WIDTH, WIDTH)).eval()


def image(batch=1, side=8):
    return briki.tensor(np.random.default_rng(side).standard_normal((batch, WIDTH, side, side), np.float32))


def in_use():
    gc.collect()
    return briki.cuda.memory_allocated("cpu")


def weights_of(model):
    return {name: tap.as_array(value) for name, value in model.state_dict().items()}


def assert_same_bits(state, expected):
    assert list(state) == list(expected)
    for name, value in state.items():
        assert tap.as_array(value).tobytes() == expected[name].tobytes(), name


def assert_held_once(action, weights):
    before, size = in_use(), sum(value.nbytes for value in weights.values())
    kept = action()
    assert in_use() - before < 0.25 * size, f"{in_use() - before} more bytes, beside {size} of weights"
    return kept


def assert_brought_back(model, weights):
    before = in_use()
    assert_same_bits(model.state_dict(), weights)
    assert in_use() - before > 0.9 * sum(value.nbytes for value in weights.values()), "the originals had stayed"


@briki.no_grad()
def serving(model, x):
    compiled = briki.compile(model)
    settle(compiled, x)
    return compiled


def served():
    """A model that has been run, its compiled form, and a twin that has not."""
    model, twin = network(), network()
    return model, assert_held_once(lambda: serving(model, image()), weights_of(twin)), twin


def assert_same_results(compiled, twin, x):
    expected = twin(x)  # with gradients, so that the twin packs nothing
    with briki.no_grad():
        for result in settle(compiled, x):
            tap.close(result, expected, 1e-4)


@tap.each(PATHS)
def test_a_compiled_model_holds_its_weights_once(path):
    with path():
        model, compiled, twin = served()
        assert_same_results(compiled, twin, image())
    assert_same_bits(model.state_dict(), weights_of(twin))
    assert_same_results(compiled, twin, image())


@tap.each({str(dtype): dtype for dtype in (briki.float32, briki.float64)})
@briki.no_grad()
def test_so_does_an_eager_one(dtype):
    model, x = network().to(dtype), image().to(dtype)
    weights = weights_of(model)
    first = assert_held_once(lambda: model(x), weights)
    tap.equal(model(x), first)
    assert_same_bits(model.state_dict(), weights)


@briki.no_grad()
def test_an_operand_that_is_no_parameter_is_not_dropped():
    a, b = briki.randn(64, WIDTH), briki.randn(WIDTH, WIDTH)
    _ = a @ b
    before = in_use()
    b.sum().item()
    assert in_use() == before


def test_every_bit_pattern_comes_back():
    model = network()
    random = np.random.default_rng(0)
    weights = {
        name: random.integers(2**32, size=value.shape, dtype=np.uint32).view(np.float32)
        for name, value in model.state_dict().items()
    }
    model.load_state_dict({name: briki.tensor(value) for name, value in weights.items()})
    assert_held_once(lambda: serving(model, image()), weights)
    assert_same_bits(model.state_dict(), weights)


def saved_and_loaded(model):
    with tempfile.TemporaryDirectory() as folder:
        briki.save(model.state_dict(), Path(folder, "weights.safetensors"))
        return briki.load(Path(folder, "weights.safetensors"))


def exported(model):
    briki.onnx.export(model, image(), file := io.BytesIO())
    return file.getvalue()


def each_weight(read):
    return lambda model: {name: read(value) for name, value in model.state_dict().items()}


READERS = {
    "numpy": each_weight(lambda value: value.numpy()),
    "DLPack": each_weight(np.from_dlpack),
    "slices": each_weight(lambda value: briki.cat([value[:5], value[5:]])),
    "a compiled function": each_weight(briki.compile(lambda value: value * 1)),
    "save": saved_and_loaded,
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
    "to": lambda model: model.to(briki.float64).to(briki.float32).state_dict(),
    "another device": lambda model: model.to("reference").to("cpu").state_dict(),
}


@tap.each(READERS)
def test_reading_the_weights(read):
    model, compiled, twin = served()
    assert_same_bits(read(model), weights_of(twin))
    assert_same_results(compiled, twin, image())


def test_export_writes_the_same_file():
    model, _, twin = served()
    assert exported(model) == exported(twin)


def test_weights_outlive_the_plans():
    model, compiled, twin = served()
    state = model.state_dict()
    del model, compiled
    gc.collect()
    assert_same_bits(state, weights_of(twin))


def train(model, wrap):
    optimizer = briki.optim.SGD(model.parameters(), lr=0.1)

    @wrap
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(2):
        step(image())


@briki.no_grad()
def change_a_part(model):
    for weight in model.parameters():
        weight[3:7] += 0.01


def write_through_numpy(model):
    for weight in model.parameters():
        weight.detach().numpy()[3:7] += 0.01


WRITERS = {
    "training": lambda model: train(model, lambda step: step),
    "compiled training": lambda model: train(model, briki.compile),
    "load_state_dict": lambda model: model.load_state_dict({k: v.flip(0) for k, v in network().state_dict().items()}),
    "a part": change_a_part,
    "numpy": write_through_numpy,
}


@tap.each(WRITERS)
def test_changing_the_weights(write):
    model, compiled, twin = served()
    for _ in range(2):  # the second time, the changed weights have been dropped
        write(model)
        write(twin)
        assert_same_results(compiled, twin, image())
    assert_same_bits(model.state_dict(), weights_of(twin))


def test_other_sizes():
    model, compiled, twin = served()
    for batch, side in [(1, 1), (4, 14), (1, 3), (2, 24), (1, 8)]:
        assert_same_results(compiled, twin, image(batch, side))
    assert_same_bits(model.state_dict(), weights_of(twin))


@tap.each({"NaN": np.nan, "a huge value": 1e8})
def test_winograd_computes_odd_pixels_from_its_packed_form(value):
    """From the third size on, filters are only reordered beforehand, on any machine."""
    if tap.DEVICE != "cpu":
        tap.skip("only the CPU packs weights")
    model, x = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), image(1, 32)
    twin = copy.deepcopy(model)
    weights, odd = weights_of(twin), x.clone()
    odd[0, :, 0, 0] = value
    expected = twin(odd)
    briki.backends.cpu.winograd = True
    try:
        compiled = serving(model, image(1, 1))
        with briki.no_grad():
            compiled(image(2, 1))
            found = compiled(odd)
    finally:
        briki.backends.cpu.winograd = False
    assert "winograd" in compiled.explain()
    tap.close(found, expected, 1e-4)
    tap.close(found[..., 2:, 2:], expected[..., 2:, 2:], 1e-4, "the pixels that the odd one does not reach")
    assert_brought_back(model, weights)


def test_a_weight_with_a_second_use():
    model, twin = network(), network()

    def function(layers):
        return lambda x: layers(x) + layers[6].weight[:, 0] + layers[0].weight.sum()

    assert_same_results(briki.compile(function(model)), function(twin), image())
    assert_same_bits(model.state_dict(), weights_of(twin))


def test_a_folded_weight_is_held_beside_its_packed_form_alone():
    def make():
        return nn.Sequential(
            network()[0], nn.BatchNorm2d(WIDTH), nn.Conv2d(WIDTH, 4 * WIDTH, 2), nn.BatchNorm2d(4 * WIDTH)
        )

    model, twin = make().eval(), make().eval()
    weights, before = weights_of(twin), in_use()
    compiled = serving(model, image(1, 2))
    assert in_use() - before < 1.25 * sum(value.nbytes for value in weights.values())
    assert_same_results(compiled, twin, image(1, 2))
    assert_same_bits(model.state_dict(), weights)


def onnx_model(folder):
    path = Path(folder, "model.onnx")
    path.write_bytes(exported(network()))
    return briki.load_onnx(path), briki.load_onnx(path), path


@tap.each({"deleted": Path.unlink, "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size))})
def test_the_file_is_not_needed_after_loading(spoil):
    with tempfile.TemporaryDirectory() as folder:
        model, twin, path = onnx_model(folder)
        weights = weights_of(twin)
        compiled = assert_held_once(lambda: serving(model, image()), weights)
        spoil(path)
        assert_same_bits(model.state_dict(), weights)
        assert_same_results(compiled, network(), image())


def test_threads_that_start_together_end_up_with_one_copy():
    with tempfile.TemporaryDirectory() as folder:
        model, twin, _ = onnx_model(folder)
    compiled, start, x, weights = briki.compile(model), threading.Barrier(3), image(), weights_of(twin)

    @briki.no_grad()
    def serve(_):
        start.wait(60)
        settle(compiled, x)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))
    with briki.no_grad():
        settle(compiled, x)
    assert_brought_back(model, weights)


if __name__ == "__main__":
    tap.main()
