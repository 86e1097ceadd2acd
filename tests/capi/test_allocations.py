"""Failed allocations in every op, every ONNX operator, and the calls that allocations.c does not make."""

import contextlib
import ctypes
import re
import tempfile
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_uint64
from pathlib import Path

import numpy as np

import briki
from briki._call import adopt, call_outputs, new_attrs, tensor_array
from briki._context import context
from briki._dict import new_dict, tensors_of
from briki._library import Handle, addresses, checked, text_of
from briki._types import open_device
from scripts.list_ops import records, working_sample
from tests.capi import failures
from tests.capi.failures import sweep
from tests.layers.handles import forward, layer, state
from tests.onnx.cases import cases
from tests.onnx.graphs import each_leaf, parsed, tensor
from tests.onnx.programs import PROGRAMS, draw
from tests.onnx.test_backend import read
from tests.onnx.test_quantized import FUSED, GRAPHS, between_pairs, fused
from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
FOLDER = tempfile.TemporaryDirectory()
OPS = {op["name"]: op for op in records()}


def call(name, *arguments):
    checked(name)(*arguments)


def new(name, *arguments):
    call(name, *arguments, byref(made := Handle()))
    return made


def path_of(name, content=b""):
    Path(FOLDER.name, name).write_bytes(content)
    return str(Path(FOLDER.name, name)).encode()


def test_the_sweep_notices_a_leak_and_a_wrong_result():
    kept = []

    def leaks():
        kept.append(briki.ones(2, device=tap.DEVICE))

    def goes_wrong():
        with contextlib.suppress(briki.OutOfMemoryError):
            return briki.ones(2).sum().item()
        return 0

    with tap.raises(AssertionError, "leaks"):
        sweep(leaks)
    with tap.raises(AssertionError, "after failing allocation"):
        sweep(goes_wrong)


def op_with_gradients(op, dtype=None):
    (specs, attrs), usual = working_sample(op)

    def action():
        briki.manual_seed(0)
        inputs = [
            None if shape is None else briki.ones(shape, dtype=fixed or dtype or usual, device=tap.DEVICE)
            for shape, fixed in specs
        ]
        sources = [x.requires_grad_() for x in inputs if x is not None and (x.is_floating_point() or x.is_complex())]
        results = call_outputs(op["name"], int(bool(op["outputs"])), *inputs, **attrs)
        if results and results[0].requires_grad:
            results[0].backward(briki.ones_like(results[0]))
        return [] if op["name"] == "empty" else [*results, *(x.grad for x in sources)]

    return action


@tap.each({name: op for name, op in OPS.items() if op["outputs"]})
def test_an_op_and_its_gradient(op):
    assert sweep(op_with_gradients(op))


@tap.each(["abs", "div", "exp", "matmul", "sum", "cat"])
def test_an_op_on_complex_tensors(name):
    assert sweep(op_with_gradients(OPS[name], briki.complex64))


def sweep_onnx(data, inputs):
    def run():
        briki.manual_seed(0)
        return model(*inputs)

    assert sweep(lambda: bool(new("bk_onnx_decode", context(), data, c_int64(len(data)), open_device(tap.DEVICE))))
    model = briki.load_onnx(data, tap.DEVICE)
    assert sweep(run)


def test_each_onnx_operator():
    onnx, seen = tap.peer("onnx"), set()
    for case in sorted(cases(), key=lambda case: (case / "model.onnx").stat().st_size):
        data = (case / "model.onnx").read_bytes()
        kinds = {node.op_type for node in onnx.load_from_string(data).graph.node}
        if len(data) < 2000 and kinds - seen and (case / "test_data_set_0").is_dir():
            with contextlib.suppress(briki.Unsupported):
                briki.load_onnx(data, "meta")
                sweep_onnx(data, read(case / "test_data_set_0", "input"))
                seen |= kinds
    assert len(seen) > 150 and {"Attention", "DFT", "NonMaxSuppression", "QLinearConv", "RoiAlign"} <= seen, len(seen)


@tap.each({name: PROGRAMS[name] for name in PROGRAMS if re.search("large|scan|mapped seq|optional|function", name)})
def test_control_flow(program):
    sweep_onnx(program.model().SerializeToString(), each_leaf(tensor, program.calls[0]))


@tap.each({name: GRAPHS[name] for name in GRAPHS if re.search("residual|unequal|pool", name)})
def test_a_quantised_graph(graph):
    sweep_onnx(between_pairs(graph[0], "uint8"), [tensor(draw(2, 8, 6, 6))])


