"""The libraries that were cross-linked for macOS. Run with `./dev test --on macos`."""

import re

from tests.capi.test_exports import declared_functions
from tests.install.scratch import ROOT, run
from tests.support import tap

PROCESSORS = {"aarch64": "arm64", "x86_64": "x86_64"}
ADDED_BY_THE_LINKER = {"__dso_handle", "_mh_dylib_header"}


def library(processor):
    return ROOT / "build/macos" / processor / "lib/libbriki.dylib"


@tap.each(list(PROCESSORS))
def test_every_import_is_bound_to_a_library(processor):
    header = run("llvm-objdump", "--macho", "--private-header", library(processor))
    assert {PROCESSORS[processor].upper(), "DYLIB", "NOUNDEFS", "TWOLEVEL"} <= set(header.split()), header
    imports = run("llvm-nm", "-m", "--undefined-only", library(processor)).splitlines()
    origins = {re.sub(r".*\(from (lib[\w-]+).*", r"\1", line) for line in imports}
    assert origins == {"libSystem", "libffi", "libprotobuf-c", "libz"}, origins


@tap.each(list(PROCESSORS))
def test_the_exports_are_the_headers_functions(processor):
    listed = run("llvm-objdump", "--macho", "--exports-trie", library(processor))
    exported = set(re.findall(r"^0x\w+ +_(\w+)", listed, re.MULTILINE)) - ADDED_BY_THE_LINKER
    assert exported == declared_functions(), exported ^ declared_functions()


@tap.each(list(PROCESSORS))
def test_an_example_would_find_the_library(processor):
    commands = run("llvm-objdump", "--macho", "--private-headers", library(processor).parents[1] / "examples/classify")
    assert "name @rpath/libbriki.1.dylib" in commands and "path @loader_path/../lib" in commands, commands


if __name__ == "__main__":
    tap.main()
