"""Trains a 4x super-resolution GAN on a folder of images: first on the L1 loss alone, then adversarially."""

import argparse
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from progress import Progress

import briki
import briki.nn.functional as F
from briki import Tensor, nn

SCALE = 4
SAMPLE_PHOTOGRAPHS = {
    "skimage": "astronaut brick camera chelsea coffee grass gravel hubble_deep_field ihc motorcycle_left rocket",
    "sklearn": "china flower",
}

Step = Callable[[Tensor], Tensor]


def shrink(images: Tensor) -> Tensor:
    return F.interpolate(images, scale_factor=1 / SCALE, mode="bicubic", antialias=True)


def bicubic(images: Tensor) -> Tensor:
    return F.interpolate(images, scale_factor=SCALE, mode="bicubic")


def conv_norm(width: int) -> list[nn.Module]:
    return [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Generator(nn.Module):
    """SRResNet. It learns what bicubic enlargement misses, so it needs no time to learn the colours."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, width, 9, padding=4), nn.PReLU())
        body = [Residual(*conv_norm(width), nn.PReLU(), *conv_norm(width)) for _ in range(blocks)]
        self.body = Residual(*body, *conv_norm(width))
        self.enlarge = nn.Sequential()
        for _ in range(2):
            self.enlarge.extend([nn.Conv2d(width, 4 * width, 3, padding=1), nn.PixelShuffle(2), nn.PReLU()])
        self.tail = nn.Conv2d(width, 3, 9, padding=4)

    def forward(self, small: Tensor) -> Tensor:
        return bicubic(small) + 0.1 * self.tail(self.enlarge(self.body(self.head(small - 0.5))))


def make_discriminator(width: int) -> nn.Module:
    layers, channels = [], 3
    for factor in (1, 2, 4, 8):
        for size, stride in ((3, 1), (4, 2)):
            conv = nn.Conv2d(channels, factor * width, size, stride, padding=1)
            layers += [nn.utils.spectral_norm(conv), nn.LeakyReLU(0.2, inplace=True)]
            channels = factor * width
    score = nn.utils.spectral_norm(nn.Linear(channels, 1, bias=False))  # a bias would cancel in a relativistic loss
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), score)


class Features(nn.Module):
    """A VGG without batch norm, up to its last convolution, built to fit weights in torchvision's layout."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        weights = {key: value for key, value in weights.items() if key.startswith("features.")}
        if not weights or any(key.endswith("running_mean") for key in weights):
            raise ValueError("expected the weights of a VGG without batch norm, with keys such as features.0.weight")
        self.features = nn.Sequential()
        for index in sorted({int(key.split(".")[1]) for key in weights}):
            outputs, inputs = weights[f"features.{index}.weight"].shape[:2]
            self.features.extend([nn.ReLU(), nn.MaxPool2d(2)][: index - len(self.features)])
            self.features.append(nn.Conv2d(inputs, outputs, 3, padding=1))
        self.load_state_dict(weights)
        self.requires_grad_(False)
        self.register_buffer("mean", briki.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", briki.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.features((images - self.mean) / self.std)


def relativistic_loss(favoured: Tensor, other: Tensor) -> Tensor:
    """Small when each favoured score is above the others' mean, and each other one is below the favoured mean."""
    above = F.binary_cross_entropy_with_logits(favoured - other.mean(), briki.ones_like(favoured))
    below = F.binary_cross_entropy_with_logits(other - favoured.mean(), briki.zeros_like(other))
    return (above + below) / 2


def make_warm_up_step(generator: nn.Module, optimizer: briki.optim.Optimizer) -> Step:
    def step(real: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.l1_loss(generator(shrink(real)), real)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def make_gan_step(generator: nn.Module, discriminator: nn.Module, features: nn.Module | None) -> Step:
    """The step gives the generator's loss and the discriminator's."""
    improve_generator = briki.optim.Adam(generator.parameters(), lr=1e-4)
    improve_discriminator = briki.optim.Adam(discriminator.parameters(), lr=1e-4)

    def step(real: Tensor) -> Tensor:
        fake = generator(shrink(real))
        real_scores, fake_scores = discriminator(briki.cat([real, fake.detach()])).chunk(2)
        judging = relativistic_loss(real_scores, fake_scores)
        improve_discriminator.zero_grad()
        judging.backward()
        improve_discriminator.step()

        fooling = F.l1_loss(fake, real) + 5e-3 * relativistic_loss(discriminator(fake), real_scores.detach())
        if features is not None:
            fooling = fooling + 0.05 * F.l1_loss(features(fake), features(real))
        improve_generator.zero_grad()
        fooling.backward(inputs=list(generator.parameters()))
        improve_generator.step()
        return briki.stack([fooling, judging]).detach()

    return step


def sample_photographs() -> list[Path]:
    paths = []
    for package, names in SAMPLE_PHOTOGRAPHS.items():
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            files = Path(spec.origin).parent.glob("data*/**/*")
            paths += [path for path in files if path.stem in names.split()]
    return paths


def read_images(paths: list[Path], least: int) -> list[np.ndarray]:
    images = []
    for path in sorted(paths, key=lambda path: (path.name, path)):
        if path.suffix.lower() in (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"):
            try:
                image = np.array(Image.open(path).convert("RGB"))
            except OSError as error:
                print(f"skipping {path}: {error}")
                continue
            if min(image.shape[:2]) >= least:
                images.append(image)
            else:
                print(f"skipping {path}: a side is under {least} pixels")
    return images


def as_batch(pixels: np.ndarray, device: briki.device) -> Tensor:
    return briki.tensor(pixels.transpose(0, 3, 1, 2), device=device) / 255


def random_crop(images: list[np.ndarray], size: int, random: np.random.Generator) -> np.ndarray:
    image = images[random.integers(len(images))]
    top, left = (random.integers(extent - size + 1) for extent in image.shape[:2])
    crop = np.rot90(image[top : top + size, left : left + size], random.integers(4))
    return crop[::-1] if random.random() < 0.5 else crop


def centre(image: np.ndarray, size: int) -> np.ndarray:
    height, width = (min(extent, size) // SCALE * SCALE for extent in image.shape[:2])
    return image[(image.shape[0] - height) // 2 :, (image.shape[1] - width) // 2 :][:height, :width]


def psnr(images: list[Tensor], originals: list[Tensor]) -> float:
    errors = [F.mse_loss(image.clamp(0, 1), original).item() for image, original in zip(images, originals)]
    return sum(-10 * math.log10(max(error, 1e-10)) for error in errors) / len(errors)


def draw(path: Path, columns: dict[str, list[Tensor]], side: int = 256) -> None:
    rows = min(3, len(columns["original"]))
    page = Image.new("RGB", (len(columns) * (side + 4) + 4, rows * (side + 4) + 24), "white")
    for column, (title, images) in enumerate(columns.items()):
        x = 4 + column * (side + 4)
        ImageDraw.Draw(page).text((x, 6), title, "black")
        for row, image in enumerate(images[:rows]):
            pixels = (image[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
            page.paste(Image.fromarray(centre(pixels, side)), (x, 24 + row * (side + 4)))
    page.save(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="without one: scikit-image's and scikit-learn's photographs"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda, or auto for the best one")
    parser.add_argument("--warm-up-steps", type=int, default=3000, help="steps on the L1 loss alone")
    parser.add_argument("--gan-steps", type=int, default=1000, help="adversarial steps")
    parser.add_argument("--batch-size", type=int, default=16, help="crops in a step")
    parser.add_argument("--crop", type=int, default=96, help="side of a crop, a multiple of 16")
    parser.add_argument("--width", type=int, default=64, help="channels")
    parser.add_argument("--blocks", type=int, default=16, help="residual blocks")
    parser.add_argument("--vgg", type=Path, help="torchvision's VGG-16 or VGG-19 weights, for a feature loss")
    parser.add_argument("--eager", action="store_true", help="do not compile the training steps")
    parser.add_argument("--save", type=Path, help="a safetensors file for the generator's weights")
    parser.add_argument("--output", type=Path, default="srgan.png", help="the side-by-side picture")
    args = parser.parse_args()
    if args.crop <= 0 or args.crop % 16:
        parser.error("--crop must be a positive multiple of 16")
    return args


def main() -> None:
    args, random = parse_arguments(), np.random.default_rng(0)
    images = read_images(list(args.folder.rglob("*")) if args.folder else sample_photographs(), args.crop)
    if len(images) < 2:
        sys.exit("Two images or more are needed. Name a folder of them, or install scikit-image and scikit-learn.")
    briki.manual_seed(0)
    briki.allow_tf32(True)
    device = briki.device(args.device)
    held_out = range(0, len(images), max(5, len(images) // 10))
    training = [image for index, image in enumerate(images) if index not in held_out]
    originals = [as_batch(centre(images[index], 512)[None], device) for index in held_out]
    print(f"{len(training)} images to train on, {len(originals)} held out, on {device}")

    generator, discriminator = Generator(args.width, args.blocks).to(device), make_discriminator(args.width).to(device)
    features = Features(briki.load(args.vgg)).to(device) if args.vgg else None
    columns = {"bicubic": [bicubic(shrink(original)) for original in originals]}

    def train(title: str, step: Step, steps: int, after_step: Callable[[], None] = lambda: None) -> None:
        run, progress = step if args.eager else briki.compile(step), Progress(title, steps)
        generator.train()
        for _ in range(steps):
            crops = np.stack([random_crop(training, args.crop, random) for _ in range(args.batch_size)])
            progress.advance(len(crops), run(as_batch(crops, device)).flatten()[0])
            after_step()
        generator.eval()
        with briki.no_grad():
            columns[title] = [generator(shrink(original)) for original in originals]
        ours, baseline = psnr(columns[title], originals), psnr(columns["bicubic"], originals)
        print(f"{title}: PSNR {ours:.2f} dB, bicubic {baseline:.2f} dB")

    if args.warm_up_steps > 0:
        optimizer = briki.optim.Adam(generator.parameters(), lr=5e-4)
        schedule = briki.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.warm_up_steps)
        train("L1 warm-up", make_warm_up_step(generator, optimizer), args.warm_up_steps, schedule.step)
    if args.gan_steps > 0:
        train("GAN", make_gan_step(generator, discriminator, features), args.gan_steps)
    if args.save:
        briki.save(generator.state_dict(), args.save)
    draw(args.output, {**columns, "original": originals})
    print(f"wrote {args.output}")


if __name__ == "__main__":
    try:
        main()
    except briki.Error as error:
        sys.exit(str(error))
