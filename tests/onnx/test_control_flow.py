"""Loops, branches, sequences, optionals and functions, against ONNX Runtime, and what is refused among them."""

import numpy as np

import briki
from briki.errors import ArgumentError, FormatError, OutOfRangeError, ShapeError, WrongTypeError
from briki.onnx._quantize import quantize_file
from tests.io.files import scratch
from tests.onnx.graphs import each_leaf, leaves, loaded, outline, outputs_of, parsed, tensor
from tests.onnx.networks import exported, onnx_runtime
from tests.onnx.programs import OWN, PROGRAMS, draw, whole
from tests.onnx.test_export_again import again, is_valid
from tests.support import tap


def load(program):
    return briki.load_onnx(program.model().SerializeToString(), tap.DEVICE)


def check_same(got, expected, tolerance=1e-5):
    assert outline(got) == outline(expected), (outline(got), outline(expected))
    for one, wanted in zip(leaves(got), leaves(expected), strict=True):
        tap.close(one, wanted, tolerance)


@tap.each(PROGRAMS)
def test_eager_and_compiled(program):
    model, peer = load(program), onnx_runtime(program.model().SerializeToString())
    compiled = briki.compile(model)
    for arrays in 5 * program.calls:
        inputs, expected = each_leaf(tensor, arrays), peer(*arrays)
        check_same(outputs_of(model, inputs), expected)
        with briki.no_grad():
            check_same(outputs_of(model, inputs, compiled), expected)


@tap.each(PROGRAMS)
def test_gradients_follow_finite_differences(program):
    model = load(program).double()
    inputs = each_leaf(
        lambda a: tensor(a).double().requires_grad_() if a.dtype.kind == "f" else tensor(a), program.calls[0]
    )
    sources = [x for x in [*leaves(inputs), *model.parameters()] if x.requires_grad]
    steps = [tensor(draw(*x.shape, seed=9 + i)).double() for i, x in enumerate(sources)]

    def loss(call):
        return sum((y * tensor(draw(*y.shape, seed=7))).sum() for y in leaves(call(*inputs)) if y.is_floating_point())

    def moved_by(amount):
        with briki.no_grad():
            for x, step in zip(sources, steps, strict=True):
                x += amount * step
            return loss(model).item()

    slope = (moved_by(1e-6) - moved_by(-2e-6)) / 2e-6
    moved_by(1e-6)
    for call in [model] + 4 * [briki.compile(model)]:
        grads = briki.autograd.grad(loss(call), sources)
        tap.close(sum((grad * step).sum() for grad, step in zip(grads, steps, strict=True)), slope, 1e-6)


@tap.each(PROGRAMS)
def test_exported_again(program):
    """With the number of tensors fixed, since a traced model takes and gives only tensors."""
    model, peer, first = load(program), onnx_runtime(program.model().SerializeToString()), program.calls[0]
    for example in [first] + [call for call in program.calls if len(leaves(call)) != len(leaves(first))]:
        ports = [port for port, value in zip(model.inputs, example, strict=True) for _ in leaves(value)]
        axes = {
            f"x{i}": [k for k, size in enumerate(port["shape"]) if isinstance(size, str)]
            for i, port in enumerate(ports)
        }
        data = again(model, each_leaf(tensor, example), dynamic_axes=axes)
        for arrays in (call for call in program.calls if len(leaves(call)) == len(leaves(example))):
            check_same(onnx_runtime(data)(*leaves(arrays)), leaves(peer(*arrays)))
            check_same(leaves(briki.load_onnx(data, tap.DEVICE)(*map(tensor, leaves(arrays)))), leaves(peer(*arrays)))


@tap.each(["a loop over the rows", "a scan with axes and directions", "a split, mapped and joined"])
def test_in_half_precision(name):
    program = PROGRAMS[name]
    model, arrays = load(program).half(), each_leaf(np.float16, program.calls[0])
    expected = onnx_runtime(program.model().SerializeToString())(*program.calls[0])
    check_same(outputs_of(model, each_leaf(tensor, arrays)), each_leaf(np.float16, expected), 2**-7)
    assert is_valid(again(model, each_leaf(tensor, arrays)))


