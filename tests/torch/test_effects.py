"""Under torch.compile: changes in place, views, aliases, strides and odd inputs."""

from tests.support import tap
from tests.torch.twice import CALLS, F, counts, data, grads, labels, like_eager, network, nn, placed, torch, variable


def function_of(body):
    """Of `x` and `w`, which get gradients, and `b`, which does not."""
    names = {"torch": torch, "F": F}
    exec("def function(x, w, b):\n" + "".join(f"    {line}\n" for line in body.split("; ")), names)
    return names["function"]


def sharing(tensors):
    """For each tensor, the first that has its storage and the first that it is."""
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    return [
        (storages.index(storage), list(map(id, tensors)).index(id(each))) for each, storage in zip(tensors, storages)
    ]


def run_body(compile, body, strict):
    function = compile(function_of(body), strict=strict)
    for _ in CALLS:
        inputs = variable(4, 4), variable(4, 4), data(4, 4)
        outputs = function(*inputs)
        yield outputs, inputs, sharing([*inputs, *outputs]), [each._version > 0 for each in inputs]
        sum((each * data(*each.shape)).sum() for each in outputs if each.requires_grad).backward()
        yield [None if each.grad is None else each.grad.contiguous() for each in inputs[:2]]


IN_BRIKI = [
    # Changes that nothing else sees.
    "y = x * w; y += x; y.mul_(2).sub_(w).tanh_(); return y,",
    "y = x * w; z = y; y += 1; return y, z",
    "y = x * w; z = y + 1; y.mul_(3); return y, z",
    "y = x * w; z = y; z @= w; return y, z",
    "y = x * w; z = y.clone(); y.add_(1); z.mul_(2); return y, z",
    "y = x * w; z = y.t().contiguous(); y.add_(1); z.mul_(2); return y, z",
    "y = x * w; z = y.t().reshape(-1); y.add_(1); return y, z",
    "y = x * w; F.relu(y, inplace=1); return y,",
    "y = x * w; F.leaky_relu(y, 0.1, True); F.dropout(y, 0.0, True, True); return y,",
    "y = x * w; y[1] = b[0]; y[:, 2:] = 3; y[y > 1] = 0; return y,",
    "y = x * w; y[:, 1] += w[0]; y[2:] *= b[:2]; return y,",
    "y = x * w; y[1:3].zero_(); y[0].add_(w[1]); y[3][1:] = 7; return y * 2,",
    "y = x * w; y[1:] = y[:-1].clone(); return y,",
    "y = torch.zeros_like(b); y[:2].copy_(x[2:]); y[1:] += w[:3]; return y,",
    "y = x * w; y.copy_(b); return y + x,",
    "y = x * w; z = y.detach(); return y, z, y.data * x",
    # Writes to an input.
    "b.add_(1); return x * b,",
    "y = x + b; b.mul_(2); return y + b, b",
    "y = b.clone(); b.zero_(); return y * x,",
    "y = b + 0; b += 1; z = b * 1; b *= 3; return y * x, z",
    "b.copy_((x * w).detach()); return x * 2,",
    "b[1] = 5; return x * b,",
    "F.relu(b, inplace=1); return x * b,",
    "with torch.no_grad(): b.lerp_(x, 0.25); return x * b,",
    # Aliased, repeated, unused and constant outputs.
    "y = x * w; return y, y, y.view(-1), y.t(), y[1:, ::2], x, x[0], b",
    "y = x * w; return y.clone(), y.clone(), x.clone(), y * 1, y + 0",
    "y = x * w; return y.contiguous(), y.double(), y.to(x), F.dropout(y, 0.5, False), y",
    "y = x * w; return *y.chunk(2), *y.unbind(1)",
    "y = (x * w).sum(0); return y.expand(3, 4), y[None]",
    "w.exp(); return x * 2, b * 2, x > 0, x.argmax(1), torch.ones_like(x)",
    "return (x * w).t().sin(), x.t() + w.t(), x[:, ::2].cos(), b[0].expand(4, 4).exp()",
]
SPLIT = [
    "y = x * w; v = y[0]; y.mul_(2); return v * 3, y",
    "y = x * w; v = y.view(-1); v.mul_(2); return y + 1, v",
    "y = x * w; p, q = y[:2], y[2:]; z = y + 1; y.add_(1); return p * q, z",
    "y = x * w; v = y[1]; v += 1; return y * v, v",
    "y = x * w; z = y.contiguous(); z += 1; return y * 2,",
    "y = x * w; z = y.to(torch.float64); z.neg_(); return y * 2,",
    "y = x * w; y.diagonal().zero_(); return y * 2,",
    "y = x + w; y.detach().mul_(2); return y * x,",
    "y = x + w; y.data.clamp_(0, 1); return y * x,",
    "y = x + w; y.data[0] = 1; return y * x,",
    "y = x + w; y.data = b * 2; return y * x,",
    "y = x + w; with torch.no_grad(): y *= 2; return y * x,",
    "y = x + w; with torch.no_grad(): y[0] *= 2; return y * x,",
    "y = x * w; with torch.no_grad(): z = y * 2; z += y; return z * x,",
    "y = x * 2; with torch.no_grad(): w.clamp_(-1, 1); return y * w,",
    "y = x + w; w.data.mul_(2); return y * w,",
    "y = x + b; b[0].add_(1); return y * b,",
    "v = b[0]; b.add_(1); return v * x, v",
    "b.view(-1)[::2] *= 3; return x * b,",
    "b += x; return b * w,",
    "b += x; y = b + w; b.detach_(); return y, b + x",
    "y = x * w; z = F.dropout(y, 0.5, False); z += 1; return y * 2,",
    "y = x * w; z = F.dropout(y, 0.0)[0]; y += 1; return z * 2,",
    "F.dropout(b, 0.5, False).add_(1); return x * b,",
    "b[0] = x[1] * 2; return b * w,",
    "y = x * w; z = y.sum(0); y.t_(); return y + z, y",
    "y = x * w; z = y.cos(); y = y.clone(); y.unsqueeze_(0); return y * 2, z",
    "y = x + b; b.t_(); return y * b,",
    "y = b * 2; z = y + x; torch.add(b, 1, out=y); return y * z,",
    "y = b * 2; torch._foreach_add_([y, b], 1); return y * x, b * w",
    "y = (x * w).view(2, 2, 2, 2, 1, 1, 1, 1, 1).sin(); return y.view(4, 4) * x,",
    "y = x * w; return y.as_strided((2, 2), (1, 2), 3) * 2, y.unfold(0, 2, 1) + 1",
    "y = x.t() * w.t(); return y.t().view(-1).erfc(),",
]


