"""Modules as objects: signatures, printing, initial values, members, hooks, copies and summaries."""

import collections
import copy
import inspect
import pickle

import briki
from briki import nn
from tests.support import tap
from tests.support.device import ones
from tests.support.scripts import compare_with_pytorch, like_pytorch

LAYERS = """
    Conv1d(8,64,5,2,1,groups=2); Conv2d(16,32,(3,5),padding='same',dilation=2,bias=False,padding_mode='reflect');
    ConvTranspose2d(32,16,4,2,1,1); Linear(50,60); Embedding(80,40,padding_idx=-1); BatchNorm2d(5,momentum=None);
    BatchNorm1d(5,affine=False); InstanceNorm2d(5); GroupNorm(2,6); LayerNorm([3,4],bias=False); LocalResponseNorm(3);
    PReLU(3,0.1); ReLU(True); ReLU6(); LeakyReLU(0.2,True); ELU(); GELU('tanh'); SiLU(True); Hardswish(True); Mish();
    Hardtanh(); Softplus(); Softmax(1); Sigmoid(); Dropout(0.1); Dropout2d(); MaxPool2d(3,2); MaxUnpool2d(2);
    AvgPool1d(2); AvgPool2d(2); AdaptiveAvgPool2d((1,None)); AdaptiveMaxPool1d(2); Flatten(); Unflatten(1,(2,3));
    PixelShuffle(2); Upsample(scale_factor=2); Upsample((3,4),mode='bicubic'); UpsamplingNearest2d(4); ZeroPad2d(1);
    ConstantPad1d(2,0.5); ReflectionPad2d((1,2,3,4)); CrossEntropyLoss(bk.ones(3)); Identity(1);
    ModuleList([nn.ReLU(),nn.ReLU(),nn.Sequential(nn.Tanh())]); ModuleDict({'b':nn.Linear(50,60),'a':nn.ReLU()});
    ParameterList([bk.ones(2,3)]); utils.spectral_norm(nn.Linear(500,600)); utils.weight_norm(nn.Linear(500,60));
    utils.parametrizations.weight_norm(nn.Linear(500,60))
"""


@tap.each([layer.strip() for layer in LAYERS.split(";")])
def test_a_new_layer(text):
    torch = tap.peer("torch")
    ours, theirs = (eval(f"nn.{text}", {"nn": library.nn, "bk": library}) for library in (briki, torch))
    assert repr(ours) == repr(theirs).replace("torch", "briki"), f"{ours} is not {theirs}"
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for (key, mine), peer in zip(ours.state_dict().items(), theirs.state_dict().values()):
        mine, peer = tap.as_array(mine), tap.as_array(peer)
        assert (mine.shape, mine.dtype) == (peer.shape, peer.dtype), key
        if peer.std() == 0:
            tap.equal(mine, peer, key)
        else:  # five standard errors of a sample's moments
            margin = 5 * (2 / peer.size) ** 0.5 * peer.std()
            assert abs(mine.mean() - peer.mean()) < margin and abs(mine.std() - peer.std()) < margin, key