@tap.each(["a loop over the rows", "a loop that carries its own counter", "sizes from a sequence", "a mapped sequence"])
def test_what_follows_from_sizes_is_replayed_whole(name):
    compiled, inputs = briki.compile(load(PROGRAMS[name])), each_leaf(tensor, PROGRAMS[name].calls[0])
    with briki.no_grad():
        for _ in range(5):
            compiled(*inputs)
    assert "host code: skipped" in compiled.explain(), compiled.explain()


def test_a_scripted_model_trains_as_in_pytorch():
    torch = tap.peer("torch")

    class Steps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(draw(3, 3)))

        def forward(self, x):
            h, states = x[0], []
            for i in range(x.size(0)):
                h = torch.tanh(h @ self.weight + x[i])
                if bool(h.sum() > 0):
                    h = h * 0.5
                states.append(h)
            return torch.stack(states)

    network, x = Steps(), draw(6, 3)
    model = briki.load_onnx(exported(torch.jit.script(network), (2, 3), dynamic=[0], opset_version=13), tap.DEVICE)
    for module, make in ((network, torch.tensor), (model, tensor)):
        module(make(x)).square().sum().backward()
    tap.close(model(tensor(x)), network(torch.tensor(x)))
    tap.close(model.get_parameter("weight").grad, network.weight.grad)


def test_a_weight_that_a_loop_hands_on_stays_one_parameter():
    body = "g (int64 i, bool c, float[2] v) => (bool c, float[2] p) {p = Identity(w)}"
    model = loaded(
        f"(int64 n) => (float[2] y) {{u = Loop(n, , w) <body = {body}> y = Mul(u, w)}}", w=np.float32([1, 3])
    )
    model(tensor(2)).sum().backward()
    tap.equal(model.get_parameter("w").grad, [2, 6])


def test_an_exported_sequence_of_another_length_is_an_error():
    model = loaded("(float[n] x) => (seq(float[1]) parts) {parts = SplitToSequence(x)}")
    run = onnx_runtime(again(lambda x: x / len(model(x)), [tensor(draw(2))], [0]))
    tap.equal(run(np.float32([2, 4]))[0], [1, 2])
    with tap.raises(Exception, "parts a length of 2"):
        run(draw(3))


def test_inputs_of_the_wrong_kind():
    model, x = load(PROGRAMS["a sequence in and out"]), tensor(draw(2))
    assert model.inputs[0] == {"name": "xs", "sequence": True, "dtype": briki.float32, "shape": ["k"]}
    for inputs, words in [
        ((x, x), "takes a sequence"),
        (([x], [x]), "takes a tensor"),
        (([x], None), "empty optional"),
    ]:
        with tap.raises(WrongTypeError, words):
            model(*inputs)
    for items in ([x.long()], [None], [[x]], [1.0]):
        with tap.raises(WrongTypeError):
            model(items, x)
    assert load(PROGRAMS["an optional in and out"])(x)[1] is None


def loop(body, inputs="n, , x", outputs="y", takes="int64 i, bool c, float[2] v", gives="bool d, float[2] u"):
    return f"{outputs} = Loop({inputs}) <body = g ({takes}) => ({gives}) {{d = Identity(c) {body}}}>"


def scan(options, inputs="x", takes="float v"):
    return f"y = Scan <{options}, body = g ({takes}) => (float u) {{u = Neg(v)}}> ({inputs})"


