"""Ops made of a user's C functions."""

import ctypes
import itertools
from pathlib import Path

import numpy as np

import briki
from briki.foreign import Op
from tests.support import tap

LIBRARY = ctypes.CDLL(str(Path(__file__).resolve().parents[2] / "build/tests/fixtures/libforeign_kernels.so"))
HOST = "cpu" if tap.DEVICE.startswith("cuda") else tap.DEVICE
SIZES = "size_t count = x_count, int c, double slope"

leaky = Op("leaky(x[..., c], bias[c], slope = 0.1) -> y[..., c]")
leaky.add_kernel(LIBRARY, f"void leaky(const double *x, const double *bias, double *y, {SIZES});")
leaky.add_kernel(
    LIBRARY, f"void leaky_backward(const double *y, const double *grad_y, double *grad_x, double *grad_bias, {SIZES})"
)
leaky.add_kernel(
    LIBRARY.leaky_f32,
    "void (float slope, int64_t rows = x_count / c, float *out = y, unsigned int c,"
    " float const *const bias, const float *restrict x)",
)

pair_max = Op("pair_max(x[n, w]) -> top[n, w / 2], which[n, w / 2]")
pair_max.add_kernel(
    LIBRARY,
    "int pair_max(const float *x, float *top, int32_t *which, const int64_t *x_shape, int x_rank, int top_count)",
)
pair_max.add_kernel(
    LIBRARY, "void pair_max_backward(const int *which, const float *grad_top, float *grad_x, int top_count)"
)


def variable(seed, *shape, dtype=briki.float64):
    return briki.tensor(
        np.random.default_rng(seed).standard_normal(shape), dtype=dtype, device=HOST, requires_grad=True
    )


def built_in(x, bias, slope=0.1):
    return briki.nn.functional.leaky_relu(x + bias, slope)


def outcome(function, view, **attrs):
    x, bias = variable(0, 2, 3, 4, 4), variable(1, 4)
    y = function(view(x), bias, **attrs)
    y.sin().sum().backward()
    return y, x.grad, bias.grad


@tap.each(
    {
        "contiguous": lambda x: x,
        "strided": lambda x: x.transpose(2, 3)[:, ::2],
        "expanded": lambda x: x[0, 0, 0].expand(5, 4),
        "channels-last": lambda x: briki.nn.functional.conv2d(x, variable(2, 8, 3, 1, 1)),
        "empty": lambda x: x[:0],
    }
)
def test_values_and_gradients(view):
    for attrs in ({}, {"slope": 0.5}):
        for got, expected in zip(outcome(leaky, view, **attrs), outcome(built_in, view, **attrs), strict=True):
            tap.close(got, expected, 1e-13)


def test_types_pick_the_function():
    x, bias = (variable(0, *shape, dtype=briki.float32) for shape in ((5, 3), (3,)))
    y = leaky(x, bias)
    assert y.dtype == briki.float32
    tap.close(y, built_in(x, bias), 1e-6)
    with briki.autocast(HOST, dtype=briki.bfloat16):
        assert leaky(x.bfloat16(), bias).dtype == briki.float32
    with tap.raises(briki.Error, "leaky", "no backward", "f32 x"):
        y.sum().backward()
    with tap.raises(briki.Unsupported, "leaky", "f32 x, f64 bias", "const double *x"):
        leaky(x, bias.double())


def test_several_outputs_and_a_status():
    x = briki.tensor([[1.0, 5, 7, 2]], device=HOST, requires_grad=True)
    top, which = pair_max(x)
    top.square().sum().backward()
    assert (top.tolist(), which.tolist(), which.dtype) == ([[5, 7]], [[1, 0]], briki.int32)
    tap.equal(x.grad, [[0, 10, 14, 0]])
    with tap.raises(briki.Error, "pair_max", "returned -7"):
        pair_max(x[:, :3])


