"""Under torch.compile: gradients, hooks, checkpoints and transforms."""

import weakref

from tests.support import tap
from tests.torch.twice import CALLS, F, compiled, data, grads, labels, like_eager, network, nn, placed, torch, variable

checkpoint = tap.peer("torch.utils.checkpoint").checkpoint


def smooth_network():
    return placed(nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten(), nn.Linear(16, 1)))


@tap.each({"SGD": {"momentum": 0.9}, "AdamW": {"foreach": True}, "Adam": {"fused": True}}.items())
@like_eager(tolerance=1e-6)  # Adam magnifies the noise in the gradient of a bias before a batch norm
def test_training_with_accumulation(compile, case):
    model = network()
    optimizer = getattr(torch.optim, case[0])(model.parameters(), 0.01, **case[1])
    function = compile(lambda x, y: F.cross_entropy(model(x), y))
    for step in range(4):
        optimizer.zero_grad(set_to_none=step != 2)
        for _ in range(2):
            (loss := function(data(4, 3, 4, 4), labels(5, 4))).backward()
        optimizer.step()
        yield loss, grads(model), model.state_dict()


@like_eager
def test_a_whole_step_is_compiled(compile):
    model = smooth_network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    function = compile(step, strict=False)
    for _ in range(4):
        yield function(data(4, 3, 4, 4)), model.state_dict()


@like_eager
def test_retain_graph(compile):
    model = network()
    function = compile(model)
    for _ in CALLS:
        output = function(data(2, 3, 4, 4))
        output[0].sum().backward(retain_graph=True)
        function(data(2, 3, 4, 4))
        yield torch.autograd.grad(output[1].sum(), model[0].weight, retain_graph=True)
        output.square().sum().backward()
        yield grads(model)
        with tap.raises(RuntimeError, "second time"):
            output.sum().backward()


@like_eager
def test_several_forwards_before_their_backwards(compile):
    model = network()
    function = compile(model)
    for _ in CALLS:
        a, b, c = (function(data(2, 3, 4, 4)) for _ in range(3))
        (a * c).sum().backward()
        b.square().sum().backward()
        yield a, b, c, grads(model)


