"""Scripts that change things between calls give the same values compiled as eagerly."""

import copy

import briki
from briki import nn
from briki.nn import functional as F
from tests.plans.twins import CALLS, like_eager, settle
from tests.support import tap


def network(bk):
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.PReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)]
    return bk.seeded(nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 5)))


def batch(bk, size=4):
    return bk.data(size, 3, 8, 8), bk.labels(5, size)


def step_of(model, optimizer, clip=None):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return loss

    return step


def state(model):
    return [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]


def changes(bk, model, optimizer):
    """Each makes one change."""
    yield model.eval()
    yield model.train()
    yield model[0].requires_grad_(False)
    yield model[0].requires_grad_(True)
    yield model[4].weight.data.mul_(0.5)
    yield setattr(model[4].weight, "data", bk.data(8, 8, 3, 3) / 8)
    yield model.load_state_dict(network(bk).state_dict())
    yield setattr(model[1], "running_mean", bk.data(8))
    yield setattr(model[7], "p", 0.5)
    yield model.__setitem__(5, nn.Tanh())
    yield (hook := model[2].register_forward_hook(lambda module, inputs, output: 2 * output))
    yield hook.remove()
    yield setattr(model[8], "bias", nn.Parameter(bk.data(5)))
    yield optimizer.add_param_group({"params": [model[8].bias], "lr": 0.2})
    yield optimizer.param_groups[0].update(weight_decay=0.1)
    yield optimizer.param_groups[0].update(weight_decay=0.2, lr=0.001)
    saved = copy.deepcopy(optimizer.state_dict())
    yield model[1].eval()
    yield optimizer.load_state_dict(saved)
    yield step_of(model, optimizer)(*batch(bk))


def training_through_changes(bk, wrap, make_optimizer):
    model = network(bk)
    optimizer = make_optimizer(model.parameters())
    step = wrap(step_of(model, optimizer, clip=1.0))
    yield from settle(step, *batch(bk))
    for _ in changes(bk, model, optimizer):
        yield from (step(*batch(bk)) for _ in range(CALLS))
        yield from state(model)


@like_eager
def test_sgd_through_changes(bk, wrap):
    return training_through_changes(bk, wrap, lambda p: briki.optim.SGD(p, 0.05, 0.9, dampening=0.1))


@like_eager(tolerance=1e-7)  # a bias before a batch norm has only rounding errors for a gradient, which Adam scales up
def test_adam_through_changes(bk, wrap):
    return training_through_changes(bk, wrap, lambda p: briki.optim.Adam(p, 0.01, eps=1e-6))


@like_eager
def test_inference_through_changes(bk, wrap):
    model = network(bk)
    compiled = wrap(model)
    for _ in changes(bk, model, briki.optim.SGD(model.parameters(), 0.1)):
        training = model.training
        model.eval()
        with briki.no_grad():
            results = [compiled(batch(bk)[0]) for _ in range(CALLS)]
        yield from results
        model.train(training)


@like_eager
def test_a_compiled_module_trains_with_several_calls_in_flight(bk, wrap):
    model = network(bk)
    compiled, optimizer = wrap(model), briki.optim.SGD(model.parameters(), 0.1)
    for _ in range(CALLS):
        optimizer.zero_grad()
        x = bk.variable(4, 3, 8, 8)
        loss = (compiled(x * 2) * compiled(x.flip(0))).tanh().mean() + compiled(batch(bk, 2)[0]).sin().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        yield from (loss, x.grad, *state(model))


@like_eager
def test_calls_in_flight_keep_the_frozen_weights_that_they_saw(bk, wrap):
    first, second, scale = bk.data(8, 8, 3, 3) / 8, bk.data(8, 8, 1, 1), bk.data(8, 1, 1)
    function = wrap(lambda x: F.conv2d(F.conv2d(x, first * 2) * scale.exp(), second))
    for _ in range(3):
        inputs, loss = [bk.variable(2, 8, 6, 6) for _ in range(3)], 0
        for x in inputs:
            loss = loss + function(x).sin().sum()
            first.mul_(0.5)
            second.data = bk.data(8, 8, 1, 1)
            scale.add_(0.25)
        loss.backward()
        yield from (loss, *(x.grad for x in inputs))


