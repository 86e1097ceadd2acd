"""What the suites of this folder share."""

import contextlib
import io
import json
import pickle
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import briki
from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
DTYPES = "float32 float64 bfloat16 float16 int64 int32 int16 int8 uint16 uint8 bool".split()
FORMATS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}


@contextlib.contextmanager
def scratch(name="weights.safetensors"):
    """A path in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


def saved(value, **options):
    """As PyTorch writes it."""
    stream = io.BytesIO()
    tap.peer("torch").save(value, stream, **options)
    return stream.getvalue()


def opened(content):
    return briki.load(io.BytesIO(content), tap.DEVICE)


def saved_again(value):
    stream = io.BytesIO()
    briki.save(value, stream)
    return opened(stream.getvalue())


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def archive(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as file:
        for name, content in members.items():
            file.writestr(f"archive/{name}", content)
    return stream.getvalue()


def tensor_pickle(count, offset, shape, strides, module=b"torch"):
    """One float tensor on the storage "0", as Python 2 wrote it."""

    def value(item):
        return pickle.dumps(item, 2)[2:-1]

    stored = b"(U\7storagec%s\nFloatStorage\nU\1%sU\6cuda:0%sNtQ" % (module, b"0", value(count))
    return b"ctorch._utils\n_rebuild_tensor\n(" + stored + value(offset) + value(shape) + value(strides) + b"tR"


def legacy(body, *storages):
    start = b"".join(pickle.dumps(item, 2) for item in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    keys = pickle.dumps([str(key) for key in range(len(storages))], 2)
    data = b"".join(len(each).to_bytes(8, "little") + np.array(each, "<f4").tobytes() for each in storages)
    return start + b"\x80\2" + body + b"." + keys + data


def tar(body, storage, *geometry):
    """PyTorch's first format. The tensor "3" views the window "2", which is the storage without its first value."""

    def pickles(*items):
        return b"".join(pickle.dumps(item, 2) for item in items)

    values = struct.pack(f"<q{len(storage)}f", len(storage), *storage)
    members = {
        "pickle": b"\x80\2" + body + b".",
        "tensors": pickles(1, (3, 2, None)) + struct.pack(f"<{len(geometry)}q", *geometry),
        "storages": pickles(1)
        + b"K\1U\3cpuctorch\nFloatStorage\n\x87."
        + values
        + pickles([(2, 1, 1, len(storage) - 1)]),
    }
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as file:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 0.5  # a fraction needs a header of its own
            file.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def same(got, expected, where="the value"):
    """Equal in kind, order and every value. `expected` may hold PyTorch's tensors in place of Briki's."""
    assert type(got).__name__ == type(expected).__name__, f"{where}: {type(got)}, expected {type(expected)}"
    if isinstance(got, (briki.Tensor, np.ndarray)):
        assert str(got.dtype).split(".")[-1] == str(expected.dtype).split(".")[-1], f"{where}: {got.dtype}"
        assert getattr(got, "requires_grad", None) == getattr(expected, "requires_grad", None), where
        tap.equal(got, expected, where)
    elif isinstance(got, dict):
        assert list(got) == list(expected), f"{where}: {list(got)}, expected {list(expected)}"
        for key in got:
            same(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(got, (list, tuple)):
        assert len(got) == len(expected), where
        for index, pair in enumerate(zip(got, expected)):
            same(*pair, f"{where}[{index}]")
    else:
        assert repr(got).replace("briki", "torch") == repr(expected).replace("briki", "torch"), f"{where}: {got!r}"


def refused(content, *words, kind=briki.errors.FormatError):
    with scratch("model.bin") as path:
        path.write_bytes(content)
        with tap.raises(kind, str(path), *words):
            briki.load(path)