@like_eager
def test_a_gradient_penalty(compile):
    model = smooth_network()
    function = compile(model)
    for _ in CALLS:
        x = variable(2, 3, 4, 4)
        score = function(x)
        (slope,) = torch.autograd.grad(score.square().sum(), x, create_graph=True)
        (score.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
        yield slope.contiguous(), x.grad, grads(model)


@like_eager
def test_a_third_derivative(compile):
    function = compile(lambda x: (x.sin() * x).sum())
    for _ in CALLS:
        x = variable(4)
        y = function(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            yield y


@like_eager
def test_unused_outputs_and_inputs_get_no_gradient(compile):
    function = compile(lambda a, b, c: (a.sin(), b.cos() * a.detach(), c > 0))
    for used in (0, 1, 0, 1):
        inputs = variable(3), variable(3), variable(3)
        function(*inputs)[used].sum().backward()
        yield [each.grad for each in inputs]


@like_eager
def test_gradients_share_no_memory(compile):
    function = compile(lambda a, b: a + b)
    for _ in CALLS:
        a, b, seed = variable(3), variable(3), data(3)
        function(a, b).backward(seed)
        a.grad.mul_(2)
        yield a.grad, b.grad, seed


ENDINGS = {
    "expanded": lambda y: y.sum(),
    "transposed": lambda y: (y.t().contiguous() * data(3, 3)).sum(),
    "zeros without memory": lambda y: y.sgn().sum(),
    "sparse": lambda y: F.embedding(labels(3, 4), y, sparse=True).sum(),
    "of complex numbers": lambda y: torch.complex(y, y).conj().imag.sum(),
}


@tap.each(ENDINGS)
@like_eager
def test_odd_gradients_come_back(compile, ending):
    function = compile(lambda x: x.sin())
    for _ in CALLS:
        ending(function(x := variable(3, 3))).backward()
        yield x.grad.to_dense()


@like_eager
def test_tied_weights(compile):
    model = placed(nn.Sequential(nn.Embedding(5, 4), layer := nn.Linear(4, 4), nn.Tanh(), layer, nn.Linear(4, 5)))
    model[-1].weight = model[0].weight
    function = compile(model)
    for _ in CALLS:
        function(labels(5, 6)).square().sum().backward()
        yield grads(model)


@like_eager
def test_parameters_stop_and_start_needing_gradients(compile):
    model = network()
    function = compile(model)
    for is_trained in (True, False, True, False, True):
        model.zero_grad()
        model[:2].requires_grad_(is_trained)
        function(data(2, 3, 4, 4)).square().sum().backward()
        yield grads(model)


@like_eager
def test_weights_change_before_the_backward(compile):
    model = smooth_network()
    function = compile(model)
    for _ in CALLS:
        loss = function(variable(2, 3, 4, 4)).sum()
        with torch.no_grad():
            model[-1].bias.add_(1)  # no gradient needs it
        loss.backward()
        yield grads(model)
        loss = function(variable(2, 3, 4, 4)).sum()
        with torch.no_grad():
            model[-1].weight.mul_(2)
        with tap.raises(RuntimeError, "in", "place"):
            loss.backward()


@like_eager
def test_a_needed_output_changes_before_the_backward(compile):
    """PyTorch refuses. Briki has its own copy, so it gives the right gradient."""
    function = compile(lambda x: x.exp())
    for _ in CALLS:
        y = function(x := variable(3))
        (y * 2 if y.grad_fn.name() == "ExpBackward0" else y.mul_(2)).sum().backward()
        yield x.grad


@like_eager
def test_module_hooks(compile):
    model, seen = network(), []
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    model[0].register_forward_hook(lambda _, __, output: seen.append(output))
    model[1].register_forward_hook(lambda _, __, output: seen.append(output))  # the ReLU then changes it
    model[3].register_forward_hook(lambda _, __, output: output + 1)
    model[5].register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 3,))
    function = compile(model, strict=False)
    for _ in CALLS:
        seen.clear()
        function(data(2, 3, 4, 4)).square().sum().backward()
        yield seen, grads(model)


@like_eager
def test_tensor_hooks(compile):
    def forward(x, w):
        y = x * w
        y.register_hook(lambda grad: grad * 5)
        return y.sin()

    function, w, seen = compile(forward, strict=False), variable(3), []
    w.register_hook(lambda grad: grad.clamp(-1, 1))
    w.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
    for _ in CALLS:
        output = function(x := variable(3), w)
        output.register_hook(lambda grad: -grad)
        output.sum().backward()
        yield x.grad, seen


@like_eager
def test_gradients_of_an_output_that_others_are_made_from(compile):
    """As in class activation maps."""
    model = network()
    function = compile(lambda x: (features := model[:3](x), model[3:](features)))
    for _ in CALLS:
        features, scores = function(data(2, 3, 4, 4))
        yield torch.autograd.grad(scores[0, 1], features, retain_graph=True)
        features.register_hook(lambda grad: grad * 2)
        features.retain_grad()
        scores.square().sum().backward()
        yield features.grad, grads(model)


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@tap.each({"straight through": RoundThrough, "reversal": Reverse})
@like_eager
def test_a_custom_function(compile, custom):
    function = compile(lambda x: custom.apply(x * 3).sin() * x, strict=False)
    for _ in CALLS:
        (y := function(x := variable(5))).sum().backward()
        yield y, x.grad


CHECKPOINTS = [(where, is_reentrant) for where in ("inside", "outside") for is_reentrant in (False, True)]


def checkpointed(compile, function, where, is_reentrant):
    if where == "inside":
        return compile(lambda x: checkpoint(function, x * 2, use_reentrant=is_reentrant).sin())
    inner = compile(function)
    return lambda x: checkpoint(inner, x * 2, use_reentrant=is_reentrant).sin()


