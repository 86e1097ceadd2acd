"""Networks from images to images, written as for PyTorch, train to the same weights eagerly and compiled."""

import briki
from tests.support import tap
from tests.support.scripts import compare_with_pytorch


def u_net(bk, rank):
    nn = bk.nn
    conv, norm, pool, up = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm", "MaxPool", "ConvTranspose"))

    def stage(inputs, outputs):
        return nn.Sequential(conv(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.ReLU(inplace=True))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.downs = nn.ModuleList([stage(3, 4), stage(4, 8)])
            self.ups = nn.ModuleList([up(16, 8, 2, stride=2), up(8, 4, 2, stride=2)])
            self.merges = nn.ModuleList([stage(16, 8), stage(8, 4)])
            self.pool, self.bottom, self.head = pool(2), stage(8, 16), conv(4, 3, 1)

        def forward(self, x):
            skips = []
            for down in self.downs:
                skips.append(down(x))
                x = self.pool(skips[-1])
            x = self.bottom(x)
            for grow, merge, skip in zip(self.ups, self.merges, reversed(skips)):
                x = grow(x)
                gaps = [skip.size(axis) - x.size(axis) for axis in range(-1, -rank - 1, -1)]
                x = bk.F.pad(x, [side for gap in gaps for side in (gap // 2, gap - gap // 2)])
                x = merge(bk.cat([skip, x], dim=1))
            return self.head(x)

    return UNet()


def dncnn(bk):
    nn = bk.nn

    class DnCNN(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(True))
            for _ in range(2):
                self.extend([nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16, 1e-4), nn.ReLU(True)])
            self.append(nn.Conv2d(16, 3, 3, padding=1))

        def forward(self, x):
            return x - super().forward(x)

    return DnCNN()


def esrgan(bk):
    nn = bk.nn

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(8 + 4 * i, 4 if i < 3 else 8, 3, 1, 1) for i in range(4))
            self.act = nn.LeakyReLU(0.2, inplace=True)

        def forward(self, x):
            features = [x]
            for conv in self.convs[:-1]:
                features.append(self.act(conv(bk.cat(features, 1))))
            return self.convs[-1](bk.cat(features, 1)).mul(0.2) + x

    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.body = nn.Conv2d(12, 8, 3, 1, 1), nn.Sequential(Dense(), Dense())
            self.grow, self.last = nn.Conv2d(8, 8, 3, 1, 1), nn.utils.spectral_norm(nn.Conv2d(8, 3, 3, 1, 1))

        def forward(self, x):
            x = self.first(bk.F.pixel_unshuffle(x, 2))
            x = bk.F.interpolate(self.body(x) * 0.2 + x, scale_factor=2, mode="nearest")
            x = bk.F.leaky_relu(self.grow(x), 0.2, inplace=True)
            return self.last(bk.F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False))

    return Generator()


NETWORKS = {
    "U-Net 1-D": (lambda bk: u_net(bk, 1), (23,)),
    "U-Net 2-D": (lambda bk: u_net(bk, 2), (13, 18)),
    "U-Net 3-D": (lambda bk: u_net(bk, 3), (5, 8, 9)),
    "DnCNN": (dncnn, (12, 14)),
    "ESRGAN": (esrgan, (8, 10)),
}
MODES = ["eager", "compiled model", "compiled step"]


def train_then_infer(bk, make, size, mode):
    def wrap(function, part):
        return briki.compile(function) if bk.module is briki and mode == f"compiled {part}" else function

    model = bk.seeded(make(bk))
    forward, optimizer = wrap(model, "model"), bk.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-3)
    schedule = bk.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.5)

    def step(x):
        optimizer.zero_grad()
        y = forward(x)
        loss = bk.F.smooth_l1_loss(y, bk.F.interpolate(x, y.shape[2:])) + 0.1 * (y[..., 1:] - y[..., :-1]).abs().mean()
        loss.backward()
        bk.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    step = wrap(step, "step")
    for _ in range(4):
        yield step(bk.data(2, 3, *size))
        schedule.step()
    yield list(model.state_dict())
    yield from model.state_dict().values()
    model.eval()
    with bk.no_grad():
        yield forward(bk.data(1, 3, *size))


@tap.each({f"{name}, {mode}": (*network, mode) for name, network in NETWORKS.items() for mode in MODES})
def test_network(case):
    compare_with_pytorch(train_then_infer, *case)


if __name__ == "__main__":
    tap.main()
