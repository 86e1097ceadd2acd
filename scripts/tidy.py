"""Runs clang-tidy once on each C file of a compilation database: tidy.py DATABASE JOBS [PATH...]."""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def tidy(source: str, command: str) -> bool:
    flags = [word for word in shlex.split(command) if word.startswith(("-std", "-D", "-I", "-isystem", "-m", "/usr"))]
    flags = [flag for flag in flags if not flag.startswith("-mtune-ctrl")]  # only GCC knows it
    done = subprocess.run(["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout or done.stderr, end="", flush=True)
    return done.returncode == 0


def main(database: str, jobs: str, *paths: str) -> int:
    with open(database, encoding="utf-8") as file:
        entries = [entry for entry in json.load(file) if "/generated/" not in entry["file"]]
    # Kernels are compiled once for each variant, and one of them stands for all.
    commands = {entry["file"]: entry["command"] for entry in entries if entry["file"].startswith(paths or "")}
    with ThreadPoolExecutor(int(jobs)) as pool:
        results = list(pool.map(tidy, commands, commands.values()))
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