@tap.each(CHECKPOINTS)
@like_eager
def test_a_checkpoint(compile, case):
    model = smooth_network()
    function = checkpointed(compile, model, *case)
    for _ in CALLS:
        (y := function(x := variable(2, 3, 4, 4))).sum().backward(retain_graph=True)
        y.square().sum().backward()
        yield y, x.grad, grads(model)


@tap.each(["inside", "outside"])
@like_eager
def test_a_second_derivative_through_a_checkpoint(compile, where):
    function = checkpointed(compile, lambda x: x.tanh() * x, where, False)
    for _ in CALLS:
        (slope,) = torch.autograd.grad(function(x := variable(4)).sum(), x, create_graph=True)
        yield torch.autograd.grad(slope.square().sum(), x)


@tap.each(CHECKPOINTS)
def test_a_checkpoint_draws_the_same_numbers_again(case):
    torch.compiler.reset()
    function = checkpointed(compiled, lambda x: F.dropout(x, 0.5), *case)
    for _ in CALLS:
        (y := function(x := variable(64))).sum().backward()
        assert 0 < (y == 0).sum() < 64
        tap.equal(x.grad == 0, y == 0)


def test_a_checkpoint_keeps_no_history():
    """History holds its inputs, so one that is made inside the checkpoint must be gone."""
    torch.compiler.reset()
    inner, storages = compiled(lambda x: x.sin().sin()), []

    def region(x):
        storages.append(weakref.ref((y := x * 2).untyped_storage()))
        return inner(y)

    for _ in CALLS:
        storages.clear()
        output = checkpoint(region, x := variable(4), use_reentrant=False)
        assert storages[0]() is None
        output.sum().backward()
        tap.close(x.grad, 2 * (2 * x).cos() * (2 * x).sin().cos(), 1e-9)
        assert [each() for each in storages] == [None, None]


@like_eager
def test_saved_tensor_hooks(compile):
    model = network()
    function = compile(model)
    for _ in CALLS:
        with torch.autograd.graph.save_on_cpu():
            loss = function(data(2, 3, 4, 4)).square().sum()
        loss.backward()
        yield grads(model)


TRANSFORMS = {
    "grad": lambda function: torch.func.grad(lambda x: function(x).sum()),
    "vmap": torch.func.vmap,
    "jacrev": torch.func.jacrev,
    "jvp": lambda function: lambda x: torch.func.jvp(function, (x,), (x * 2,)),
}


@tap.each(TRANSFORMS)
@like_eager(needs_briki=False)
def test_a_transform_inside(compile, transform):
    function = compile(transform(lambda x: x.sin() * x), strict=False)
    for _ in CALLS:
        yield function(data(2, 3))


@like_eager
def test_dual_tensors(compile):
    forward_ad = torch.autograd.forward_ad
    function = compile(lambda x: x.sin() * x, strict=False)
    for _ in CALLS:
        yield function(data(3))
        with forward_ad.dual_level():
            yield tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(data(3), data(3)))))


@like_eager
def test_functional_call(compile):
    model = smooth_network()
    function = compile(lambda weights, x: torch.func.functional_call(model, weights, x))
    for _ in CALLS:
        weights = {name: variable(*each.shape) for name, each in model.named_parameters()}
        function(weights, data(2, 3, 4, 4)).sum().backward()
        yield [each.grad for each in weights.values()]


@like_eager
def test_a_jacobian_and_a_hessian(compile):
    function = compile(lambda x: x.sin() * x.sum())
    yield torch.autograd.functional.jacobian(function, data(3))
    yield torch.autograd.functional.hessian(lambda x: function(x).sum(), data(3))


def test_a_batch_of_gradients_is_refused():
    with tap.raises(NotImplementedError, "vectorize"):
        torch.autograd.functional.jacobian(compiled(lambda x: x.sin()), data(3), vectorize=True)


if __name__ == "__main__":
    tap.main()
