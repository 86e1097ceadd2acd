"""The wheel and a git URL, each tried as a user would. Run with `./dev test --on install`."""

import functools
import os
import platform
import re
import sys
import zipfile
from pathlib import Path

from tests.distributed.launch import mpirun
from tests.install.scratch import ROOT, SCRATCH, checkout, needed_by, run
from tests.support import tap

TOOLS = Path(os.environ.get("BRIKI_TOOLS") or ROOT / ".tools")
SYSROOT = TOOLS / f"glibc-2.28/{platform.machine()}-conda-linux-gnu/sysroot"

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
loaded = {line.split()[-1] for line in open("/proc/self/maps") if "libbriki" in line}
assert loaded and all(path.startswith(sys.argv[1]) for path in loaded), loaded
"""

# What goes through libffi, protobuf-c and zlib, which the wheel's library holds.
LIBRARIES_INSIDE = f"""
import ctypes, io, os, pathlib, zipfile
briki.onnx.export(model.eval(), x, "model.onnx")
assert briki.allclose(briki.load_onnx("model.onnx")(x), model(x), atol=1e-5)
stored, deflated = zipfile.ZipFile({str(ROOT / "tests/fixtures/pytorch.pth")!r}), io.BytesIO()
with zipfile.ZipFile(deflated, "w", zipfile.ZIP_DEFLATED) as archive:
    for name in stored.namelist():
        archive.writestr(name, stored.read(name))
assert briki.load(io.BytesIO(deflated.getvalue()))["transposed"].tolist() == [[1, 4], [2, 5], [3, 6]]
copy = briki.foreign.Op("copy_bytes(x[n]) -> y[n]")
copy.add_kernel(ctypes.CDLL("libc.so.6"), "void bcopy(const uint8_t *x, uint8_t *y, size_t n)")
assert copy(briki.tensor([3, 4], dtype=briki.uint8)).tolist() == [3, 4]
"""

ON_OLD_GLIBC = """
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
for library in pathlib.Path(briki.__file__).parent.glob("libbriki_cuda.so"):
    ctypes.CDLL(library, os.RTLD_NOW)
"""

UNDER_MPI = """
import briki, briki.distributed as dist
assert "unpacked" in briki.__file__
dist.init_process_group()
dist.all_reduce(total := briki.tensor([dist.get_rank() + 1.0]))
assert total.item() == 3
"""

WITHOUT_MPI = """
import briki.distributed, briki.errors
try:
    briki.distributed.init_process_group()
except briki.errors.Error as error:
    print(error)
"""

UNDER_PYTORCH = """
import sys, torch
x = torch.randn(5)
torch.testing.assert_close(torch.compile(lambda x: x.sin() * 2, backend="briki")(x), x.sin() * 2)
backend = sys.modules["briki.torch"]
assert "unpacked" in backend.__file__ and "2 ops in Briki" in backend.explain(), backend.explain()
"""


def pip_install(environment, requirement):
    run(sys.executable, "-m", "venv", SCRATCH / environment)
    python = SCRATCH / environment / "bin/python"
    run(python, "-m", "pip", "install", requirement)
    return python


@functools.cache
def wheel():
    run(checkout() / "dev", "wheel", SCRATCH / "dist", BRIKI_TOOLS=str(TOOLS))
    (path,) = (SCRATCH / "dist").glob("briki-*-py3-none-manylinux_*.whl")
    return path


@functools.cache
def unpacked_wheel():
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", SCRATCH / "unpacked", wheel())
    return SCRATCH / "unpacked"


def need_sysroot():
    if not SYSROOT.exists() and os.environ.get("BRIKI_REQUIRE_PEERS") != "1":
        tap.skip("glibc 2.28 is fetched with micromamba")


def test_what_the_wheel_holds():
    assert wheel().stat().st_size < 10**7
    with zipfile.ZipFile(wheel()) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    plugins = [f"briki/{path.name}" for path in ROOT.glob("build/lib/libbriki_*.so")]
    notices = [f"briki/licenses/{name}.txt" for name in ("libffi", "libprotobuf-c", "zlib")]
    assert {"briki/libbriki.so", "briki/py.typed", *notices, *plugins} <= set(names), names
    assert all(name.startswith("briki") and "__pycache__" not in name for name in names)
    assert any("nvidia-cudnn" in line and "extra == 'cuda'" in line for line in metadata.splitlines()), metadata


def test_auditwheel_allows_the_wheel():
    need_sysroot()
    assert wheel().name.endswith(f"-manylinux_2_28_{platform.machine()}.whl"), wheel()
    report = " ".join(run(TOOLS / "venv/bin/auditwheel", "show", wheel()).split())
    oldest = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', report)
    assert oldest and int(oldest[1]) <= 28, report
    needed = {name for library in unpacked_wheel().rglob("*.so") for name in needed_by(library)}
    assert needed <= {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"}, needed


def test_the_wheel_trains():
    python = pip_install("from_wheel", wheel())
    run(python, "-c", TRAINING + LIBRARIES_INSIDE, python.parents[1])
    assert "BROKEN" not in run(python, "-m", "briki", "doctor")


def run_on_glibc_2_28(program, **variables):
    """No other library of the system is in reach."""
    need_sysroot()
    if not Path(sys.prefix, "conda-meta").exists():
        tap.skip("only conda-forge's Python runs on so old a glibc")
    loader = [SYSROOT / "lib64/ld-2.28.so", "--library-path", SYSROOT / "lib64", "--inhibit-cache"]
    return run(*loader, sys.executable, "-c", program, unpacked_wheel(), PYTHONPATH=str(unpacked_wheel()), **variables)


def test_the_wheel_trains_on_glibc_2_28():
    run_on_glibc_2_28(TRAINING + LIBRARIES_INSIDE + ON_OLD_GLIBC)


def test_the_wheel_names_the_mpi_that_it_misses():
    if not (unpacked_wheel() / "briki/libbriki_mpi.so").exists():
        tap.skip("the MPI plug-in is not built")
    said = run_on_glibc_2_28(WITHOUT_MPI, OMPI_COMM_WORLD_SIZE="2")
    assert "Briki needs MPI (libmpi" in said, said


def test_the_wheel_joins_a_job():
    status, said = mpirun(2, sys.executable, "-c", UNDER_MPI, PYTHONPATH=str(unpacked_wheel()))
    assert status == 0, said


def test_pytorch_finds_the_backend_by_its_entry_point():
    tap.peer("torch")
    run(sys.executable, "-c", UNDER_PYTORCH, PYTHONPATH=str(unpacked_wheel()))


def test_a_git_url_trains():
    if not (ROOT / ".git").exists():
        tap.skip("this copy is not a git repository")
    python = pip_install("from_git", f"git+{ROOT.as_uri()}")
    run(python, "-c", TRAINING + LIBRARIES_INSIDE, python.parents[1])


if __name__ == "__main__":
    tap.main()
