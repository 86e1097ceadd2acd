"""Nothing in capi/baseline has been lost or changed. Each check is also given a change, which it must notice."""

import copy
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import briki
from scripts import baseline
from scripts.list_ops import records
from tests.support import tap
from tests.support.device import run_python

CURE = "Undo the change or, where no release has had the old form, run ./dev baseline"


def changes_in(library, recorded=baseline.FUNCTIONS):
    if not shutil.which("abidiff"):
        tap.skip("needs abidiff, from the package abigail-tools")
    with tempfile.NamedTemporaryFile("w") as current:
        print(baseline.describe_functions(library), file=current, flush=True)
        return baseline.changed_functions(recorded, current.name)


def test_the_functions_are_compatible():
    assert not (report := changes_in(baseline.LIBRARY)), f"{report}\n{CURE}"


def test_no_constant_op_attribute_or_name_is_lost():
    recorded = baseline.recorded_promises()
    assert {owner.split()[0] for owner, _ in recorded} == {"constants", "op", "python", "julia"}
    assert not (lost := recorded - baseline.current_promises(dir)), f"{sorted(lost)}\n{CURE}"


def stub(folder, name, source):
    Path(folder, f"{name}.c").write_text(f'#include "capi/briki.h"\n{source}')
    command = ["cc", "-g", "-shared", "-fPIC", f"-I{baseline.ROOT}", f"{name}.c", "-o", f"{name}.so"]
    subprocess.run(command, cwd=folder, check=True)
    return Path(folder, f"{name}.so")


FUNCTION = "bk_error *bk_f(bk_tensor *x, int32_t n, bk_destructor d) { return 0; }"
REWRITES = {
    "removed": ("bk_f", "bk_g"),
    "a wider number": ("int32_t", "int64_t"),
    "another kind of handle": ("bk_tensor", "bk_layer"),
    "another callback": ("bk_destructor", "bk_gradient_rule"),
    "one more parameter": (" d)", " d, int32_t m)"),
    "another result": ("bk_error *", "int32_t "),
}


@tap.each(REWRITES)
def test_a_changed_function_is_noticed(rewrite):
    if not (shutil.which("abidiff") and shutil.which("cc")):
        tap.skip("needs abidiff and a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        recorded = Path(folder, "old.abi")
        recorded.write_text(baseline.describe_functions(stub(folder, "old", FUNCTION)))
        assert not changes_in(stub(folder, "grown", FUNCTION + "void bk_h(void) {}"), recorded)
        assert "bk_f" in changes_in(stub(folder, "changed", FUNCTION.replace(*rewrite)), recorded)


def test_python_refuses_an_older_library():
    if not shutil.which("cc"):
        tap.skip("there is no C compiler")
    with tempfile.TemporaryDirectory() as folder:
        older = stub(folder, "older", "int32_t bk_abi_version(void) { return 0; }")
        output = run_python("try: import briki\nexcept ImportError as error: print(error)", BRIKI_LIBRARY=str(older))
    assert "serves ABI version 0" in output, output


def lost(promises):
    """What is lost of the recorded promises of the owners that `promises` speak of."""
    promises = set(promises)
    return {word for owner, word in baseline.recorded_promises() - promises if owner in dict(promises)}


def test_a_changed_constant_is_noticed():
    header = baseline.HEADER.read_text().replace("BK_F64 = 2", "BK_F64 = 9").replace("MAX_RANK 8", "MAX_RANK 9")
    assert lost(baseline.constants(header)) == {"BK_F64=2", "BK_MAX_RANK=8"}


def test_a_changed_op_is_noticed():
    conv = next(op for op in records() if op["name"] == "conv")
    for change in ({"name": "step"}, {"default": 2}, {"type": "int"}, {"required": True}):
        changed = copy.deepcopy(conv)
        next(attr for attr in changed["attrs"] if attr["name"] == "stride").update(change)
        assert len(lost(baseline.ops([changed]))) == 1, change
    assert lost(baseline.ops([{**conv, "inputs": conv["inputs"].replace("?", "")}]))
    assert not lost(baseline.ops([{**conv, "inputs": conv["inputs"] + ", scale?"}]))
    renamed = set(baseline.ops([{**conv, "name": "convolve"}]))
    assert not renamed & baseline.recorded_promises()


def test_a_lost_python_name_is_noticed():
    with mock.patch.dict(vars(briki.nn)), mock.patch.object(briki.nn.Module, "eval"):
        del briki.nn.ReLU6, briki.nn.Module.eval
        assert lost(baseline.python_names()) == {"ReLU6", "eval"}


def test_a_lost_julia_name_is_noticed():
    assert lost(baseline.julia_names(text.replace("Conv,", "") for text in baseline.julia_sources())) == {"Conv"}


if __name__ == "__main__":
    tap.main()
