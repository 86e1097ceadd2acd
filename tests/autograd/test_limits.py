"""What autograd refuses, and what it must survive."""

import briki
import briki.nn.functional as F
from tests.support import tap
from tests.support.device import labels, ones, values

CHANGES = {
    "an op in place": lambda x: x.add_(1),
    "a view": lambda x: x.view(-1)[1:].zero_(),
    "slice assignment": lambda x: x.__setitem__(0, 1),
    "detach": lambda x: x.detach().mul_(2),
    "data": lambda x: x.data.mul_(2),
}


@tap.each(CHANGES)
def test_a_changed_input_of_a_convolution(change):
    x, w = ones(1, 2, 4), ones(2, 2, 2, requires_grad=True)
    y = F.conv1d(x, w).sum()
    change(x)
    with tap.raises(briki.Error, "conv", "in-place"):
        y.backward()
    assert w.grad is None


def test_a_copy_of_a_clipped_result_does_not_hide_an_earlier_change():
    y = F.relu6(ones(2, requires_grad=True))
    y.detach().fill_(7)
    with tap.raises(briki.Error, "relu6", "in-place"):
        y.add_(1).sum().backward()


def test_a_change_that_no_gradient_reads_is_allowed():
    x = values([1, 2], grad=True)
    y = x * 2
    z = (y + 1).sum()
    y.mul_(5)
    z.backward()
    tap.equal(x.grad, [2, 2])


def test_an_optimizer_step_before_backward():
    w = values([1, 2], grad=True)
    (w * w).sum().backward()
    stale = (w * w).sum()
    briki.optim.SGD([w], lr=0.1).step()
    with tap.raises(briki.Error, "in-place"):
        stale.backward()
    tap.equal(w.grad, [2, 4])


def test_a_leaf_cannot_change_in_place():
    x = values([1, 2], grad=True)
    for target in (x, x[:1]):
        with tap.raises(briki.Error, "leaf"):
            target.add_(1)
    tap.equal(x, [1, 2])


def test_a_result_given_data_of_another_shape():
    w = ones(4, 2, 3, requires_grad=True)
    y = F.conv1d(ones(1, 2, 8), w)
    y.data = ones(1, 64, 60)
    with tap.raises(briki.Error, "conv", "[1, 4, 6]", "[1, 64, 60]"):
        y.sum().backward()
    assert w.grad is None


def test_a_view_outside_the_new_data_of_its_base():
    base = ones(1000)
    view = base[5:]
    base.data = base.data[:2]
    with tap.raises(briki.Error, "view", "replaced"):
        view.mul_(values(2, grad=True))
    tap.equal(view.sum(), 995)


def test_a_second_backward_needs_retain_graph():
    x = values([1, 2], grad=True)
    loss = (x * x).sum()
    loss.backward()
    with tap.raises(briki.Error, "retain"):
        loss.backward()
    tap.equal(x.grad, [2, 4])


def test_roots_and_seeds_are_checked():
    x = values([1, 2], grad=True)
    with tap.raises(briki.Error, "[2]"):
        (x * 2).backward()
    with tap.raises(briki.Error, "[2]", "[3]"):
        (x * 2).backward(ones(3))
    with tap.raises(briki.Error, "grad"):
        ones(1).backward()
    with tap.raises(briki.Error, "unused"):
        briki.autograd.grad(x.sum(), values(1, grad=True))
    with tap.raises(briki.Error, "float"):
        labels([1]).requires_grad_()
    assert x.grad is None


def test_an_exception_in_a_users_backward_reaches_the_caller():
    class Failing(briki.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, grad):
            raise KeyError("from backward")

    x = values([1], grad=True)
    with tap.raises(KeyError, "from backward"):
        Failing.apply(x).backward()
    (x * 3).backward()
    tap.equal(x.grad, [3])


@tap.each({"differentiated": True, "dropped": False})
def test_a_graph_100000_ops_deep(differentiate):
    x = y = values(1, grad=True)
    for _ in range(100_000):
        y = y * x
    if differentiate:
        y.backward()
        tap.equal(x.grad, 100_001)
    del y
    tap.equal(x * 2, 2)


def test_gradients_cross_devices():
    x = briki.tensor([1.0, 2.0], device="reference", requires_grad=True)
    x.to(tap.DEVICE).square().sum().backward()
    assert x.grad.device == x.device
    tap.equal(x.grad, [2, 4])


def test_dropout_uses_one_mask_in_both_directions():
    for dropout, shape in ((F.dropout, (40, 50)), (F.dropout2d, (40, 50, 2, 3))):
        x = ones(*shape, requires_grad=True)
        y = dropout(x, 0.75)
        y.sum().backward()
        tap.equal(x.grad, y)
        channels = tap.as_array(y).reshape(2000, -1)
        assert set(channels.flat) == {0, 4} and (channels == channels[:, :1]).all()
        assert 400 < (channels[:, 0] == 4).sum() < 600


if __name__ == "__main__":
    tap.main()
