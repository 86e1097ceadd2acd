"""Builds libbriki, its plug-ins, the C examples and the C tests. `scons --help` lists the options."""

from toolchain import make_environment

env = make_environment(ARGUMENTS)
Export("env")
for part in ("library", "static", "cuda", "mpi", "programs", "fixtures", "fuzzers", "install", "bundle"):
    SConscript(f"site_scons/parts/{part}.py", must_exist=False)
