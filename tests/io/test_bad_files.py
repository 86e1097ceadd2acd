"""A damaged, foreign or oversized file gets an error that names it and says what is wrong."""

import gzip
import io
import json
import os

import numpy as np

import briki
from tests.io.files import entry, refused, safetensors_bytes, scratch
from tests.support import tap


def good_file():
    stream = io.BytesIO()
    briki.save({"model": {"weight": briki.ones(10, 10)}, "epoch": 3}, stream)
    return stream.getvalue()


FOREIGN = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 46807446\n",
    "HTML": b"<!DOCTYPE html><html><body>Not found</body></html>",
    "JSON": b'{"architecture": "resnet18"}',
    "gzip": gzip.compress(b"weights"),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(100),
    "ONNX": b"\x08\x07\x12\x07pytorch" + bytes(100),
    "not a safetensors file": bytes(range(100, 200)),
    "only 3 bytes": b"abc",
}


@tap.each(list(FOREIGN))
def test_foreign(kind):
    refused(FOREIGN[kind], kind)


def test_a_file_that_lacks_its_last_100_bytes():
    refused(good_file()[:-100], "truncated", "100 bytes")


def test_a_file_cut_anywhere():
    whole = good_file()
    for length in range(1, len(whole), 7):
        refused(whole[:length], "truncated")


DAMAGED = {
    "not valid JSON": (b'{"a": ', b""),
    "at byte 2": (b"{}x", b""),
    "twice": (b'{"a": %s, "a": %s}' % ((json.dumps(entry((0,), (0, 0))).encode(),) * 2), b""),
    "UTF-8": (b'{"\xff": 1}', b""),
    "NUL": ({"a\0b": entry()}, bytes(4)),
    "JSON, at byte 8": ({"\ud800": entry()}, bytes(4)),
    '"count" is not a string': ({"__metadata__": {"count": 2**70}}, b""),
    "valid dtype, shape": ({"a": entry((2**70,))}, bytes(4)),
    "lacks a valid": ({"a": [1]}, b""),
    "shape": ({"a": entry((-1,))}, bytes(4)),
    "data_offsets": ({"a": entry(offsets=(0, 4.5))}, bytes(4)),
    "takes 8 bytes": ({"a": entry((2,))}, bytes(4)),
    "overflows": ({"a": entry((2**32, 2**32, 0), (0, 0))}, b""),
    "overlap": ({"a": entry(), "b": entry()}, bytes(8)),
    "gap": ({"a": entry(offsets=(4, 8))}, bytes(8)),
    "3 stray bytes": ({"a": entry()}, bytes(7)),
    "truncated": ({"a": entry((2**40,), (0, 2**42))}, bytes(4)),
    "not a string": ({"__metadata__": {"epoch": 3}}, b""),
    "not a JSON object": ({"__metadata__": ["a"]}, b""),
    "limit of 16": (b'{"a":' + b"[" * 100_000, b""),
    "limit of 4000000 values": (b'{"a":[' + b"0," * 4_000_000 + b"0]}", b""),
}


@tap.each(list(DAMAGED))
def test_damaged(words):
    refused(safetensors_bytes(*DAMAGED[words]), words)


def test_an_oversized_header_is_not_read():
    refused((2**60).to_bytes(8, "little") + b"{}", "limit of 100000000")


STRUCTURES = {
    "cut": "{",
    "deep": "[" * 100_000,
    "no tensor": '{"tensor": "gone"}',
    "unknown": '{"code": 1}',
    "no pairs": '{"dict": 1}',
    "endless": '{"with_objects": [0, [["list", "a", null, null, {"object": 1}], '
    '["object", "builtins.range", {"tuple": [1000000000000000]}, null, []]]]}',
    "objects": '{"array": ["a", "O", [1]]}',
}


@tap.each(STRUCTURES)
def test_a_damaged_structure(text):
    refused(safetensors_bytes({"__metadata__": {"briki.structure": text}, "a": entry()}, bytes(4)), "structure")


def test_what_a_later_release_may_read():
    refused(safetensors_bytes({"__metadata__": {"briki.format": "2"}}), "format 2", "newer", kind=briki.Unsupported)


@tap.each([0x280, 0x580, 0x227B, 0x8B1F])
def test_a_header_whose_length_looks_like_another_format(length):
    content = safetensors_bytes(json.dumps({"a": entry()}).encode().ljust(length), np.float32(2).tobytes())
    assert briki.load(io.BytesIO(content))["a"].item() == 2


def test_paths_that_are_not_files():
    with scratch() as path:
        for kind in (FileNotFoundError, briki.Error):
            with tap.raises(kind, str(path), "No such file"):
                briki.load(path)
        with tap.raises(OSError, str(path.parent), "folder"):
            briki.load(path.parent)
        os.mkfifo(path)
        with tap.raises(OSError, "not a regular file"):
            briki.load(path)
    with tap.raises(TypeError, "path"):
        briki.load(3)


if __name__ == "__main__":
    tap.main()
