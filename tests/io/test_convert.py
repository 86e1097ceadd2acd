"""`python -m briki convert`."""

import subprocess
import sys

import briki
from briki import _convert
from tests.io.files import legacy, scratch, tensor_pickle
from tests.support import tap

# {"epoch": 3, "params": {"module.weight": [1, 2]}}
NESTED = legacy(b"}(U\5epochK\3U\6params}U\15module.weight" + tensor_pickle(2, 0, (2,), (1,)) + b"su", [1, 2])


def convert(source, target, *options):
    source.write_bytes(NESTED)
    command = [sys.executable, "-m", "briki", "convert", source, target, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_whole_checkpoint():
    with scratch("in.pth") as source, scratch() as target:
        assert convert(source, target).returncode == 0
        assert target.read_bytes()[8:9] == b"{"
        loaded = briki.load(target)
        assert loaded["epoch"] == 3
        tap.equal(loaded["params"]["module.weight"], [1, 2])


def test_weights_under_a_key_and_a_prefix():
    with scratch("in.pth") as source, scratch() as target:
        assert "wrote 1 tensors" in convert(source, target, "--key", "params", "--strip-prefix", "module.").stdout
        loaded = tap.peer("safetensors.numpy").load_file(target)
    assert {name: array.tolist() for name, array in loaded.items()} == {"weight": [1, 2]}


def test_the_versions_of_modules_lose_the_prefix_too():
    state = briki.nn.ModuleDict({"module": briki.nn.Sequential(briki.nn.BatchNorm1d(1))}).state_dict()
    with scratch() as path:
        briki.save(state, path)
        _convert.convert(str(path), str(path), [], "module.")
        assert briki.load(path)._metadata == {"": {"version": 1}, "0": {"version": 2}}


REFUSALS = {
    "only 'epoch', 'params'": ("out.safetensors", "--key", "model"),
    "needs a dictionary": ("out.safetensors", "--key", "epoch", "--key", "more"),
    "no name starts": ("out.safetensors", "--strip-prefix", "module."),
    "no graph": ("out.onnx",),
    "writes safetensors": ("out.pth",),
}


@tap.each(list(REFUSALS))
def test_refusals(words):
    name, *options = REFUSALS[words]
    with scratch("in.pth") as source, scratch(name) as target:
        done = convert(source, target, *options)
        assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr, done.stderr
        assert not target.exists()


if __name__ == "__main__":
    tap.main()
