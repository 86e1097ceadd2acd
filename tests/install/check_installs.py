"""The wheel, a git URL and `scons install`, each tried as a user would. Run with `./dev test --on install`."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.io.files import ROOT
from tests.support import tap

SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SCRATCH)
FRESH = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "BRIKI_", "LD_"))}

TRAINING = """
import sys, briki
from briki import nn
briki.manual_seed(0)
x = briki.randn(64, 1, 8, 8)
y = (x.mean((1, 2, 3)) > 0).long()
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 2))
optimizer = briki.optim.Adam(model.parameters(), 0.01)
for _ in range(50):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
briki.save(model.state_dict(), "model.safetensors")
model.load_state_dict(briki.load("model.safetensors"))
assert (model(x).argmax(1) == y).all()
loaded = {line.split()[-1] for line in open("/proc/self/maps") if "briki" in line.rpartition("/")[2] or "protobuf-c" in line}
assert len(loaded) > 2 and all(path.startswith(sys.prefix) for path in loaded), loaded
"""

UNDER_PYTORCH = """
import sys, torch
x = torch.randn(5)
torch.testing.assert_close(torch.compile(lambda x: x.sin() * 2, backend="briki")(x), x.sin() * 2)
backend = sys.modules["briki.torch"]
assert "beside_pytorch" in backend.__file__ and "2 ops in Briki" in backend.explain(), backend.explain()
"""


def run(*command, cwd=SCRATCH, **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "check": False}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=FRESH | variables, **options)
    assert done.returncode == 0, f"{command[:4]}: status {done.returncode}: {done.stdout[-3000:]}"
    return done.stdout


def pip_install(environment, requirement):
    run(sys.executable, "-m", "venv", SCRATCH / environment)
    python = SCRATCH / environment / "bin/python"
    run(python, "-m", "pip", "install", requirement)
    return python


@functools.cache
def checkout():
    """A copy with the compiled objects. Building in place could link the library anew while other suites use it."""

    def left_out(folder, names):
        if Path(folder) == ROOT / "build":
            return set(names) - {"obj", "generated", "signatures.dblite"}
        return [name for name in names if name.startswith(".")]

    return shutil.copytree(ROOT, SCRATCH / "checkout", symlinks=True, ignore=left_out)


@functools.cache
def wheel():
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", SCRATCH / "dist", checkout())
    (path,) = (SCRATCH / "dist").glob("briki-*-py3-none-manylinux_*.whl")
    return path


def test_what_the_wheel_holds():
    assert wheel().stat().st_size < 10**7
    with zipfile.ZipFile(wheel()) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    plugins = [f"briki/{path.name}" for path in ROOT.glob("build/lib/libbriki_*.so")]
    notices = [f"briki/licenses/{name}.txt" for name in ("libffi", "libprotobuf-c")]
    assert {"briki/libbriki.so", "briki/py.typed", *notices, *plugins} <= set(names), names
    assert all(name.startswith("briki") and "__pycache__" not in name for name in names)
    assert any("nvidia-cudnn" in line and "extra == 'cuda'" in line for line in metadata.splitlines()), metadata


def test_the_wheel_trains():
    python = pip_install("from_wheel", wheel())
    run(python, "-c", TRAINING)
    assert "BROKEN" not in run(python, "-m", "briki", "doctor")


def test_pytorch_finds_the_backend_by_its_entry_point():
    tap.peer("torch")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", SCRATCH / "beside_pytorch", wheel())
    run(sys.executable, "-c", UNDER_PYTORCH, PYTHONPATH=str(SCRATCH / "beside_pytorch"))


def test_a_git_url_trains():
    if not (ROOT / ".git").exists():
        tap.skip("this copy is not a git repository")
    run(pip_install("from_git", f"git+{ROOT.as_uri()}"), "-c", TRAINING)


def test_the_c_example_builds_against_a_prefix_alone():
    run("scons", "-Q", "install", f"prefix={SCRATCH / 'staged'}", cwd=checkout())
    prefix = (SCRATCH / "staged").rename(SCRATCH / "moved")
    assert os.readlink(prefix / "lib/libbriki.so") == "libbriki.so.1"
    pkg_config = functools.partial(run, "pkg-config", "briki", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"))
    assert f'BK_VERSION "{pkg_config("--modversion").strip()}"' in (prefix / "include/briki.h").read_text()
    shutil.copy(ROOT / "capi/examples/lenet.c", SCRATCH)
    run("cc", "lenet.c", "-o", "lenet", *pkg_config("--cflags", "--libs").split(), "-lz")
    last = run("./lenet", "/usr/share/datasets/fashion-mnist", 1, LD_LIBRARY_PATH=str(prefix / "lib")).split()[-1]
    assert float(last.rstrip("%")) > 75, last


if __name__ == "__main__":
    tap.main()