@tap.each(IN_BRIKI)
@like_eager
def test_in_briki(compile, body):
    return run_body(compile, body, strict=True)


@tap.each(SPLIT)
@like_eager
def test_split(compile, body):
    return run_body(compile, body, strict=False)


PAIRS = {
    "the same": lambda whole: (whole[:4],) * 2,
    "equal views": lambda whole: (whole[:4], whole[:4]),
    "overlapping": lambda whole: (whole[:4], whole[2:6]),
    "interleaved": lambda whole: (whole[::2], whole[1::2]),
    "through DLPack": lambda whole: (whole[:4], torch.from_dlpack(whole[2:6])),
}


@tap.each({f"{name}, {when}": (pair, when) for name, pair in PAIRS.items() for when in ("at once", "later")})
@like_eager(needs_briki=False)
def test_a_changed_input_shares_memory(compile, case):
    def change(a, b):
        before = b * 1
        a.mul_(2)
        return before, a + b

    function, (pair, when) = compile(change, strict=False), case
    for _ in CALLS if when == "later" else ():
        yield function(data(4), data(4))
    for _ in CALLS:
        whole = data(8)
        yield function(*pair(whole)), whole


@like_eager
def test_one_tensor_as_two_inputs(compile):
    function = compile(lambda a, b: a * b.sin())
    for is_shared in (False, False, True, True, False):
        a = variable(5)
        b = a if is_shared else variable(5)
        function(a, b).sum().backward()
        yield a.grad, b.grad


