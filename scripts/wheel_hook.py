"""Has SCons build the libraries that go into the wheel. `./dev wheel` then has auditwheel tag it."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NEEDS = "a C compiler, and libffi, zlib and protobuf-c with their headers: see docs/install.md"


class LibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        command = [sys.executable, "-m", "SCons", "-Q", f"--jobs={os.cpu_count() or 1}", "bundle"]
        if subprocess.run(command, cwd=self.root, check=False).returncode:
            raise SystemExit(f"Briki's library did not build. It needs {NEEDS}")
        bundle = Path(self.root, "build", "bundle")
        if version != "editable":  # an editable package finds build/lib by itself
            build_data["force_include"][str(bundle)] = "briki"
        build_data.update(pure_python=False, tag="py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform()))