def test_every_kind_of_argument_arrives():
    echo = Op("echo(x[], int d, float a = 1, f = 200) -> y[17]").add_kernel(
        LIBRARY,
        """void echo(const bool *x, double *y, float a, int b = -2, double c = 0.1, int64_t d, float e = 7 / 2,
           uint8_t f, double g = 7 / 2.0, bool h = 1, float i = -(1 + 2) * 3, size_t j = y_count, double k = 1e-3,
           unsigned l = 4000000000, float m = x_rank, double n = -7 / 2, float o = 1 - 2 - 3, void *stream)""",
    )
    x = briki.tensor(True, device=HOST)
    expected = [1, 0.25, -2, 0.1, 905, 3, 200, 3.5, 1, -9, 17, 1e-3, 4e9, 0, -4, -4, 0]
    tap.equal(echo(x, d=2**62 + 1, a=0.25), expected)
    with tap.raises(ValueError, "f is 256", "does not fit"):
        echo(x, d=0, f=256)
    with tap.raises(ValueError, "d"):
        echo(x)


def test_narrow_integers():
    rescale = Op("rescale(x[n], codes[n], int slope, int intercept) -> y[n]").add_kernel(
        LIBRARY,
        "void rescale(const uint16_t *x, const int8_t *codes, int16_t *y, int n, int8_t slope, short intercept)",
    )
    x, codes = briki.tensor([0, 30000], dtype=briki.uint16, device=HOST), briki.tensor([-128, 5], device=HOST).char()
    y = rescale(x, codes, slope=-1, intercept=-1024)
    assert y.dtype is briki.int16 and y.tolist() == [-1152, -31019]
    with tap.raises(ValueError, "slope is 128", "does not fit"):
        rescale(x, codes, slope=128, intercept=0)


def test_shapes():
    assert leaky(briki.empty(7, 9, 4, device="meta"), briki.empty(4, device="meta")).shape == (7, 9, 4)
    with tap.raises(ValueError, "leaky", "bias has shape [3]", "[c]", "[4]"):
        leaky(variable(0, 2, 4), variable(0, 3))
    with tap.raises(ValueError, "x has shape [4]", "[n, w]"):
        pair_max(briki.ones(4))
    with tap.raises(ValueError, "y[n - 5]", "-3"):
        Op("shorten(x[n]) -> y[n - 5]")(briki.ones(2))
    with tap.raises(ValueError, "b has shape [3]", "[2, 3]"):
        Op("alike(a[...], b[...]) -> y[]")(briki.ones(2, 3), briki.ones(3))


def test_wrong_gradients_are_errors():
    x, bias = variable(0, 2, 4), variable(1, 4)
    (grad,) = briki.autograd.grad(leaky(x, bias).square().sum(), x, create_graph=True)
    with tap.raises(briki.Error, "cannot itself be differentiated"):
        (grad * x).sum().backward()
    with tap.raises(briki.Error, "in-place"):
        leaky(x, bias).mul_(2).sum().backward()