@tap.each({"BatchNorm2d": nn.BatchNorm2d, "InstanceNorm2d": nn.InstanceNorm2d})
@like_eager
def test_running_statistics(compile, kind):
    norm = kind(3, affine=True, track_running_stats=True)
    model = placed(nn.Sequential(norm, nn.Tanh(), norm))
    function = compile(model)
    for is_training, has_grad in [(True, True)] * 3 + [(False, True), (True, False), (False, False)] * 2:
        model.train(is_training)
        with torch.set_grad_enabled(has_grad):
            yield function(data(2, 3, 4, 4)), model.state_dict()


@like_eager
def test_a_cumulative_average(compile):
    model = placed(nn.Sequential(nn.BatchNorm1d(3, momentum=None), nn.Tanh()))
    function = compile(lambda x: model(x).sin(), strict=False)
    for _ in range(4):
        yield function(data(5, 3)), model.state_dict()


@tap.each({"hook": nn.utils.spectral_norm, "parametrization": nn.utils.parametrizations.spectral_norm})
@like_eager
def test_spectral_norm_twice_before_a_backward(compile, wrap):
    model = placed(nn.Sequential(wrap(nn.Conv2d(3, 4, 3)), nn.LeakyReLU(0.2)))
    function = compile(model, strict=False)
    for _ in CALLS:
        (function(data(2, 3, 4, 4)) * function(data(2, 3, 4, 4))).sum().backward()
        yield grads(model), list(model.buffers())


@tap.each(["x.clone()", "x.to(x.dtype, copy=True)", "x.contiguous(memory_format=torch.channels_last)"])
@like_eager
def test_the_source_of_a_copy_changes_before_the_backward(compile, copy):
    function, w = compile(eval(f"lambda x, w: {copy} * w")), variable(2, 3, 4, 4)
    for _ in CALLS:
        x = data(2, 3, 4, 4)
        loss = function(x, w).sum()
        x.zero_()
        loss.backward()
        yield w.grad


@tap.each(
    ["F.cross_entropy(x, t)", "F.l1_loss(x, t[:, None].expand(3, 3).double())", "x.reciprocal()", "2 / x", "x.exp2()"]
)
@like_eager
def test_an_input_that_pytorch_does_not_save_changes_before_the_backward(compile, expression):
    function = compile(eval(f"lambda x, t: {expression}"))
    for _ in CALLS:
        x = (leaf := variable(3, 3)) * 1
        loss = function(x, labels(3, 3)).sum()
        x.clamp_(0, 1)
        loss.backward()
        yield leaf.grad


@like_eager
def test_outputs_are_changed_later(compile):
    function = compile(lambda x, w: (y := x @ w, y.t(), y.clone(), x * 2))
    kept = []
    for _ in CALLS:
        x, w = variable(3, 3), variable(3, 3)
        outputs = function(x, w)
        outputs[0].mul_(3)
        outputs[1][0].add_(x[0])
        outputs[3].relu_()
        sum(each.square().sum() for each in outputs).backward()
        kept += outputs
        yield x.grad, w.grad
    yield kept


@tap.each([(x, w) for x in ("contiguous_format", "channels_last") for w in ("contiguous_format", "channels_last")])
@like_eager
def test_memory_formats(compile, formats):
    of_input, of_weights = (getattr(torch, each) for each in formats)
    model = network()[:3].to(memory_format=of_weights)
    function = compile(lambda x: (y := model(x), F.max_pool2d(y, 2), y.contiguous(), torch.cat([y, y], 1)))
    for _ in CALLS:
        x = data(2, 3, 4, 4).contiguous(memory_format=of_input).requires_grad_()
        outputs = function(x)
        sum(each.square().sum() for each in outputs).backward()
        yield outputs, x.grad, grads(model)


INPUTS = {
    "expanded": lambda: data(1, 4).expand(3, 4),
    "transposed": lambda: data(4, 3).t(),
    "with gaps": lambda: data(7, 9)[1::2, 1::2],
    "overlapping itself": lambda: data(6).unfold(0, 4, 1),
    "empty": lambda: data(0, 4),
    "0-d": lambda: data(),
    "negated lazily": lambda: torch._neg_view(data(3, 4)),
}


