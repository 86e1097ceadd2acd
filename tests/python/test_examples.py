"""The examples: a tiny run of each, and the GAN's steps against PyTorch's."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import tap
from tests.support.scripts import compare_with_pytorch

EXAMPLES = Path(__file__).resolve().parents[2] / "python/examples"
MODES = {"compiled": [], "eager": ["--eager"]}


def run(name, *arguments, folder, succeeds=True):
    tap.peer("PIL")
    command = [sys.executable, EXAMPLES / name, "--device", tap.DEVICE, "--output", Path(folder, "out.png"), *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert (done.returncode == 0) == succeeds, f"status {done.returncode}: {done.stdout}{done.stderr}"
    assert not succeeds or np.array(tap.peer("PIL.Image").open(Path(folder, "out.png"))).std() > 5
    return done.stdout + done.stderr


def write_idx(path, array):
    path.write_bytes(
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )


def write_bars(folder):
    """Each class is a bright row of its own, in noise."""
    random = np.random.default_rng(0)
    for part, count in (("train", 330), ("t10k", 50)):
        labels, images = random.integers(10, size=count), random.integers(100, size=(count, 12, 12))
        images[np.arange(count), labels] = 255
        write_idx(Path(folder, f"{part}-images-idx3-ubyte"), images)
        write_idx(Path(folder, f"{part}-labels-idx1-ubyte"), labels)


@tap.each(MODES)
def test_the_classifier_learns(mode):
    with tempfile.TemporaryDirectory() as folder:
        write_bars(folder)
        last = run("fashion_mnist.py", folder, "--batch-size", 16, *mode, folder=folder).splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy (\d+\.\d)%", last)[1]) >= 95, last


def test_the_classifier_explains_bad_data():
    with tempfile.TemporaryDirectory() as folder:
        assert "dataset-fashion-mnist" in run("fashion_mnist.py", folder, folder=folder, succeeds=False)
        write_bars(folder)
        cut = Path(folder, "t10k-images-idx3-ubyte")
        cut.write_bytes(cut.read_bytes()[:-7])
        assert f"Cannot read {cut}" in run("fashion_mnist.py", folder, folder=folder, succeeds=False)


@tap.each(MODES)
def test_the_gan_trains(mode):
    image, random = tap.peer("PIL.Image"), np.random.default_rng(0)
    sizes = "--width 8 --blocks 1 --crop 32 --batch-size 4 --warm-up-steps 150 --gan-steps 3".split()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            tiles = random.integers(256, size=(6, 7, 3), dtype=np.uint8)
            image.fromarray(tiles.repeat(8, 0).repeat(8, 1)).save(Path(folder, f"{number}.png"))
        Path(folder, "damaged.jpg").write_text("not an image")
        output = run("srgan.py", folder, *sizes, *mode, folder=folder)
    (warmed, bicubic), _ = re.findall(r"PSNR ([\d.]+) dB, bicubic ([\d.]+) dB", output)
    assert float(warmed) > float(bicubic) and "damaged.jpg" in output, output


def five_gan_steps(bk):
    """Runs the example's own source, with either library in Briki's place."""
    sys.path.insert(0, str(EXAMPLES))
    example = {"__name__": "srgan"}
    source = (EXAMPLES / "srgan.py").read_text().replace("briki", bk.module.__name__)
    exec(compile(source, "srgan.py", "exec"), example)
    shapes = {0: (4, 3), 2: (4, 4), 5: (6, 4)}
    vgg = {f"features.{index}.weight": bk.data(*shape, 3, 3) / 4 for index, shape in shapes.items()}
    vgg |= {f"features.{index}.bias": bk.data(shape[0]) for index, shape in shapes.items()}
    features = example["Features"](vgg).to(**bk.placement)
    models = bk.seeded(example["Generator"](8, 2)), bk.seeded(example["make_discriminator"](2))
    step = example["make_gan_step"](*models, features)
    for _ in range(5):
        yield step(bk.data(3, 3, 16, 16).sigmoid())
    for model in models:
        yield list(model.state_dict())
        yield from model.state_dict().values()


def test_five_gan_steps_agree_with_pytorch():
    tap.peer("PIL")
    compare_with_pytorch(five_gan_steps, tolerance=1e-8)


if __name__ == "__main__":
    tap.main()
