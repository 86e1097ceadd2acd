"""Checkpoints in several files, with an index as Hugging Face's libraries write it."""

import contextlib
import json

import briki
from tests.io.files import entry, legacy, safetensors_bytes, scratch, tensor_pickle
from tests.support import tap

HOMES = {"b": "2.safetensors", "a": "1.safetensors", "c": "3.bin", "z": "4.safetensors"}


@contextlib.contextmanager
def sharded(homes=HOMES, encoding="utf-8"):
    with scratch("model.safetensors.index.json") as path:
        briki.save({"a": briki.tensor([1.0]), "b": briki.tensor([-1.0])}, path.with_name("1.safetensors"))
        briki.save({"b": briki.tensor([2.0])}, path.with_name("2.safetensors"))
        path.with_name("3.bin").write_bytes(legacy(b"}U\1c" + tensor_pickle(1, 0, (1,), (1,)) + b"s", [3]))
        path.with_name("4.safetensors").write_bytes(safetensors_bytes({"z": entry((1,), (0, 8), "C64")}, bytes(8)))
        path.write_text(json.dumps({"metadata": {"total_size": 20}, "weight_map": homes}, indent=2), encoding)
        yield path


@tap.each(["utf-8", "utf-8-sig"])
def test_the_index_gives_the_order_and_each_tensors_shard(encoding):
    with sharded(encoding=encoding) as path:
        loaded = briki.load(path, tap.DEVICE)
        assert briki.load(path, "meta")["c"].shape == (1,)
    assert [(name, each.tolist()) for name, each in loaded.items()] == [("b", [2]), ("a", [1]), ("c", [3]), ("z", [0j])]


FAULTS = {
    'lacks "d"': {"d": "1.safetensors"},
    "beside the index": {"a": "../1.safetensors"},
    "not a JSON object": [],
    'two shards have "b"': {"a": "1.safetensors", "x": "2.safetensors"},
    "a JSON document": {"a": "model.safetensors.index.json"},
}


@tap.each(list(FAULTS))
def test_a_faulty_index(words):
    with sharded(FAULTS[words]) as path, tap.raises(briki.errors.FormatError, str(path), words):
        briki.load(path)


def test_a_shard_that_is_cut_or_missing_is_named():
    with sharded() as path:
        shard = path.with_name("2.safetensors")
        shard.write_bytes(shard.read_bytes()[:-1])
        with tap.raises(briki.errors.FormatError, str(shard), "truncated"):
            briki.load(path)
        shard.unlink()
        with tap.raises(FileNotFoundError, str(shard)):
            briki.load(path)


if __name__ == "__main__":
    tap.main()