@tap.each(INPUTS)
@like_eager
def test_odd_inputs(compile, make):
    function, w = compile(lambda x, w: ((x * w).tanh(), x.sum(), w * w), strict=False), variable(4)
    for _ in CALLS:
        x = make().requires_grad_()
        outputs = function(x, w)
        sum(each.sum() for each in outputs).backward()
        yield outputs, x.grad, w.grad


@tap.each(["int64", "int32", "uint8", "bool", "int8", "int16", "float16", "complex128"])
@like_eager
def test_types_of_input(compile, name):
    function = compile(lambda a, x: (a * a, a.sum(), a + 1, (a != 0) * x.sin()), strict=False)
    for _ in CALLS:
        yield function(labels(9, 6).to(getattr(torch, name)), data(6))


@like_eager
def test_indices_change_between_calls(compile):
    def pick(x, i, j):
        y = x * 2
        y[i] = 1
        return x[i] * 2, y, x[:, i, None].sin(), x[j], x[i, j], x[[2, 0]]

    function = compile(pick, strict=False)
    for i in (0, 1, 2, 1, 0, 2):
        yield function(data(3, 3), labels(1) + i, labels(3, 2))


@tap.each([None, True])
@like_eager
def test_dynamic_shapes(compile, dynamic):
    model = network()

    def forward(x):
        y = F.interpolate(x, size=(x.shape[2] * 2, x.shape[3] // 2))
        y[:, :, : y.size(2) // 2] *= 2
        ramp = torch.arange(y.shape[-1], device=x.device) / y.numel()
        return model(y), y.view(len(y), -1) * y.shape[0] ** -0.5, ramp.double().sum() > 0, y.shape[1:], y.shape[2] + 1

    function = compile(forward, dynamic=dynamic)
    for shape in [(2, 3, 4, 6), (4, 3, 5, 8), (3, 3, 7, 4), (2, 3, 4, 6), (4, 3, 5, 8), (1, 3, 6, 6), (4, 3, 5, 8)]:
        outputs = function(data(*shape))
        outputs[0].square().sum().backward()
        yield outputs, grads(model)


@like_eager
def test_more_sizes_than_are_kept(compile):
    function = compile(lambda x: x.sin().sum(0), dynamic=True)
    for size in [*range(2, 80), 2, 3, 79]:
        yield function(data(size))


@tap.each([None, True])
@like_eager
def test_changing_numbers(compile, dynamic):
    function = compile(lambda x, a, n: (F.leaky_relu(x * a, a) + n, x[:n] * 2, 1 / (x * 0 * a)), dynamic=dynamic)
    for a, n in [(0.5, 2), (0.25, 3), (-1.5, 4), (0.25, 3), (0.0, 2), (-0.0, 2), (0.0, 2), (2.0, 2), (0.5, 2)]:
        yield function(data(6), a, n)


@like_eager
def test_graph_breaks(compile):
    model = network()

    def forward(x):
        y = model[0](x)
        torch._dynamo.graph_break()
        y += 1
        y = y * 2 if y.sum() > 32 * 4 else y.sin()
        return model[1:](y) * y[y > 0].mean() + y.max().item()

    function = compile(forward, strict=False)
    for _ in range(5):
        (output := function(data(2, 3, 4, 4))).square().sum().backward()
        yield output, grads(model)


@like_eager
def test_sizes_that_depend_on_values_in_one_graph(compile):
    def forward(x):
        kept = (x * 2)[x > 0]
        return (kept.exp().sum() + x).sin() * (x > 1).sum().item(), kept.shape[0]

    function = compile(forward, strict=False, fullgraph=True)
    for _ in CALLS:
        yield function(data(20))


def test_a_missing_op_splits_the_graph_once():
    like_eager(lambda compile: [compile(lambda x: x.sin().erfc().cos(), strict=False)(data(3))])()
    assert counts() == (2, 2, 1), counts()


if __name__ == "__main__":
    tap.main()
