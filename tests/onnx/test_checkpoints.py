"""A loaded model keeps the keys that it had in 0.1.0, so checkpoints load strictly and every value in them counts."""

import copy

import numpy as np

import briki
from tests.onnx.graphs import loaded, tensor
from tests.onnx.networks import onnx_runtime
from tests.onnx.test_export_again import again
from tests.support import tap


def restore(model, **values):
    assert list(model.state_dict()) == list(values)
    model.load_state_dict({name: briki.tensor(value) for name, value in values.items()})


def test_a_weight_that_branches_repeat():
    branch = "() => (float[2] p) {p = Identity(w)}"
    text = f"(bool c) => (float[2] y) {{v = If(c) <then_branch = a {branch}, else_branch = b {branch}> y = Mul(v, w)}}"
    model = loaded(text, w=np.float32([1, 3]))
    restore(model, w=[1.0, 2], p=[3.0, 4], p_4=[5.0, 6])
    tap.equal(model(tensor(True)), [3, 8])
    tap.equal(model(tensor(False)), [5, 12])


def test_sizes_that_only_one_branch_knows_are_not_state():
    model = loaded(
        """(bool c, float[4] x, int64[1] s) => (float[?, ?] y) {
            v = If(c) <then_branch = a () => (int64[1] p) {p = Constant<value = int64[1] {2}>()},
                       else_branch = b () => (int64[1] q) {q = Abs(s)}>
            sizes = Concat<axis = 0>(v, rest)
            y = Reshape(x, sizes)}""",
        rest=np.int64([-1]),
    )
    restore(model)
    assert [model(tensor(c), tensor([0.0] * 4), tensor([-4])).shape for c in (True, False)] == [(2, 2), (4, 1)]


ATTENTION = """(float[2, 3, 4] x) => (float[2, 3, 4] y) {
    square = Constant<value = float[1] {0.25}>()
    fill = Constant<value = float[1] {0}>()
    scale = Sqrt(square)
    k = Transpose<perm = [0, 2, 1]>(x)
    products = MatMul(x, k)
    scores = Mul(products, scale)
    p = Softmax(scores)
    lost = IsNaN(p)
    kept = Where(lost, fill, p)
    y = MatMul(kept, x)}"""


def test_the_numbers_of_fused_attention_follow_their_buffers():
    model, x = loaded(ATTENTION), briki.randn(2, 3, 4, device=tap.DEVICE)
    compiled = briki.compile(model)

    def check(scale):
        for run in 5 * [compiled] + [model, copy.deepcopy(model)]:
            tap.close(run(x), (x @ x.mT * scale).softmax(-1) @ x, 1e-5)

    check(0.5)
    restore(model, square=[0.25], fill=[0.0])
    check(0.5)
    assert "matmul [" not in compiled.explain() and "host code: skipped" in compiled.explain()
    restore(model, square=[4.0], fill=[7.0])
    check(2)
    tap.close(onnx_runtime(again(model, [x]))(tap.as_array(x))[0], model(x), 1e-5)
    model.get_buffer("square").data = tensor([9.0])
    check(3)
    briki.compile(lambda: (model.get_buffer("square").fill_(1), model(x)))()
    check(1)
    tap.close(model.half()(x.half()).float(), (x @ x.mT).softmax(-1) @ x, 2e-2)


if __name__ == "__main__":
    tap.main()
