"""The check behind `./dev lint floors` passes the library, and finds each way of reaching upwards."""

import runpy
from pathlib import Path

from tests.support import tap

ROOT = Path(__file__).parents[2]
floors = runpy.run_path(str(ROOT / "scripts/floors.py"))
SOURCES = floors["read_sources"](ROOT)


def faults_with(path, line):
    return list(floors["faults"]({**SOURCES, path: SOURCES.get(path, "") + line + "\n"}))


def test_the_library_keeps_to_its_floors():
    assert list(floors["faults"](SOURCES)) == []


def test_an_include_that_points_up_or_sideways_is_found():
    for path, header in [
        ("core/tensor/tensor.c", "core/plan/plan.h"),
        ("core/formula/lower.c", "core/autograd/node.h"),
        ("core/context.c", "core/tensor/tensor.h"),
        ("core/io/load.c", "capi/check.h"),
        ("base/text.c", "backends/job.h"),
        ("backends/cpu/backend.c", "core/context.h"),
        ("backends/cuda/backend.c", "backends/cpu/cpu.h"),
        ("core/ops/conv.c", "backends/cpu/cpu.h"),
        ("core/tensor/tensor.c", "../plan/plan.h"),
    ]:
        assert faults_with(path, f'#include "{header}"') == [f"{path}: includes {header}, which is not below it"]


def test_a_declaration_of_a_higher_function_is_found():
    (fault,) = faults_with("core/tensor/tensor.c", "void plan_cancel(Context *context);")
    assert "declares plan_cancel" in fault


def test_a_new_folder_needs_a_floor():
    (fault,) = faults_with("core/new/new.c", "")
    assert "on no floor" in fault


if __name__ == "__main__":
    tap.main()