def test_arguments_are_pytorchs():
    torch, checked = tap.peer("torch"), 0
    beyond = {"AvgPool1d": "divisor_override", "multi_head_attention_forward": "batch_first"}
    never_called = ("Any", "Tensor", "RNNBase", "RNNCellBase")  # the last two serve isinstance
    for path in ("nn", "nn.functional", "nn.init", "nn.utils", "utils.data"):
        ours, theirs = (eval(f"library.{path}", {"library": library}) for library in (briki, torch))
        for name, value in vars(ours).items():
            peer = getattr(theirs, name, None)
            if name[0] == "_" or not (inspect.isclass(peer) or inspect.isfunction(peer)) or name in never_called:
                continue
            mine, wanted = (dict(inspect.signature(each).parameters) for each in (value, peer))
            if "args" in wanted or "input" in mine.keys() - wanted.keys():
                continue
            mine.pop(beyond.get(name), None)
            by_position = [key for key, each in mine.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
            assert by_position == list(wanted)[: len(by_position)], f"{name}: {by_position}"
            for key in mine.keys() - {"generator"}:
                defaults = [getattr(each[key].default, "__name__", each[key].default) for each in (mine, wanted)]
                assert defaults[0] == defaults[1], f"{name}: {key}"
            checked += 1
    assert checked > 120, checked


def network(bk):
    inner = bk.nn.Sequential(collections.OrderedDict(conv=bk.nn.Conv2d(2, 3, 3), norm=bk.nn.BatchNorm2d(3)))
    model = bk.nn.Sequential(inner, bk.nn.ReLU(), bk.nn.AdaptiveAvgPool2d(1), bk.nn.Flatten(), bk.nn.Linear(3, 4))
    model.register_buffer("scratch", bk.zeros(2), persistent=False)
    return model


def names(model):
    walks = model.named_parameters(), model.named_buffers(), model.named_modules(), model.named_children()
    return [[name for name, _ in walk] for walk in walks], list(model.state_dict())


@like_pytorch
def test_members(bk):
    model = network(bk)
    yield names(model)
    model.tied, model.scale, model.plain = model[4], bk.nn.Parameter(bk.ones(1)), bk.ones(1)
    model.plain = bk.nn.Parameter(model.plain)
    model[0].conv.bias = None
    del model[0].norm.running_var, model[0].norm._parameters["bias"]
    model[0]._modules["extra"] = bk.nn.PReLU()
    yield names(model), hasattr(model[0].norm, "bias"), model.get_parameter("0.extra.weight") is model[0].extra.weight
    visited = []
    model.apply(lambda module: visited.append(type(module).__name__))
    yield visited, [module.training for module in model.eval().modules()]
    for change in (lambda: setattr(model, "scale", bk.ones(1)), lambda: model.add_module("a.b", None), lambda: model.x):
        with tap.raises((TypeError, KeyError, AttributeError)):
            change()


@like_pytorch
def test_containers(bk):
    model, more = network(bk), bk.nn.ModuleList([bk.nn.Tanh()])
    model.insert(1, bk.nn.Dropout()).append(bk.nn.Softmax(1))
    model[-3] = bk.nn.Flatten(0)
    del model[2]
    more += model[2:4]
    table = bk.nn.ModuleDict([("b", more.pop(0)), ("a", more)])
    yield repr(model), repr(model[1:-1]), len(model), repr(table), list(table), "a" in table


@like_pytorch
def test_the_order_of_entries(bk):
    class Backwards(bk.nn.Sequential):
        def __iter__(self):
            return reversed(self._modules.values())

    table = bk.nn.ParameterDict({"b": bk.ones(1)})
    table.update({"z": bk.ones(1), "a": bk.ones(1)})
    yield from (list(table), Backwards(bk.nn.ReLU(), bk.nn.Sigmoid())(-bk.data(3).abs()))


@like_pytorch
def test_a_module_that_takes_over_anothers_attributes(bk):
    old, new = bk.seeded(bk.nn.Linear(2, 2)), bk.nn.Linear(2, 2)
    vars(new).update(vars(old))
    new.bias = bk.nn.Parameter(bk.data(2))
    yield new(bk.data(2))


@like_pytorch
def test_batch_norm_counts_only_in_training(bk):
    norm = bk.nn.BatchNorm1d(2).to(**bk.placement)
    norm.running_mean = norm.running_var = None
    yield from (norm(bk.data(4, 2)), norm.eval()(bk.data(4, 2)), norm.num_batches_tracked)


@like_pytorch
def test_which_axes_share_a_dropout_mask(bk):
    for function, ranks in ((bk.F.dropout1d, (2, 3)), (bk.F.dropout2d, (2, 3, 4, 5)), (bk.F.dropout3d, (3, 4, 5))):
        for rank in ranks:
            y = function(bk.ones((40, 4, 2, 2, 2)[:rank], **bk.placement))
            yield [bool((y == y.narrow(axis, 0, 1)).all()) for axis in range(rank)]


@like_pytorch
def test_hooks(bk):
    model, x, seen = bk.seeded(network(bk)), bk.data(2, 2, 4, 4), []
    handles = [
        model[1].register_forward_pre_hook(lambda _, args: args[0] + 1),
        model[1].register_forward_pre_hook(
            lambda _, args, kwargs: ((-args[0],), kwargs), prepend=True, with_kwargs=True
        ),
        model[0].register_forward_hook(lambda _, args, output: output * 2),
        model[4].register_forward_hook(lambda _, args, output: seen.append(args[0])),
    ]
    yield from (model(x), *seen)
    for handle in handles:
        handle.remove()
    yield from (model(x), len(seen))


NORMS = ["spectral_norm", "weight_norm", "parametrizations.spectral_norm", "parametrizations.weight_norm"]


@tap.each(NORMS)
def test_a_normalised_weight(norm):
    def script(bk):
        layer = bk.seeded(eval(f"bk.nn.utils.{norm}(bk.nn.Conv1d(2, 3, 2))"))
        (layer(bk.data(2, 2, 4)) * layer(bk.data(2, 2, 4))).sum().backward()
        yield list(layer.state_dict())
        yield from (*layer.state_dict().values(), *(each.grad for each in layer.parameters()))
        if "." not in norm:
            getattr(bk.nn.utils, f"remove_{norm}")(layer)
            yield from (list(layer.state_dict()), layer.weight)

    compare_with_pytorch(script)


@tap.each({"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))})
def test_copies_are_independent(duplicate):
    layers = [eval(f"nn.utils.{norm}(nn.Linear(4, 4))") for norm in NORMS]
    model, x = nn.Sequential(network(briki), *layers, layers[0]).to(tap.DEVICE), briki.randn(2, 2, 4, 4).to(tap.DEVICE)
    model(x)
    twin, expected = duplicate(model.eval()), model(x)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    tap.close(twin(x), expected)
    assert names(twin) == names(model) and twin[1] is twin[5] and twin[0][4].weight is twin[0][4]._parameters["weight"]


@like_pytorch
def test_clipping(bk):
    model = bk.seeded(network(bk))
    model(bk.data(2, 2, 4, 4)).square().sum().backward()
    yield from (bk.nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm) for norm in (1, 2, "inf"))
    bk.nn.utils.clip_grad_value_(model.parameters(), 0.01)
    yield from (parameter.grad for parameter in model.parameters())


def test_flat_vectors():
    parameters = list(network(briki).to(tap.DEVICE).parameters())
    count = sum(each.numel() for each in parameters)
    flat = briki.arange(float(count), device=tap.DEVICE)
    tap.equal(nn.utils.gradients_to_vector(parameters), flat * 0)
    nn.utils.vector_to_gradients(-flat, parameters)
    tap.equal(parameters[-1].grad, -flat[-4:])
    with tap.raises(ValueError, str(count - 1)):
        nn.utils.vector_to_parameters(flat[1:], parameters)


@like_pytorch
def test_parameters_become_views_of_a_vector(bk):
    model, x = bk.seeded(network(bk)), bk.data(2, 2, 4, 4)
    optimizer = bk.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for _ in range(2):
        flat = bk.data(len(bk.nn.utils.parameters_to_vector(model.parameters())))
        bk.nn.utils.vector_to_parameters(flat, model.parameters())
        model(x).square().sum().backward()
        optimizer.step()
        yield flat
        flat.mul_(0.5)
        yield model(x)


def test_a_checkpoint_changes_no_gradient():
    model, grads = nn.Sequential(nn.Linear(5, 5), nn.Dropout(), nn.Tanh()).to(tap.DEVICE), []
    for run in (lambda function, x: function(x), briki.utils.checkpoint.checkpoint):
        briki.manual_seed(0)
        model.zero_grad()
        run(model, run(model, ones(8, 5))).sum().backward()
        grads.append(briki.cat([nn.utils.gradients_to_vector(model.parameters()), briki.rand(1).to(tap.DEVICE)]))
    tap.close(*grads)


def test_a_summary_of_known_sizes():
    model = network(briki).to(tap.DEVICE)
    before, draws = copy.deepcopy(model.state_dict()), briki.get_rng_state()
    summary = briki.summary(model, (5, 2, 10, 12))
    assert (summary.parameters, summary.flops) == (57 + 6 + 16, 2 * 5 * (8 * 10 * 3 * 18 + 3 * 4))
    assert ["0.conv", "Conv2d", "[5,", "3,", "8,", "10]", "57", "43,200"] in [x.split() for x in summary.splitlines()]
    assert model.training and briki.equal(draws, briki.get_rng_state()) and not model._forward_hooks
    assert all(briki.equal(value, before[key]) for key, value in model.state_dict().items())


def test_a_summary_of_unknown_sizes():
    rows = {row.name: row for row in briki.summary(network(briki), (None, 2, -1, 12)).rows}
    assert rows["0.conv"].shapes == ((None, 3, None, 10),) and rows["0.conv"].flops is None
    assert rows["2"].shapes == ((None, 3, 1, 1),) and rows["4"].flops == 24
    assert "[?, 3, 8, 10]" in (summary := briki.summary(network(briki), (None, 2, 10, 12))) and summary.flops == 8664
    assert briki.summary(nn.Conv2d(3, 8, 1), (10**4, 3, 10**4, 10**4)).flops == 48 * 10**12
    with tap.raises(briki.Error, "summary", "conv", "channels"):
        briki.summary(network(briki), (1, 5, 8, 8))


if __name__ == "__main__":
    tap.main()
