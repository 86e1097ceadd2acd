"""Networks from images to images, written as for PyTorch, train to the same weights eagerly and compiled."""

import importlib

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


def unfolding(bk):
    """Alternates between undoing a blur and a subsampling by 2, in the frequency domain, and a learnt denoiser."""
    nn, fft = bk.nn, bk.fft

    def aliased(spectrum):
        quarters = [each for half in spectrum.chunk(2, 2) for each in half.chunk(2, 3)]
        return bk.stack(quarters, 4).mean(-1)

    class Unfolding(nn.Module):
        def __init__(self):
            super().__init__()
            self.blur, self.weights = nn.Parameter(bk.zeros(1, 1, 3, 3)), nn.Parameter(bk.zeros(2))
            self.denoise = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 3, padding=1))

        def forward(self, y):
            x = bk.F.interpolate(y, scale_factor=2)
            spread, kernel = bk.zeros_like(x), x.new_zeros(1, 1, *x.shape[2:])
            spread[..., ::2, ::2].copy_(y)
            kernel[..., :3, :3].copy_(self.blur)
            transfer = fft.fftn(bk.roll(kernel, (-1, -1), (2, 3)), dim=(-2, -1))
            observed, power = bk.conj(transfer) * fft.fft2(spread), aliased(bk.pow(bk.abs(transfer), 2))
            for weight in bk.F.softplus(self.weights):
                total = observed + fft.fft2(weight * x)
                excess = aliased(transfer.mul(total)).div(power + weight).repeat(1, 1, 2, 2)
                x = self.denoise(bk.real(fft.ifft2((total - transfer.conj() * excess) / weight)))
            return x

    return Unfolding()


def shifted_windows(bk):
    """Attention in rolled windows of 4 by 4, with a table of relative biases, and a mask across the seams."""
    nn = bk.nn

    def windows(x):
        batch, height, width, channels = x.shape
        return x.view(batch, height // 4, 4, width // 4, 4, channels).transpose(2, 3).reshape(batch, -1, 16, channels)

    class Restorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.qkv = nn.Conv2d(3, 8, 3, padding=1), nn.LayerNorm(8), nn.Linear(8, 24)
            self.table = nn.Parameter(nn.init.trunc_normal_(bk.zeros(49, 2)))
            self.last = nn.Sequential(nn.GELU(), nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2))
            places = bk.stack(bk.meshgrid([bk.arange(4)] * 2, indexing="ij")).flatten(1)
            offsets = places[:, :, None] - places[:, None, :] + 3
            self.register_buffer("index", offsets[0] * 7 + offsets[1])

        def forward(self, image):
            x = self.first(bk.F.pad(image, (0, -image.size(3) % 4, 0, -image.size(2) % 4), "reflect"))
            batch, _, height, width = x.shape
            regions = x.new_zeros(1, height, width, 1)
            regions[:, -2:] += 1
            regions[:, :, -2:] += 2
            seams = windows(regions) - windows(regions).transpose(2, 3)
            tokens = windows(bk.roll(self.norm(x.permute(0, 2, 3, 1)), (-2, -2), (1, 2)))
            q, k, v = self.qkv(tokens).reshape(batch, -1, 16, 3, 2, 4).permute(3, 0, 1, 4, 2, 5)
            scores = q * 0.5 @ k.transpose(-2, -1) + self.table[self.index].permute(2, 0, 1)
            mixed = (scores + seams.masked_fill(seams != 0, -100.0).unsqueeze(2)).softmax(-1) @ v
            mixed = mixed.transpose(2, 3).reshape(batch, height // 4, width // 4, 4, 4, 8).transpose(2, 3)
            x = x + bk.roll(mixed.reshape(batch, height, width, 8), (2, 2), (1, 2)).permute(0, 3, 1, 2)
            return self.last(x)[..., : 2 * image.size(2), : 2 * image.size(3)]

    return Restorer()


def aligning(bk):
    """Takes its batch for a clip. A learnt flow warps each frame onto the next, and guides a deformable convolution."""
    nn, ops = bk.nn, (briki if bk.module is briki else tap.peer("torchvision")).ops
    pair = importlib.import_module(f"{nn.__name__}.modules.utils")._pair

    class Aligner(nn.Module):
        def __init__(self):
            super().__init__()
            self.flow, self.guide = nn.Conv2d(6, 2, 3, padding=1), nn.Conv2d(5, 27, 1)
            self.weight, self.fuse = nn.Parameter(bk.zeros(3, 3, *pair(3))), nn.Conv3d(6, 3, (1, 3, 3), 1, (0, 1, 1))

        def forward(self, frames):
            previous = frames.flip(0)
            flow = self.flow(bk.cat([frames, previous], 1))
            axes = [bk.linspace(-1, 1, extent, dtype=flow.dtype, device=flow.device) for extent in frames.shape[2:]]
            grid = bk.stack(bk.meshgrid(*axes, indexing="ij")[::-1], 2) + flow.permute(0, 2, 3, 1) / 4
            warped = bk.F.grid_sample(previous, grid, padding_mode="border", align_corners=True)
            offsets, mask = bk.split(self.guide(bk.cat([warped, flow], 1)), [18, 9], 1)
            offsets = bk.tanh(offsets) + flow.flip(1).repeat(1, 9, 1, 1)
            aligned = ops.deform_conv2d(previous, offsets, self.weight, padding=pair(1), mask=mask.sigmoid())
            return self.fuse(bk.cat([frames, aligned], 1).transpose(0, 1)).transpose(0, 1)

    return Aligner()


NETWORKS = {
    "U-Net 1-D": (lambda bk: u_net(bk, 1), (23,)),
    "U-Net 2-D": (lambda bk: u_net(bk, 2), (13, 18)),
    "U-Net 3-D": (lambda bk: u_net(bk, 3), (5, 8, 9)),
    "DnCNN": (dncnn, (12, 14)),
    "ESRGAN": (esrgan, (8, 10)),
    "unfolding": (unfolding, (5, 7)),
    "shifted windows": (shifted_windows, (7, 10)),
    "aligning": (aligning, (6, 7)),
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
