"""Runs TAP suites side by side, on a machine that has no `prove`."""

import argparse
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor


def run_suite(command: list[str], verbose: bool) -> Counter[str]:
    start = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    lines = done.stdout.decode(errors="replace").splitlines()
    results = [line for line in lines if re.match(r"(not )?ok\b", line)]
    counts = Counter("failed" if line[0] == "n" else "skipped" if "# SKIP" in line else "passed" for line in results)
    plans = [line for line in lines if re.match(rf"1\.\.{len(results)}\b", line)]
    if not counts["failed"] and (done.returncode or len(plans) != 1):
        counts["failed"] = 1
        lines.append(f"ended with status {done.returncode} after {len(results)} tests")
    verdict = f"{counts['failed']} FAILED" if counts["failed"] else "ok" if results else plans[0]
    shown = lines if verbose else [line for line in lines if counts["failed"] and not line.startswith("ok")]
    print("\n".join([*shown, f"{command[-1]} .. {verdict} ({time.monotonic() - start:.1f} s)"]), flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exec", required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("suites", nargs="+")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        counts = pool.map(lambda suite: run_suite([*options.exec.split(), suite], options.verbose), options.suites)
        total = sum(counts, Counter[str]())
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
