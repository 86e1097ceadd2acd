"""A run that stops, and resumes in a new process, repeats the uninterrupted one bit for bit."""

import briki
from briki import nn, optim
from tests.io.files import same, scratch
from tests.support import tap
from tests.support.device import run_python

EPOCHS = 4
SETUPS = {
    "sgd": (optim.SGD, {"lr": 0.05, "momentum": 0.9}, optim.lr_scheduler.MultiStepLR, [1, 3]),
    "adamw": (optim.AdamW, {"lr": 0.01, "amsgrad": True}, optim.lr_scheduler.CosineAnnealingLR, EPOCHS),
    "rmsprop": (optim.RMSprop, {"lr": 0.001, "momentum": 0.5}, optim.lr_scheduler.ExponentialLR, 0.7),
}


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 5 * 5, 5)),
    )


def train(path, setup, mode, epochs):
    """Goes on from the checkpoint at `path`, if there is one."""
    briki.use_deterministic_algorithms(True)
    briki.manual_seed(0)
    data = briki.utils.data.TensorDataset(briki.randn(20, 3, 12, 12), briki.randint(0, 5, (20,)))
    loader = briki.utils.data.DataLoader(data, batch_size=8, shuffle=True)
    model = network().to(tap.DEVICE)
    kind, settings, schedule, argument = SETUPS[setup]
    optimizer = kind(model.parameters(), **settings)
    scaler = briki.amp.GradScaler(tap.DEVICE, init_scale=4.0, growth_interval=4)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer, argument), "scaler": scaler}
    try:
        saved = briki.load(path)
    except FileNotFoundError:
        losses = []
    else:
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        briki.set_rng_state(saved["random"])
        losses = saved["losses"]

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    run = briki.compile(step) if mode == "compiled" else step
    while len(losses) < epochs:
        losses.append([run(x.to(tap.DEVICE), y.to(tap.DEVICE)).item() for x, y in loader])
        parts["schedule"].step()
        states = {name: part.state_dict() for name, part in parts.items()}
        briki.save({**states, "random": briki.get_rng_state(), "losses": losses}, path)


@tap.each({f"{setup} {mode}": (setup, mode) for setup in SETUPS for mode in ("eager", "compiled")})
def test_resuming(case):
    with scratch() as whole, scratch() as resumed:
        train(whole, *case, EPOCHS)
        train(resumed, *case, 2)
        run_python(f"from tests.io.test_resume import train; train({str(resumed)!r}, *{case}, {EPOCHS})")
        expected = briki.load(whole)
        assert len(expected["losses"]) == EPOCHS and expected["losses"][0] != expected["losses"][-1]
        same(briki.load(resumed), expected)
        assert resumed.read_bytes() == whole.read_bytes()


if __name__ == "__main__":
    tap.main()