MALFORMED = {
    "a loop without a body": ("y = Loop(n, , x)", "lacks the attribute body"),
    "a body with too few inputs": (loop("u = Neg(x)", takes="int64 i, bool c"), "2 inputs, but needs 3"),
    "a body with too few outputs": (loop("", gives="bool d"), "1 outputs, but needs 2"),
    "more carried than given": (loop("u = Neg(v)", inputs="n, , x, x"), "carries 2 values"),
    "a body that reads its loop": (loop("u = Neg(y)"), "cycle"),
    "a body's value outside it": (loop("u = Neg(v)", outputs="z") + " y = Neg(u)", 'nothing gives the value "u"'),
    "one branch": ("y = If(x) <then_branch = g () => (float[2] x) {}>", "else_branch"),
    "too many scanned": (scan("num_scan_inputs = 2"), "num_scan_inputs"),
    "too many axes": (scan("num_scan_inputs = 1, scan_input_axes = [0, 0]"), "scan_input_axes has 2 values"),
    "a reference outside a function": ("y = Elu <alpha: float = @a> (x)", "alpha refers"),
}
FAILING = {
    "a sequence as a tensor": ("s = SequenceConstruct(x) y = Neg(s)", WrongTypeError, "input 0 is a sequence"),
    "a tensor as a sequence": ("y = SequenceAt(x, n)", WrongTypeError, "must be a sequence"),
    "a sequence as the output": ("y = SequenceConstruct(x)", WrongTypeError, '"y" is a sequence'),
    "a position past the end": ("s = SequenceConstruct(x) y = SequenceAt(s, n)", OutOfRangeError, "position 2"),
    "erasing from nothing": ("s = SequenceEmpty() y = SequenceErase(s)", OutOfRangeError, "0 tensors"),
    "joining nothing": ("s = SequenceEmpty() y = ConcatFromSequence <axis = 0> (s)", ShapeError, "empty"),
    "sizes that do not add up": ("y = SplitToSequence(x, sizes)", ShapeError, "do not split"),
    "an empty optional": ("o = Optional <type = float[2]> () y = OptionalGetElement(o)", ArgumentError, "empty"),
    "an error in a body": (loop("p = Gather(x, i) k = Add(i, i) u = Gather(x, k)"), OutOfRangeError, "iteration 1"),
    "a condition of two values": (loop("u = Neg(v)", gives="bool u, float[2] u"), ShapeError, "one value"),
    "a scanned sequence": (loop("u = SequenceEmpty()", "n", takes="int64 i, bool c"), WrongTypeError, "a sequence"),
    "scans of two lengths": (scan("num_scan_inputs = 2", "x, sizes", "float v, int64 k"), ShapeError, "2 and 3"),
    "no iteration and no type": (
        "z = Sub(n, n) y = Loop(z) <body = g (int64 i, bool c) => (bool c, i) {}>",
        briki.Unsupported,
        "declares no type",
    ),
    "a loop without an end": (
        "y = Loop( , , x) <body = g (int64 i, bool c, float[2] v) => (bool c, float[2] v) {}>",
        briki.Unsupported,
        "limit of 1000000 iterations",
    ),
}


def with_nodes(nodes, functions="", opset=18):
    return loaded(f"(float[2] x) => (float[2] y) {{{nodes}}} {functions}", opset, n=whole(2), sizes=whole([3, -1, 0]))


@tap.each(MALFORMED)
def test_a_malformed_graph(case):
    with tap.raises(FormatError, case[1]):
        with_nodes(case[0])


@tap.each(FAILING)
def test_a_graph_that_fails_when_it_runs(case):
    model = with_nodes(case[0])
    is_late = case[1] is OutOfRangeError and tap.DEVICE.startswith("cuda") and "Gather" in case[0]
    with tap.raises(*((OutOfRangeError, "index 2") if is_late else case[1:])):  # a GPU reports it at the next wait
        model(tensor(draw(2))).cpu()


def chain(length, calls, last="y = Neg(x)"):
    """Each function calls the next one so many times."""
    bodies = [" ".join(f"{'y' + k * 'y'} = own.F{i + 1}(x)" for k in range(calls)) for i in range(length)] + [last]
    return " ".join(f"{OWN} F{i} (x) => (y) {{{body}}}" for i, body in enumerate(bodies))