def test_compiled_training():
    def train(function, wrap):
        bias = variable(0, 4)
        optimizer = briki.optim.SGD([bias], lr=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            function(x.sin(), bias, slope=0.3).square().sum().backward()
            optimizer.step()

        for seed in range(4):
            step(variable(seed, 3, 4).detach())
        return bias

    tap.close(train(leaky, briki.compile), train(built_in, lambda step: step), 1e-13)


BAD_DECLARATIONS = {
    "": "name",
    "relu(x[n]) -> y[n]": "relu",
    "bad(x) -> y[n]": "needs a shape",
    "bad(k = 1) -> y[1]": "needs an input",
    "bad(x[n])": '"->"',
    "bad(x[n) -> y[n]": '","',
    "bad(x[n]) -> y[m]": '"m"',
    "bad(x[n]) -> y[...]": "no input",
    "bad(x[..., ...]) -> y[]": "twice",
    "bad(x[n], x[n]) -> y[n]": "twice",
    "bad(x[n], s = 0.5) -> y[n * s]": "not an integer",
    "bad(x[n], int k = 0.5) -> y[n]": "int",
    "bad(grad_x[n]) -> y[n]": "kept",
    "bad(x[n]) -> y[n] z": "nothing more",
    "bad(x[1,1,1,1,1,1,1,1,1]) -> y[]": "8 axes",
    "bad(a[], b[], c[], d[], e[], f[], g[], h[]) -> y[]": "more than 8",
    f"bad(x[n]) -> y[{'(' * 99}]": "deeply",
    f"bad({'x' * 99}[n]) -> y[n]": "too long",
}


@tap.each({repr(text[:40]): (text, word) for text, word in BAD_DECLARATIONS.items()})
def test_bad_declaration(case):
    with tap.raises(ValueError, case[1]):
        Op(case[0])


BAD_PROTOTYPES = {
    "float f(const float *x, float *y)": "return void",
    "void f(const float *x)": "does not take y",
    "void f(float *x, float *y)": "only reads x",
    "void f(const float *x, const float *y)": "writes y",
    "void f(const float *input, float *y)": '"input"',
    "void f(const void *x, float *y)": "element type",
    "void f(const float **x, float *y)": "cannot be passed",
    "void f(const float *, float *y)": "a type and a name",
    "void f(float x, float *y)": "must be a pointer",
    "void f(const float *x, float *y, char n)": "char",
    "void f(const float *x, float *y, int size)": '"size"',
    "void f(const float *x, float *y, int scale)": "is a float",
    "void f(const float *x, float *y, const int *x_shape)": "int64_t",
    "void f(const float *x, float *y, ...)": "a type and a name",
    "void f(const float *x, float *grad_x)": "gradient of an output",
    "void f(const double *x, const float *grad_y, float *grad_x)": "both f64 and f32",
    "void f(float *y, const float *grad_y, float *grad_x)": "only reads y",
    "void f(const float *x, float *y": '")"',
}
numbers = itertools.count()


def fresh_op():
    return Op(f"fresh{next(numbers)}(x[n], scale = 1.0) -> y[n]")


@tap.each({text: (text, word) for text, word in BAD_PROTOTYPES.items()})
def test_bad_prototype(case):
    with tap.raises(ValueError, case[1]):
        fresh_op().add_kernel(LIBRARY.leaky, case[0])


def test_bad_kernels():
    op, prototype = fresh_op(), "void absent(const float *x, float *y)"
    for source, options, word in [
        (LIBRARY, {}, "absent"),
        (0, {}, "null"),
        (LIBRARY.leaky, {"backend": "cuda"}, "cudaStream_t"),
        (LIBRARY.leaky, {"backend": "tpu"}, "tpu"),
    ]:
        with tap.raises(ValueError, word):
            op.add_kernel(source, prototype, **options)
    with tap.raises(ValueError, "already"):
        op.add_kernel(LIBRARY.leaky, prototype).add_kernel(LIBRARY.leaky, prototype)


@tap.each({"eager": None, "in a graph": True, "between graphs": False})
def test_on_a_gpu(recordable):
    """The driver's own copy stands for a user's kernel, so that no CUDA compiler is needed."""
    if not tap.DEVICE.startswith("cuda"):
        tap.skip("the device is not a GPU")
    copy, op = ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2, fresh_op()
    for tensors in ("float *y, const float *x", "float *grad_x, const float *grad_y"):
        prototype = f"CUresult ({tensors}, size_t bytes = 4 * n, CUstream queue)"
        op.add_kernel(copy, prototype, backend="cuda", recordable=bool(recordable))

    def step(x):
        x = x.detach().requires_grad_()
        return briki.autograd.grad(op(x * 3).square().sum(), x)[0]

    step = step if recordable is None else briki.compile(step)
    for start in range(4):
        x = briki.arange(start, start + 1000.0, device=tap.DEVICE)
        tap.equal(step(x), x * 18)


if __name__ == "__main__":
    tap.main()
