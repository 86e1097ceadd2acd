"""Hooks on the gradients of tensors and modules: against PyTorch's, and in compiled calls."""

import gc
import warnings
import weakref

import briki
from tests.plans.twins import CALLS, like_eager, skips
from tests.support import tap
from tests.support.scripts import like_pytorch

warnings.filterwarnings("ignore", message="Full backward hook is firing.*")


@like_pytorch
def test_hooks_see_and_replace_whole_gradients_in_order(bk):
    x, seen = bk.variable(4), []
    y = x * 2
    loss = (y * y).sum() + y[:2].sum() + x.sum()
    y.register_hook(lambda grad: grad + 1)
    y.register_hook(seen.append)
    removed = y.register_hook(lambda grad: grad * 100)
    y.register_hook(lambda grad: grad * 3)
    y.retain_grad()
    removed.remove()
    with x.register_hook(lambda grad: grad.clamp(-5, 5)):
        yield from bk.autograd.grad(loss, [x, y], retain_graph=True)
        y.grad = None
        loss.backward(retain_graph=True)
        yield from (x.grad, y.grad)
    loss.backward()
    yield from (x.grad, *seen)


@like_pytorch
def test_a_hook_stays_with_the_value_before_a_change_in_place(bk):
    x, seen = bk.variable(3), []
    y = x * 1
    y.register_hook(seen.append)
    y.mul_(5)
    y.register_hook(seen.append)
    first, second = y.chunk(2)
    second.register_hook(seen.append)
    (first.sum() + second.square().sum()).backward()
    yield from seen


@like_pytorch
def test_second_derivatives_pass_through_hooks(bk):
    x = bk.variable(3)
    y = x.sin()
    y.register_hook(lambda grad: grad * grad)
    (slope,) = bk.autograd.grad((y * x).sum(), x, create_graph=True)
    yield bk.autograd.grad(slope.sum(), x)[0]


@like_pytorch
def test_a_complex_tensor_has_a_complex_gradient(bk):
    x = bk.variable(3, 2)
    z = bk.view_as_complex(x * 2)
    z.register_hook(lambda grad: grad * 1j)
    z.abs().sum().backward()
    yield x.grad


@like_pytorch
def test_module_hooks(bk):
    class Pair(bk.nn.Module):
        def forward(self, x, factor, y):
            return x * y, "text", x + factor

    model = bk.seeded(bk.nn.Sequential(bk.nn.Linear(3, 4), bk.nn.Tanh(), bk.nn.Linear(4, 4)))
    pair, seen = Pair(), []

    def record(module, grad_input, grad_output):
        seen.extend((type(module).__name__, *grad_input, *grad_output))

    for module in (*model, pair):
        module.register_full_backward_hook(record)
    model[1].register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,), prepend=True)
    handle = model[2].register_full_backward_pre_hook(lambda _, grads: (-grads[0],))
    for _ in range(2):
        y = model(bk.data(2, 3))
        product, _, total = pair(y, 2.0, bk.data(2, 4))
        (product * total).sum().backward()
        handle.remove()
    yield from (*seen, model[0].weight.grad)


def test_a_change_in_place_touches_no_other_gradient():
    x, y = (briki.ones(3, requires_grad=True) for _ in range(2))
    x.register_hook(lambda grad: grad.mul_(2))
    (x + y).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([2] * 3, [1] * 3)


def test_refusals():
    with tap.raises(briki.Error, "does not require a gradient"):
        briki.ones(2).register_hook(print)
    for hook, kind, words in [
        (lambda grad: grad[:1], briki.Error, "f32 [2] on cpu to f32 [1]"),
        (lambda grad: 1, TypeError, "must be a tensor"),
        (lambda grad: 1 / 0, ZeroDivisionError, "division"),
    ]:
        x = briki.ones(2, requires_grad=True)
        x.register_hook(hook)
        with tap.raises(kind, words):
            x.sum().backward()
    layer = briki.nn.ReLU()
    layer.register_full_backward_hook(lambda *_: ())
    with tap.raises(briki.Error, "a tuple of 1 gradients"):
        layer(briki.ones(2, requires_grad=True)).sum().backward()


def test_a_hook_is_freed_with_its_tensor_or_when_removed():
    hooks = [lambda grad: None for _ in range(2)]
    x = briki.ones(2, requires_grad=True)
    x.register_hook(hooks[0]).remove()
    (x * 2).register_hook(hooks[1])
    hooks = [weakref.ref(each) for each in hooks]
    gc.collect()
    assert [each() for each in hooks] == [None, None]


@tap.each(["inside", "outside"])
@like_eager
def test_hooks_that_come_and_go_around_a_compiled_step(bk, compile, backward):
    model, seen = bk.seeded(bk.nn.Sequential(bk.nn.Linear(3, 4), bk.nn.Tanh(), bk.nn.Linear(4, 2))), []

    @compile
    def step(x):
        model.zero_grad()
        loss = model(x).square().sum()
        return loss.backward() if backward == "inside" else loss

    def calls():
        for _ in range(CALLS):
            if (loss := step(bk.data(5, 3))) is not None:
                loss.backward()
            yield model[0].weight.grad

    yield from calls()
    with model[0].weight.register_hook(lambda grad: seen.append(grad) or grad * len(seen)):
        yield from calls()
    with model[1].register_full_backward_hook(lambda _, grads, __: seen.append(grads[0]) or (-grads[0],)):
        yield from calls()
    yield from (*calls(), *seen)


def test_a_hook_made_in_a_compiled_call_runs_every_time():
    x = briki.ones(2, requires_grad=True)

    @briki.compile
    def reversed_gradient(x):
        y = x * 2
        y.register_hook(lambda grad: -grad)
        return y.sum()

    for _ in range(2 * CALLS):
        assert briki.autograd.grad(reversed_gradient(x), x)[0].tolist() == [-2, -2]
    assert not skips(reversed_gradient)


if __name__ == "__main__":
    tap.main()