@like_eager
def test_a_second_derivative_through_a_compiled_module(bk, wrap):
    model = bk.seeded(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 2)))
    compiled, optimizer = wrap(model), briki.optim.SGD(model.parameters(), 0.1)
    for _ in range(CALLS + 1):
        optimizer.zero_grad()
        x = bk.variable(2, 3, 8, 8)
        (slope,) = briki.autograd.grad(compiled(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        optimizer.step()
        yield from (slope, x.grad, *state(model))


@like_eager
def test_outputs_are_differentiated_apart_or_not_at_all(bk, wrap):
    trunk, heads = bk.seeded(nn.Linear(3, 4)), bk.seeded(nn.ModuleList(nn.Linear(4, 2) for _ in range(3)))
    parameters = [*trunk.parameters(), *heads.parameters()]

    @wrap
    def function(x):
        features = trunk(x).tanh()
        return [head(features) for head in heads]

    for chosen in [(0,), (1,), (2, 0), (0,), (), (1, 2), (2,)]:
        outputs = function(bk.data(5, 3))
        for position in chosen:
            outputs[position].sin().sum().backward(retain_graph=position != chosen[-1])
        yield from (each.grad for each in parameters)
        for each in parameters:
            each.grad = None


@like_eager
def test_a_compiled_module_feeds_itself_and_its_output_is_changed_in_place(bk, wrap):
    cell = bk.seeded(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    compiled = wrap(cell)
    for _ in range(2):
        hidden = start = bk.variable(2, 4)
        for _ in range(6):
            hidden = compiled(hidden).mul_(0.5)
        hidden.retain_grad()
        hidden.square().sum().backward()
        yield from (hidden.grad, start.grad, *state(cell))


@like_eager
def test_gradients_accumulate_over_calls(bk, wrap):
    model = network(bk)
    optimizer = briki.optim.SGD(model.parameters(), 0.1)
    accumulate, update = wrap(lambda x, y: F.cross_entropy(model(x), y).backward()), wrap(optimizer.step)
    for turn in range(6):
        for _ in range(3):
            accumulate(*batch(bk))
        update()
        yield from state(model)
        optimizer.zero_grad(set_to_none=turn != 3)


@like_eager
def test_kept_gradients_are_not_overwritten(bk, wrap):
    model = network(bk)
    step = wrap(step_of(model, briki.optim.SGD(model.parameters(), 0.1)))
    kept = []
    for _ in range(2 * CALLS):
        step(*batch(bk))
        kept += [model[0].weight.grad, model[8].bias.grad[1:]]
    yield from kept


@like_eager
def test_a_schedule_steps_between_calls(bk, wrap):
    model = network(bk)
    optimizer = briki.optim.RMSprop(model.parameters(), 0.01, eps=1e-3)
    step, schedule = wrap(step_of(model, optimizer)), briki.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for _ in range(8):
        yield step(*batch(bk))
        schedule.step()


@tap.each({"a view of an argument": lambda b: b[1:], "a copy": lambda b: b[1:].clone()})
@like_eager(must_skip=False)
def test_arguments_that_alias_or_lie_otherwise(bk, wrap, tail_of):
    @wrap
    def function(a, b):
        a.mul_(2)
        return a + b, tail_of(b)

    x, y, data = bk.data(4, 4), bk.data(4, 4), bk.data(20, 4)
    for a, b in [(x, y), (x, x), (y, x.t()), (data[:4], data[2:6]), (data[1:5], data[9:13]), (data[5:9], y), (x, y)]:
        for _ in range(CALLS):
            total, tail = function(a, b)
            tail.add_(1)
            yield from (total, x, y, data)


@like_eager
def test_other_arguments_and_variables(bk, wrap):
    scale, offset = 1.0, bk.data(3)
    others = [offset, bk.data(3)]

    @wrap
    def function(x, power=1, *, extra=None):
        return {"y": [x**power * scale + offset + (0 if extra is None else extra["bias"])], "power": power}

    x = bk.data(3).abs()
    for scale, offset in [(1.0, others[0]), (2.0, others[0]), (2.0, others[1])]:  # noqa: B007
        for options in ({}, {"power": 2}, {"power": 0.5}, {"extra": {"bias": x}}, {"extra": {"bias": 3}}):
            for result in settle(function, x, **options):
                yield from (*result["y"], result["power"])


@like_eager(must_skip=False)
def test_state_that_the_function_rebinds(bk, wrap):
    class Smoother(nn.Module):
        def forward(self, x):
            self.average = x if self.average is None else 0.5 * self.average + x
            self.last = x * 3
            return self.average

    module, total = Smoother(), bk.data(3)
    module.average = None

    def function(x):
        nonlocal total
        total = total + x
        return total * 2

    compiled, function = wrap(module), wrap(function)
    for _ in range(5):
        yield from (compiled(bk.data(3)), module.last, function(bk.data(3)), total)


@like_eager(must_skip=False)
def test_spectral_norm_and_a_gradient_penalty(bk, wrap):
    critic = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(144, 1)).to(**bk.placement)
    nn.utils.spectral_norm(critic[0])
    nn.utils.parametrizations.spectral_norm(critic[3])
    optimizer = briki.optim.SGD(critic.parameters(), 0.01)

    @wrap
    def step(x):
        optimizer.zero_grad()
        score = critic(x.requires_grad_())
        (slope,) = briki.autograd.grad(score.sum(), x, create_graph=True)
        (score.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()
        return score.detach()

    for _ in range(5):
        yield from (step(batch(bk)[0]), *state(critic))


@like_eager
def test_one_compiled_function_calls_another(bk, wrap):
    model = network(bk)
    inner = wrap(model)
    step = wrap(step_of(inner, briki.optim.SGD(inner.parameters(), 0.1)))
    for _ in range(CALLS + 1):
        yield from (inner(batch(bk)[0]), step(*batch(bk)))


@like_eager
def test_more_shapes_than_the_cache_holds(bk, wrap):
    model = network(bk)
    step = wrap(step_of(model, briki.optim.SGD(model.parameters(), 0.02, 0.9)))
    for size in [*range(2, 54), *range(53, 1, -5)]:
        yield from (step(*batch(bk, size)) for _ in range(2))


@like_eager(dtype="float32", tolerance=2**-6)
def test_half_precision_copies_follow_their_weights(bk, wrap):
    model = bk.seeded(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 5)))
    step = briki.autocast(tap.DEVICE.partition(":")[0], dtype=briki.bfloat16)(
        step_of(model, briki.optim.SGD(model.parameters(), 0.02))
    )
    step, data = wrap(step), batch(bk)
    for size in (4, 4, 4, 4, 2, 4, 2, 2, 4):
        yield step(data[0][:size], data[1][:size])
    model[0].weight.data.neg_()
    yield step(*data)


@like_eager(dtype="float32", tolerance=1e-5)
def test_weights_written_through_numpy(bk, wrap):
    if tap.DEVICE.startswith("cuda"):
        tap.skip("NumPy cannot share a GPU's memory")
    model = network(bk).eval().requires_grad_(False)
    compiled, x = wrap(model), batch(bk)[0]
    yield from settle(compiled, x)
    filters = model[4].weight.numpy()
    for _ in range(CALLS):
        filters[0] += 0.5
        yield compiled(x)
    filters[1] = 0
    del filters
    yield compiled(x)


if __name__ == "__main__":
    tap.main()
