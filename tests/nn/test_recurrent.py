"""Recurrent layers against PyTorch's."""

import re

import briki
from tests.layers.test_layer_handles import forward, layer, state
from tests.support import tap
from tests.support.scripts import compare_with_pytorch, like_pytorch

# With the shapes of the input and of the states.
LAYERS = {
    "LSTM(3, 4)": [(5, 2, 3)],
    "LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2)": [(2, 5, 3), (4, 2, 2), (4, 2, 4)],
    "LSTM(3, 4, 2, bias=False, dropout=1)": [(5, 3), (2, 4), (2, 4)],
    "GRU(3, 4, 2, bidirectional=True)": [(5, 2, 3), (4, 2, 4)],
    "GRU(3, 4, bias=False, batch_first=True)": [(1, 3)],
    "RNN(3, 4, 2, 'relu', bidirectional=True)": [(5, 2, 3), (4, 2, 4)],
    "LSTMCell(3, 4)": [(2, 3), (2, 4), (2, 4)],
    "GRUCell(3, 4, bias=False)": [(3,), (4,)],
    "RNNCell(3, 4)": [(2, 3)],
}


def flat(value):
    return [leaf for each in value for leaf in flat(each)] if isinstance(value, tuple) else [value]


def differentiated(bk, outputs, sources, twice=False):
    loss = sum((each * bk.data(*each.shape)).sum() for each in outputs)
    grads = bk.autograd.grad(loss, sources, create_graph=twice)
    yield from (*outputs, *grads)
    if twice:
        yield from bk.autograd.grad(grads[0].square().sum(), sources[:1], allow_unused=True)


def trained(bk, text, twice):
    model = bk.seeded(eval(text, vars(bk.nn)))
    yield (
        repr(model).partition(", nonlinearity")[0].rstrip(")"),
        [(k, tuple(v.shape)) for k, v in model.state_dict().items()],
    )
    x, *states = (bk.variable(*shape) for shape in LAYERS[text])
    hx = tuple(states) if len(states) == 2 else states[0] if states else None
    yield from differentiated(bk, flat(model(x, hx)), [x, *states, *model.parameters()], twice)
    yield from flat(model.eval()(x, hx))


@tap.each(list(LAYERS))
def test_a_layer(text):
    compare_with_pytorch(trained, text, True)
    compare_with_pytorch(trained, text, False, dtype="float32", tolerance=2e-5)


@like_pytorch
def test_packed_sequences(bk):
    packing = bk.nn.utils.rnn
    model, x = bk.seeded(bk.nn.LSTM(3, 4, 2, bidirectional=True)), bk.variable(3, 6, 3)
    for lengths in ([5, 3, 1], [2, 5, 3]):
        packed = packing.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=lengths[0] == 5)
        output, last = model(packed, (bk.data(4, 3, 4), bk.data(4, 3, 4)))
        padded, counts = packing.pad_packed_sequence(output, True, -1, 6)
        yield from (counts, output.batch_sizes, output.data)
        yield from differentiated(bk, [padded, *last], [x, *model.parameters()])
    yield packing.pad_sequence([x[0], x[1, :2]], padding_value=2)
    yield packing.pack_sequence([x[0, :1], x[1]], enforce_sorted=False).data


@like_pytorch
def test_compiled_training(bk):
    model = bk.seeded(bk.nn.GRU(3, 4, 2))
    optimizer = bk.optim.SGD(model.parameters(), 0.1)

    def step(x, h):
        optimizer.zero_grad()
        y, h = model(x, h)
        y.square().mean().backward()
        optimizer.step()
        return h.detach()

    step, h = briki.compile(step) if bk.module is briki else step, bk.data(2, 2, 4)
    for _ in range(5):
        yield (h := step(bk.data(4, 2, 3), h))


def test_a_layer_handle_is_the_module():
    sizes = {"input_size": 3, "hidden_size": 25, "num_layers": 2, "bidirectional": True, "proj_size": 2}
    handle, module = layer("lstm", device=tap.DEVICE, **sizes), briki.nn.LSTM(device=tap.DEVICE, **sizes)
    assert list(state(handle)) == list(module.state_dict())
    assert all(0.15 < each.abs().max() <= 0.2 for each in (*state(handle).values(), *module.parameters()))
    module.load_state_dict(state(handle))
    x, h, c = (briki.randn(shape, device=tap.DEVICE) for shape in ((5, 2, 3), (4, 2, 2), (4, 2, 25)))
    tap.equal(forward(handle, x), module(x)[0])
    tap.equal(forward(handle, x, h, c), module(x, (h, c))[0])


def test_memory_grows_linearly_with_the_length():
    model, peaks = briki.nn.LSTM(4, 16, bidirectional=True, device=tap.DEVICE), []
    for steps in (50, 400):
        x = briki.ones(steps, 8, 4, device=tap.DEVICE, requires_grad=True)
        briki.cuda.reset_peak_memory_stats(tap.DEVICE)
        model(x)[0].sum().backward()
        peaks.append(briki.cuda.max_memory_allocated(tap.DEVICE))
    assert peaks[0] < peaks[1] <= 8.5 * peaks[0], peaks


def test_the_backward_pass_does_not_touch_the_whole_sequence_at_each_step():
    model, megabytes = briki.nn.GRU(32, 32, device=tap.DEVICE), []
    for steps in (8, 32):
        step = briki.compile(lambda x: briki.autograd.grad(model(x)[0].sum(), list(model.parameters())))
        step(briki.ones(steps, 256, 32, device=tap.DEVICE))
        megabytes.append(sum(map(float, re.findall(r"(\d+\.\d\d)  [a-z]", step.explain()))))
    assert 3 * megabytes[0] < megabytes[1] < 4.5 * megabytes[0], megabytes


REFUSALS = {
    "nn.LSTM(3, 4)(ones(5, 2, 2))": ["2 features", "input_size is 3"],
    "nn.LSTM(3, 4)(ones(5, 2, 3), ones(1, 2, 4))": ["(h, c)"],
    "nn.GRU(3, 4, 2)(ones(5, 2, 3), ones(1, 2, 4))": ["hidden state", "[2, 2, 4]"],
    "nn.GRU(3, 4)(ones(0, 2, 3))": ["0 steps"],
    "nn.GRU(3, 4)(ones(5, 2, 3).double())": ["f64", "f32"],
    "nn.GRU(3, 4, proj_size=2)": ["proj_size"],
    "nn.LSTM(3, 4, proj_size=4)": ["proj_size"],
    "nn.LSTM(3, 0)": ["hidden_size"],
    "nn.LSTM(3, 4, dropout=2)": ["dropout"],
    "nn.RNN(3, 4, nonlinearity='gelu')": ["gelu"],
    "nn.RNNCell(3, 4)(ones(5, 2, 3))": ["[5, 2, 3]"],
    "nn.utils.rnn.pack_padded_sequence(ones(5, 2, 3), [2, 3])": ["enforce_sorted"],
    "nn.utils.rnn.pack_padded_sequence(ones(5, 2, 3), [6, 3])": ["1 to 5"],
}


@tap.each(list(REFUSALS))
def test_a_refusal(expression):
    with tap.raises(briki.Error, *REFUSALS[expression]):
        eval(expression, {"nn": briki.nn, "ones": briki.ones})


if __name__ == "__main__":
    tap.main()
