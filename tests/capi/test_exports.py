"""The header stands alone, and the library exports just what it declares."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
HEADER, LIBRARY = ROOT / "capi/briki.h", ROOT / "build/lib/libbriki.so"


def run(*command):
    if not shutil.which(command[0]):
        tap.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@tap.each({"C99": ["cc", "-std=c99", "-xc"], "C++11": ["c++", "-std=c++11", "-xc++"]})
def test_the_header_compiles_alone(compiler):
    run(*compiler, "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", HEADER)


def declared_functions():
    return set(re.findall(r"^BK_(?:API|CHECKED) [^(]*?(bk_\w+)\(", HEADER.read_text(), re.MULTILINE))


def undeclared_and_missing(library):
    declared = declared_functions()
    exported = set(re.findall(r"^\w+ [^A] (\w+)", run("nm", "-D", "--defined-only", library), re.MULTILINE))
    return exported - declared, declared - exported


def test_the_exports_are_the_headers_functions():
    assert (found := undeclared_and_missing(LIBRARY)) == (set(), set()), found


def test_a_stray_export_is_noticed():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stray.c").write_text("int counter; void helper(void) {} void bk_release(void) {}")
        run("cc", "-shared", "-fPIC", f"{folder}/stray.c", "-o", f"{folder}/stray.so")
        undeclared, missing = undeclared_and_missing(f"{folder}/stray.so")
    assert undeclared == {"counter", "helper"} and "bk_retain" in missing and "bk_release" not in missing


def test_the_library_never_exits_or_prints():
    imported = set(re.findall(r" U (\w+)", run("nm", "-D", "--undefined-only", LIBRARY)))
    forbidden = imported & {"abort", "exit", "_exit", "__assert_fail", "printf", "puts", "perror", "stdout", "stderr"}
    assert "calloc" in imported and not forbidden, forbidden


def test_the_library_needs_no_gpu_or_mpi_to_load():
    needed = re.findall(r"NEEDED +(\S+)", run("objdump", "-p", LIBRARY))
    assert needed and not [name for name in needed if re.match("lib(cu|nv|mpi|nccl)", name)], needed


if __name__ == "__main__":
    tap.main()
