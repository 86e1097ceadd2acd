"""`scons install`, with programs that are built against the moved prefix alone. Run with `./dev test --on install`."""

import functools
import os
import re
import shutil

import numpy as np

import briki
from briki import nn
from tests.capi.test_exports import declared_functions
from tests.install.scratch import ROOT, SCRATCH, checkout, needed_by, run
from tests.support import tap

C_LIBRARY = {"libc.so.6", "libm.so.6"}
CHECKPOINT = ROOT / "tests/fixtures/pytorch.pth"


@functools.cache
def prefix():
    named, sandbox = SCRATCH / "named", SCRATCH / "sandbox"
    run("scons", "-Q", "install", f"prefix={named}", f"--install-sandbox={sandbox}", cwd=checkout())
    assert not named.exists(), list(named.rglob("*"))
    for example in ("classify.c", "lenet.c"):
        shutil.copy(checkout() / "capi/examples" / example, SCRATCH)
    shutil.copytree(checkout() / "tests/install/project", SCRATCH / "project")
    shutil.rmtree(checkout())
    return (sandbox / named.relative_to("/")).rename(SCRATCH / "moved")


def pkg_config(*options):
    return run("pkg-config", "briki", *options, PKG_CONFIG_PATH=str(prefix() / "lib/pkgconfig")).split()


@functools.cache
def expected_scores():
    """Writes model.onnx and image."""
    briki.manual_seed(0)
    image, convolution = briki.randn(1, 3, 224, 224), nn.Conv2d(3, 1000, 4, stride=32, bias=False)
    model = nn.Sequential(convolution, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    briki.onnx.export(model, image, SCRATCH / "model.onnx")
    tap.as_array(image).tofile(SCRATCH / "image")
    patches = tap.as_array(image).astype(float).reshape(3, 7, 32, 7, 32)[:, :, :4, :, :4]
    return np.einsum("cyixj,kcij->kyx", patches, tap.as_array(convolution.weight)).clip(0).mean((1, 2))


def output_of(program, *arguments, **variables):
    expected_scores()
    with open(SCRATCH / "image", "rb") as image:
        return run(program, "model.onnx", *arguments, stdin=image, **variables)


def check_classifies(program, *arguments, **variables):
    line = output_of(program, *arguments, **variables)
    assert line.startswith(f"class {expected_scores().argmax()}, "), line
    tap.close(np.float64(line.split()[-1]), expected_scores().max())


@functools.cache
def cmake_build():
    run("cmake", f"-DCMAKE_PREFIX_PATH={prefix()}", "-S", "project", "-B", "built")
    run("cmake", "--build", "built")
    return SCRATCH / "built"


def test_what_the_prefix_holds():
    assert os.readlink(prefix() / "lib/libbriki.so") == "libbriki.so.1"
    assert f'BK_VERSION "{pkg_config("--modversion")[0]}"' in (prefix() / "include/briki.h").read_text()
    licences = {path.stem for path in prefix().glob("share/licenses/briki/*")}
    assert licences == {"briki", "libffi", "libprotobuf-c", "zlib"}, licences


def test_the_example_that_classifies():
    run("cc", *pkg_config("--cflags"), "classify.c", "-o", "classify", *pkg_config("--libs"))
    check_classifies("./classify", LD_LIBRARY_PATH=str(prefix() / "lib"))


def test_the_static_library_needs_only_libc_and_libm():
    archive = prefix() / "lib/libbriki.a"
    run("cc", *pkg_config("--cflags"), "classify.c", "-o", "alone", "-nodefaultlibs", archive, "-lm", "-lc")
    assert needed_by(SCRATCH / "alone") == C_LIBRARY
    check_classifies("./alone")


def test_the_static_library_shows_only_the_headers_functions():
    shown = set(run("nm", "--extern-only", "--defined-only", "-j", prefix() / "lib/libbriki.a").split())
    assert shown == declared_functions(), shown ^ declared_functions()


def test_the_example_that_trains_links_statically_beside_its_own_zlib():
    run("cc", *pkg_config("--cflags"), "lenet.c", "-o", "lenet", "-static", *pkg_config("--static", "--libs"), "-lz")
    assert not needed_by(SCRATCH / "lenet")
    last = run("./lenet", "/usr/share/datasets/fashion-mnist", 1).split()[-1]
    assert float(last.rstrip("%")) > 75, last


@tap.each(["app", "static_app", "held_app"])
def test_a_cmake_project(name):
    check_classifies(cmake_build() / name, CHECKPOINT, "cpu")
    assert ("libbriki.so.1" in needed_by(cmake_build() / name)) == (name == "app")


def test_a_shared_library_that_holds_briki_stays_loaded():
    assert "NODELETE" in run("readelf", "--dynamic", cmake_build() / "libholder.so")


def test_the_manuals_cmake_lines_are_that_projects():
    blocks = re.findall(r"```cmake\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
    shown = {line for block in blocks for line in block.splitlines()}
    assert shown and shown <= set((ROOT / "tests/install/project/CMakeLists.txt").read_text().splitlines())


@tap.each(["", "0.0.1", "{own} EXACT", "0...{own}", "!99", "!0.0.1 EXACT", "!0...<{own}", "!COMPONENTS other"])
def test_cmake_finds_the_versions_that_it_serves(request):
    (folder := SCRATCH / "asking").mkdir(exist_ok=True)
    words = request.lstrip("!").format(own=pkg_config("--modversion")[0])
    lines = ["cmake_minimum_required(VERSION 3.19)", "project(asking NONE)", f"find_package(briki {words} QUIET)"]
    (folder / "CMakeLists.txt").write_text("\n".join([*lines, 'message("found: ${briki_FOUND}")']))
    said = run("cmake", "--fresh", f"-DCMAKE_PREFIX_PATH={prefix()}", "-S", folder, "-B", folder / "built")
    assert f"found: {int(not request.startswith('!'))}" in said, said


def test_a_static_link_finds_plug_ins_beside_the_program():
    if not (prefix() / "lib/libbriki_cuda.so").exists():
        tap.skip("the CUDA plug-in is not built")
    # Without a GPU, both give the plug-in's own account of what is missing.
    expected = output_of(cmake_build() / "app", CHECKPOINT, "cuda")
    assert "plug-in" not in expected, expected
    for name in ("static_app", "held_app"):
        assert output_of(name, CHECKPOINT, "cuda", PATH=str(cmake_build())) == expected
    said = output_of(shutil.copy(cmake_build() / "static_app", SCRATCH), CHECKPOINT, "cuda")
    assert "belongs beside" in said and f"{SCRATCH}/libbriki_cuda.so" in said, said


def test_a_wholly_static_program_says_why_it_has_no_gpu():
    flags = pkg_config("--static", "--cflags", "--libs")
    run("c++", "project/main.cpp", "-o", "whole", "-static", *flags)
    check_classifies("./whole", CHECKPOINT, "cpu")
    assert "linked with -static cannot load the cuda plug-in" in output_of("./whole", CHECKPOINT, "cuda")


if __name__ == "__main__":
    tap.main()
