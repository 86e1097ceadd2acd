"""A module's state: loading it, versions, subclasses that take part, and conversion."""

import collections
import io

import briki
from briki import nn
from tests.support import tap
from tests.support.device import ones
from tests.support.scripts import like_pytorch


def network(bk):
    inner = bk.nn.Sequential(collections.OrderedDict(conv=bk.nn.Conv2d(2, 3, 3), norm=bk.nn.BatchNorm2d(3)))
    return bk.nn.Sequential(inner, bk.nn.Flatten(), bk.nn.Linear(12, 4))


def shift(bk):
    class Shift(bk.nn.Module):
        _version = 2  # version 1 kept its mean on a scale of 0 to 255

        def __init__(self):
            super().__init__()
            self.register_buffer("mean", bk.full((1,), 0.5, **bk.placement))

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[prefix + "mean"] = state[prefix + "mean"] / 255
            super()._load_from_state_dict(state, prefix, metadata, *rest)
            self.doubled = self.mean * 2

    return Shift()


@like_pytorch
def test_loading_state(bk):
    source, model = bk.seeded(network(bk)).state_dict(), network(bk).to(**bk.placement)
    weight = model[2].weight
    partial = {key: value for key, value in source.items() if not key.endswith(("2.bias", "tracked"))}
    strays = {"0.conv.other": bk.ones(1), "other": bk.ones(1), "5.weight": bk.ones(1)}
    yield tuple(model.load_state_dict(partial | strays, strict=False)), weight is model[2].weight
    with tap.raises(RuntimeError, "2.bias", "other"):
        model.load_state_dict(partial | strays)
    yield repr(model.load_state_dict({**source, "0.norm.num_batches_tracked": bk.tensor([7])}))
    yield from model.state_dict().values()
    del source["0.norm.num_batches_tracked"]  # which its version says that it has
    yield tuple(model.load_state_dict(source, strict=False))


@like_pytorch
def test_versions(bk):
    model = bk.nn.Sequential(network(bk), bk.nn.Sequential(shift(bk)))
    state = model.state_dict()
    yield state._metadata, model.state_dict(prefix="a.")._metadata
    state["1.0.mean"] = bk.tensor([51.0], **bk.placement)
    for given in (state, dict(state)):
        model.load_state_dict(given)
        yield from (model[1][0].mean, model[1][0].doubled, given["1.0.mean"])


@tap.each({"alone": None, "in a checkpoint": "model"})
def test_versions_are_saved(key):
    state, file = nn.Sequential(network(briki), nn.Identity()).state_dict(), io.BytesIO()
    briki.save({key: state, "epoch": 1} if key else state, file)
    loaded = briki.load(io.BytesIO(file.getvalue()))
    loaded = loaded[key] if key else loaded
    assert list(loaded) == list(state) and loaded._metadata == state._metadata
    assert loaded._metadata["0.0.norm"] == {"version": 2}


@like_pytorch
def test_a_loader_that_walks_the_modules_itself(bk):
    source, model = bk.seeded(network(bk)).state_dict(), network(bk).to(**bk.placement)
    source["2.bias"], source["0.extra"] = bk.ones(9), source.pop("0.norm.weight")
    missing, unexpected, errors = [], [], []
    for name, module in model.named_modules():
        module._load_from_state_dict(source, name and name + ".", {}, True, missing, unexpected, errors)
    yield from ((missing, unexpected, len(errors)), model[0].conv.weight, model[2].weight)


@like_pytorch
def test_extra_state(bk):
    class Counter(bk.nn.Module):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    first, second = bk.nn.Sequential(Counter()), bk.nn.Sequential(Counter())
    first[0].count = 3
    second.load_state_dict(first.state_dict())
    yield dict(second.state_dict()), tuple(second.load_state_dict({}, strict=False))


@like_pytorch
def test_assigning(bk):
    source, model = bk.seeded(network(bk)).state_dict(), network(bk).to("meta")
    model[2].bias.requires_grad_(False)
    model.load_state_dict({key: value for key, value in source.items() if "tracked" not in key}, assign=True)
    yield [(type(each).__name__, each.requires_grad) for each in model.state_dict(keep_vars=True).values()]
    source["2.weight"].mul_(2)
    yield from (model.eval()(bk.data(2, 2, 4, 4)), model[0].norm.num_batches_tracked)
    yield model[0].norm.running_mean is source["0.norm.running_mean"]


@tap.each({"copying": False, "assigning": True})
def test_an_error_changes_nothing(assign):
    model = network(briki).to(tap.DEVICE)
    before = {key: (value, value.detach().clone()) for key, value in model.state_dict(keep_vars=True).items()}
    state = {key: value + 1 for key, value in model.state_dict().items()}
    unusable = ones(4).long() if assign else briki.empty(4, device="meta")
    for bad in (ones(5), [1, 2, 3, 4], unusable):
        with tap.raises(briki.Error, "2.bias"):
            model.load_state_dict({**state, "2.bias": bad}, assign=assign)
        for key, value in model.state_dict(keep_vars=True).items():
            assert value is before[key][0] and briki.equal(value, before[key][1]), key


@like_pytorch
def test_weight_norm_takes_its_older_keys(bk):
    old = bk.seeded(bk.nn.Sequential(bk.nn.utils.weight_norm(bk.nn.Conv1d(2, 3, 2))))
    new = bk.nn.Sequential(bk.nn.utils.parametrizations.weight_norm(bk.nn.Conv1d(2, 3, 2))).to(**bk.placement)
    yield from (repr(new.load_state_dict(old.state_dict())), new(bk.data(2, 2, 4)))


def test_conversion_keeps_parameters_and_gradients():
    model = network(briki)
    weight = model[2].weight
    model(briki.ones(2, 2, 4, 4)).sum().backward()
    model.to(tap.DEVICE, briki.float64, memory_format=briki.channels_last)
    norm = model[0].norm
    assert weight is model[2].weight and weight.dtype is weight.grad.dtype is norm.running_var.dtype is briki.float64
    assert norm.num_batches_tracked.dtype is briki.int64 and weight.device == ones(1).device


@like_pytorch
def test_conversion_leaves_the_tensor_that_became_a_buffer(bk):
    constant, model = bk.data(3), bk.nn.Module()
    model.register_buffer("mean", constant)
    model.register_buffer("same", constant, persistent=False)
    model.half().double().mean.add_(1)
    yield from (constant, model.mean, model.same, list(model.state_dict()))


@like_pytorch
def test_conversion_reaches_a_subclass(bk):
    class Head(bk.nn.Linear):
        def _apply(self, fn):
            self.anchors = fn(self.anchors)
            return super()._apply(fn)

    head = Head(1, 1)
    head.anchors = bk.data(3)
    bk.nn.Sequential(head).half()
    yield from (head.anchors.double(), head.weight.dtype == bk.float16)


def test_a_compiled_module_loads_and_converts_its_original():
    model, x = nn.Sequential(nn.BatchNorm1d(2)).to(tap.DEVICE).eval(), ones(3, 2)
    fast = briki.compile(model)
    with briki.no_grad():
        fast(x)
        fast.load_state_dict(model.state_dict() | {"0.running_mean": ones(2) * 3}, assign=True)
        tap.close(fast(x), x - 3, 1e-4)
        nn.utils.vector_to_parameters(ones(4) * 3, model.parameters())
        tap.close(fast(x), x - 4, 1e-4)
        tap.close(fast.double()(x.double()), x - 4, 1e-4)


if __name__ == "__main__":
    tap.main()