LARGE = f"y = Constant <value_floats = [{', '.join(100_000 * ['1.0'])}]> ()"
BAD_FUNCTIONS = {
    "recursion": (chain(2, 1, "y = own.F1(x)"), '"F1"', "calls itself"),
    "deep calls": (chain(64, 1), "limit of 64"),
    "too many nodes": (chain(40, 2), "limit of 200000 nodes"),
    "too many constants": (chain(10, 2, LARGE), "256 MiB"),
    "too many inputs": (f"{OWN} F0 () => (y) {{y = Constant <value_float = 1.0> ()}}", "is called with 1 and 1"),
    "two of one name": (2 * chain(0, 1), 'two functions are named "F0"'),
    "a value of the caller": (chain(0, 1, "y = Add(x, n)"), 'nothing gives the value "F0#0/n"'),
    "another meaning": (chain(0, 1, "y = Softmax(x)").replace("18", "12"), "Softmax of opset 12"),
}


@tap.each(BAD_FUNCTIONS)
def test_a_bad_function(case):
    with tap.raises(FormatError, *case[1:]):
        with_nodes("y = own.F0(x)", case[0])


@tap.each({name: program for name, program in PROGRAMS.items() if "=> (" in program.text.partition("{")[2]})
def test_a_damaged_file_loads_or_is_refused(program):
    """Where the fuzzer starts from: each byte becomes the one before it, or one less."""
    data, refused = program.model().SerializeToString(), 0
    for at in range(1, len(data)):
        try:
            briki.load_onnx(
                data[:at] + bytes([data[at - 1] if at % 2 else max(data[at] - 1, 0)]) + data[at + 1 :], "meta"
            )
        except (FormatError, briki.Unsupported, ShapeError):
            refused += 1
    assert refused > len(data) / 2


def test_what_a_function_lacks_is_listed():
    with tap.raises(briki.Unsupported, "the operator Glow", "the operator own.Other"):
        with_nodes("y = own.F0(x)", chain(0, 1, "a = Glow(x) y = own.Other(a)"))


def test_overloads_subgraphs_as_attributes_and_outputs_that_are_inputs():
    functions = f"""{OWN} F <way> (x, c) => (x, y, y) {{
        y = If(c) <then_branch: graph = @way, else_branch = b () => (float[2] q) {{q = Abs(x)}}>
    }} {OWN} F (x) => (y, spare) {{spare = Neg(x) y = Exp(x)}}"""
    call = "a, b, d = own.F <way = g () => (float[2] q) {q = own.F(w)}> (x, c)"
    model = parsed(f"(float[2] x, bool c) => (float[2] a, float[2] b, float[2] d) {{{call}}} {functions}", w=draw(2))
    model.functions[1].overload = model.graph.node[0].attribute[0].g.node[0].overload = "second"
    run, x = briki.load_onnx(model.SerializeToString(), tap.DEVICE), np.float32([1, -2])
    check_same(run(tensor(x), tensor(True)), [x, np.exp(draw(2)), np.exp(draw(2))])
    check_same(run(tensor(x), tensor(False)), [x, abs(x), abs(x)])


def test_layers_in_functions_are_quantised():
    text = f"""(float[n, 8] x) => (float[n, 8] y) {{a = own.Layer(x, w) y = own.Layer(a, v)}}
        {OWN} Layer (x, w) => (y) {{a = MatMul(x, w) y = Relu(a)}}"""
    model, x = loaded(text, w=draw(8, 8), v=draw(8, 8, seed=1)), draw(64, 8)
    with scratch("model.onnx") as path:
        path.write_bytes(parsed(text, w=draw(8, 8), v=draw(8, 8, seed=1)).SerializeToString())
        quantize_file(path, path, [[tensor(x)]], (), None)
        data = path.read_bytes()
    assert is_valid(data) and sum(x.dtype == briki.int8 and x.ndim == 2 for x in briki.load_onnx(data).buffers()) == 2
    tap.close(onnx_runtime(data)(x)[0], model(tensor(x)), 0.2)


if __name__ == "__main__":
    tap.main()