@tap.each(FUSED)
def test_a_quantised_operator_of_onnx_runtime(nodes):
    sweep_onnx(fused(nodes), [tensor(draw(4, 9))])


def small_file():
    text = """(float[n, 4, 3, 3] x) => (float[n, 2] y) {
        c = Conv(x, w) r = Relu(c) f = Flatten(r) y = Gemm(f, v)}"""
    return path_of("small.onnx", parsed(text, w=draw(4, 4, 3, 3), v=draw(4, 2)).SerializeToString())


def test_quantising_and_running_the_result():
    source, target, x = small_file(), path_of("bytes.onnx"), tensor(draw(2, 4, 3, 3))
    samples, options = tensor_array([x], "sample"), new_attrs(max_error=1.0)
    assert sweep(lambda: text_of(new("bk_onnx_quantize", context(), source, samples, 1, None, 0, options, target)))
    data = Path(target.decode()).read_bytes()
    assert b"QuantizeLinear" in data
    sweep_onnx(data, [x])


def test_a_model_from_a_file():
    path, x = small_file(), draw(1, 4, 3, 3)

    def action():
        model, y = new("bk_model_open", path, tap.DEVICE.encode()), np.zeros(2, np.float32)
        for _ in range(3):  # a capture, a replay, and one that allocates nothing
            call("bk_model_predict", None, model, x.ctypes, c_int64(x.nbytes), y.ctypes, c_int64(y.nbytes))
        return y

    assert sweep(action)


def test_a_model_of_containers():
    x = tensor(draw(2, 2))

    def action():
        briki.manual_seed(0)
        wide = layer("linear", in_features=2, out_features=4, device=tap.DEVICE)
        block = layer("residual", layer("concat", layer("sequential"), layer("neg")), wide, shortcut="1")
        new("bk_optimizer_from_layer", context(), b"adam", None, block)
        model, inputs, outputs = new("bk_layer_compile", block), tensor_array([x], "input"), []
        for _ in range(2):
            call("bk_model_run", context(), model, inputs, 1, byref(y := Handle()), 1)
            outputs += [adopt(y), briki.zeros(2, 4, device=tap.DEVICE)]
            call("bk_model_run_into", None, model, inputs, 1, tensor_array(outputs[-1:], "output"), 1)
        return outputs

    assert sweep(action)


def test_a_model_is_whole_after_a_failure():
    """Here one model meets all the failures, while its weights change."""
    dense, x = layer("linear", in_features=2, out_features=2, bias=False, device=tap.DEVICE), tensor(draw(3, 2))
    model, weight, start = new("bk_layer_compile", dense), state(dense)["weight"].detach(), tensor(draw(2, 2))

    def action():
        for scale in (1, 2):
            weight.copy_(start * scale)
            call("bk_model_run", None, model, tensor_array([x], "input"), 1, byref(y := Handle()), 1)
            tap.close(adopt(y), draw(3, 2) @ draw(2, 2).T * scale)
        return []

    assert sweep(action)
    assert sweep(lambda: text_of(new("bk_model_explain", model)).count("plan for"))


def test_the_tensors_of_layers():
    def action():
        briki.manual_seed(0)
        attrs = new_attrs(embed_dim=2, num_heads=1, device=tap.DEVICE)
        call("bk_layer_tensors", context(), b"multi_head_attention", attrs, byref(own := Handle()), byref(Handle()))
        call("bk_layer_initialize", context(), b"multi_head_attention", None, own)
        weight = tensors_of(own)["out_proj.weight"]
        dense = layer("linear", in_features=2, out_features=2, device=tap.DEVICE)
        call("bk_layer_set_tensor", dense, b"weight", new("bk_tensor_deep_copy", context(), weight._handle, None))
        return forward(dense, weight)

    assert sweep(action)


def test_building_a_nested_value():
    x = tensor([1.0, 2.0])

    def action():
        parts = [new("bk_value_from_string", b"a", c_int64(-1)), new("bk_value_from_float", c_double(0.5))]
        parts += [new("bk_value_from_int", 2, c_int64(7)), new("bk_value_from_dict", new_dict({"x": x}, {"k": "v"}))]
        whole = new("bk_value_from_parts", 8, addresses(parts), c_int64(len(parts)))
        call("bk_value_float", new("bk_value_get", whole, b"a"), byref(number := c_double()))
        return [number.value, *tensors_of(new("bk_value_flatten", context(), whole)).values()]

    assert sweep(action)


