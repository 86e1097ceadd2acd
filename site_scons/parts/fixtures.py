"""Libraries that tests open at run time."""

from pathlib import Path

from SCons.Script import Import

Import("env")

for source in sorted(Path(env.Dir("#tests/fixtures").abspath).glob("*.c")):
    library = env.SharedLibrary(f"$BUILD/tests/fixtures/{source.stem}", env.Objects([f"tests/fixtures/{source.name}"]))
    env.Alias(["tests", "fixtures"], library)