def test_exporting_with_symbols():
    x, path, locate = tensor(draw(5)), path_of("symbols.onnx"), ctypes.CFUNCTYPE(None)(lambda: None)

    def record():
        call("bk_recording_set_locator", context(), locate, None)
        length, four = new("bk_tensor_extent", context(), x._handle, 0), new("bk_number_int", c_int64(4))
        rest = new("bk_number_apply", context(), b"remainder", length, four)
        call("bk_number_read", context(), new("bk_number_apply", context(), b"gt", length, four), None, None)
        new("bk_number_describe", context(), rest, None)
        call("bk_attrs_set_numbers", context(), attrs := new_attrs(value=0), b"pad", addresses([rest, four]), 2)
        call("bk_call", context(), b"pad", tensor_array([x], "input"), 1, attrs, byref(padded := Handle()), 1)
        return new_dict({"y": briki.fft.rfft(adopt(padded)).abs()}, {})

    def action():
        call("bk_recording_begin", context(), new_dict({"x": x}, {"x:0": "n"}))
        try:
            outputs = record()
        except briki.Error:
            call("bk_recording_end", context(), None, None)
            raise
        recording = new("bk_recording_end", context(), outputs)
        call("bk_onnx_save", context(), byref(recording), 1, None, 0, path)
        return len(Path(path.decode()).read_bytes())

    assert sweep(action)
    assert sweep(lambda: bool(new("bk_number_complex", c_double(1), c_double(2))))


@contextlib.contextmanager
def deferred(plan, inputs):
    call("bk_plan_enter", context(), plan, inputs, len(inputs))
    try:
        yield
    finally:
        with contextlib.suppress(briki.OutOfMemoryError):
            call("bk_plan_abort", context())


def test_tapes():
    x, seed = tensor([1.0, 2.0]).requires_grad_(), tensor([1.0, 3.0])
    inputs, seeds, reached = tensor_array([x], "input"), tensor_array([seed], "seed"), byref(c_int32())

    def action():
        plan, grads = new("bk_plan_new"), [briki.zeros_like(seed) for _ in range(3)]
        call("bk_plan_new_key", context(), plan, byref(key := c_uint64()))
        with deferred(plan, inputs):
            call("bk_plan_vouch", context(), key, None, 0)
            y = (x * x).sin()
            call("bk_plan_leave", context(), c_int64(0), tensor_array([y], "result"), 1, byref(why := c_char_p()))
        if why.value:
            raise briki.OutOfMemoryError(why.value)
        tape = new("bk_plan_replay_taped", context(), plan, key, inputs, 1)
        for grad in grads[:2]:  # a capture and a replay
            call("bk_tape_gradients", context(), tape, seeds, 1, tensor_array([grad], "target"), 1, reached)
        call("bk_tape_results", context(), tape, byref(again := Handle()), 1)
        last = tensor_array(grads[2:], "target")
        call("bk_gradients_into", context(), addresses([again]), seeds, 1, inputs, 1, 0, last, reached)
        call("bk_plan_forget", context(), plan, key)
        return grads

    assert sweep(action)


def test_a_deferred_call_in_parts():
    x = tensor([1.0, 2.0])

    def action():
        with deferred(new("bk_plan_new"), tensor_array([x], "input")):
            call("bk_plan_vouch", context(), c_uint64(), None, 0)
            y = x.sin()
            call("bk_plan_doubt", context())
            call("bk_plan_split", context())
            y = y + x
            call("bk_plan_leave", context(), c_int64(-1), None, 0, None)
        return y

    assert sweep(action)


ALLOCATE_NOTHING = """changes_count changes_note device_poll dtype_count dtype_describe dtype_promote
    layer_set_automatic model_count model_input model_output plan_count_watch plan_has_key plan_may_watch plan_obstacle
    tensor_note_write tensor_storage_id tensor_write_count threads_use_openmp value_int value_string""".split()


def test_every_call_since_the_first_release_is_swept():
    added = set(re.findall(r"\bbk_\w+(?=;)", (ROOT / "capi/exports.map").read_text()))
    sources = Path(__file__).read_text() + (ROOT / "tests/capi/allocations.c").read_text()
    assert len(added) > 60 and added - set(re.findall(r"bk_\w+", sources)) == {f"bk_{n}" for n in ALLOCATE_NOTHING}


if __name__ == "__main__":
    failures.preload()
    tap.main()
