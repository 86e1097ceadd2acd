"""What load_onnx refuses, and external data."""

import itertools
import os
import re
import time

import numpy as np

import briki
from briki.errors import ArgumentError, FormatError, MissingFileError, WrongTypeError
from tests.io.files import ROOT, scratch
from tests.onnx.graphs import loaded, parsed, tensor
from tests.support import tap

SCALED = "(float[2] x) => (float[2] y) {y = Mul(x, w)}"
WEIGHT = np.float32([2, 3])
BRANCHES = "then_branch = t () => (float[2] u) {u = Neg(a)}, else_branch = f () => (float[2] v) {v = Abs(x)}"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + 64 * b"0" + b"\nsize 102400\n"


def field(number, content):
    """A length-delimited field of the wire format."""
    length, prefix = len(content), b""
    while length > 127:
        prefix, length = prefix + bytes([length & 127 | 128]), length >> 7
    return bytes([number << 3 | 2]) + prefix + bytes([length]) + content


def test_everything_missing_is_listed_at_once():
    text = """(float[1, 1, 4, 4] x, uint64[2] q, bool c) => (float[] y) {
        m = ReduceMax<keepdims = 2>(x)
        a = Det(m)
        b = Relu<glow = 1>(a)
        d = Pad<mode = "mirror">(b)
        e = acme.Warp(d)
        y = If(c) <then_branch = t () => (float[] u) {u = Glow(e)}, else_branch = f () => (float[] v) {v = Det(e)}>
    }"""
    words = [
        "Det",
        "Relu with the attribute glow",
        "Pad with mode=mirror",
        "acme.Warp",
        "operator Glow",
        "uint64",
        "opset 99",
    ]
    with tap.raises(briki.Unsupported, "keepdims=2", *words):
        loaded(text, 99)


def test_the_manual_lists_exactly_the_operators_that_load():
    def is_known(name):
        try:
            loaded(f"(float[2] x) => (float[2] y) {{y = {name}(x)}}")
        except briki.Error as error:
            return f"the operator {name}" not in str(error)
        return True

    table = (ROOT / "docs/onnx.md").read_text().split("| kind | operators |")[1].split("\n\n")[0]
    names = {schema.name for schema in tap.peer("onnx").defs.get_all_schemas() if not schema.domain}
    listed = set(re.findall(r"[A-Z]\w+", table))
    difference = set(filter(is_known, names | listed)) ^ listed
    assert not difference, difference


@tap.each(
    {
        "an unknown value": ("{y = Relu(z)}", "Relu", '"z"'),
        "a cycle": ("{b = Neg(a) a = Relu(y) y = Abs(a)}", "cycle", 'Abs node "y"'),
        "a node that reads itself": ("{y = Add(x, y)}", "cycle", 'Add node "y"'),
        "a cycle through a branch": (f"{{a = Neg(y) y = If(x) <{BRANCHES}>}}", "cycle", "If"),
        "a name given twice": ("{y = Relu(x) y = Abs(x)}", "two values", '"y"'),
        "no output": ("{z = Relu(x)}", 'output "y"'),
        "too many inputs": ("{y = Relu(x, x)}", "2 inputs"),
        "too few inputs": ("{y = Conv(x)}", "lacks input 1"),
        "an attribute of the wrong type": ("{y = Elu<alpha = 1>(x)}", "alpha", "float"),
    }
)
def test_a_malformed_graph(case):
    with tap.raises(FormatError, *case[1:]):
        loaded(f"(float[2] x) => (float[2] y) {case[0]}")


def test_nodes_in_any_order():
    nodes = [
        "a = Neg(x)",
        "b = Mul(a, a)",
        "c = Greater(x, a)",
        """y = If(c) <
            then_branch = t () => (float y) {y = Add(u, b) u = Neg(a)},
            else_branch = f () => (float w) {w = If(c) <
                then_branch = t () => (float x) {}, else_branch = f () => (float late) {}
            >}
        >""",
        "late = Add(b, b)",
    ]
    for order in itertools.permutations(nodes):
        model = loaded(f"(float x) => (float y) {{{' '.join(order)}}}")
        assert (model(tensor(3.0)).item(), model(tensor(-3.0)).item()) == (12, 18), order


def test_a_weight_that_claims_more_than_it_holds():
    model = parsed(SCALED, w=WEIGHT)
    model.graph.initializer[0].dims[0] = 2**40
    with tap.raises(FormatError, '"w"', f"needs {2**42} bytes, but has 8"):
        briki.load_onnx(model.SerializeToString())


def test_every_truncation():
    whole = parsed(SCALED, w=WEIGHT).SerializeToString()
    for length in range(1, len(whole)):
        with tap.raises(FormatError, "truncated"):
            briki.load_onnx(whole[:length])


@tap.each(
    {
        "an empty file": (b"", "empty"),
        "a Git LFS pointer": (LFS_POINTER, "Git LFS"),
        "a web page": (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        "a zip file": (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        "safetensors": (b"\x02" + bytes(7) + b"{}", "not an ONNX model"),
        "noise": (np.random.default_rng(0).bytes(1000), "not an ONNX model"),
        "too many messages": (field(7, 2_000_000 * field(1, b"")), "limit of 2000000 messages"),
        "too many fields": (16_000_001 * b"\x08\x01", "limit of 16000000 fields"),
    }
)
def test_a_file_that_is_no_model(case):
    with scratch("model.onnx") as path:
        path.write_bytes(case[0])
        with tap.raises(FormatError, str(path), case[1]):
            briki.load_onnx(path)


def test_an_oversized_file_is_not_read():
    with scratch("model.onnx") as path:
        path.write_bytes(b"\x08\x08")
        os.truncate(path, 2**40)
        with tap.raises(FormatError, "2 GiB"):
            briki.load_onnx(path)


def test_deep_nesting():
    graph = b""
    for _ in range(5000):
        graph = field(1, field(5, field(6, graph)))
    with tap.raises(FormatError, "limit of 64"):
        briki.load_onnx(field(7, graph))


def chain(length, step=1):
    names = [b"v%d" % i for i in range(length + 1)]
    links = list(itertools.pairwise(names))[::step]
    nodes = b"".join(field(1, field(1, a) + field(2, b) + field(4, b"Neg")) for a, b in links)
    ports = field(11, field(1, names[0])) + field(12, field(1, names[-1]))
    return field(7, nodes + ports) + field(8, b"\x10\x12")


def test_the_limit_on_nodes():
    began = time.process_time()
    model = briki.load_onnx(chain(200_000, step=-1), "reference")
    with tap.raises(FormatError, "limit of 200000 nodes"):
        briki.load_onnx(chain(200_001))
    assert time.process_time() - began < 30, "loading is not linear in the nodes"
    tap.equal(model(briki.tensor([1.0], device="reference")), [1])


def test_the_limit_on_repeated_weights():
    copies = " ".join(f"w{i} = Identity(w)" for i in range(65))
    with tap.raises(FormatError, '"w64"', "limit of 256 MiB"):
        loaded(f"() => (float[] y) {{{copies} y = Neg(w0)}}", w=np.zeros(2**19))


def test_what_is_no_file():
    with scratch("model.onnx") as path:
        with tap.raises(MissingFileError, str(path)):
            briki.load_onnx(path)
        with tap.raises(briki.Error, str(path.parent)):
            briki.load_onnx(path.parent)
    with tap.raises(WrongTypeError, "path or bytes"):
        briki.load_onnx(3)


def with_external_data(path, location, **entries):
    model = parsed(SCALED, w=WEIGHT)
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def check_weight(path):
    tap.equal(briki.load_onnx(path, tap.DEVICE)(tensor([1.0, 10.0])), [2, 30])


def test_external_data_as_onnx_writes_it():
    with scratch("model.onnx") as path:
        model = parsed(SCALED, unused=np.ones(5), w=WEIGHT)
        tap.peer("onnx").save(model, path, save_as_external_data=True, location="data", size_threshold=0)
        check_weight(path)
        with tap.raises(ArgumentError, "from its path"):
            briki.load_onnx(path.read_bytes())


def naming_the_same_bytes(path, count):
    """Each weight is nearly all of one file of 4 MiB, under a path and at an offset of its own."""
    model = parsed(f"() => (float[] y) {{y = Add(w0, w{count - 1})}}")
    path.with_name("data").write_bytes(np.ones(2**20, np.float32).tobytes())
    for i in range(count):
        os.link(path.with_name("data"), path.with_name(f"data{i}"))
        weight = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[2**20 - count], data_location=1)
        weight.external_data.add(key="location", value=f"data{i}")
        weight.external_data.add(key="offset", value=str(4 * i))
    path.write_bytes(model.SerializeToString())
    return path


def test_the_limit_on_shared_external_data():
    with scratch("model.onnx") as path:
        assert briki.load_onnx(naming_the_same_bytes(path, 20))().min().item() == 2
    with scratch("model.onnx") as path, tap.raises(FormatError, '"w20"', "same bytes", "limit of 4 times"):
        briki.load_onnx(naming_the_same_bytes(path, 500))


def test_external_data_in_a_download_cache():
    with scratch("blobs") as blobs:
        with_external_data(blobs / "1", "model.data")
        (blobs / "2").write_bytes(WEIGHT.tobytes())
        (snapshot := blobs.with_name("snapshot")).mkdir()
        (snapshot / "model.onnx").symlink_to("../blobs/1")
        (snapshot / "model.data").symlink_to("../blobs/2")
        check_weight(snapshot / "model.onnx")


@tap.each(["../model-secret", "{secret}", "inner/../../model-secret", "link", "up/model-secret"])
def test_external_data_outside_the_folder(location):
    with scratch("model-secret") as secret:
        secret.write_bytes(WEIGHT.tobytes())
        path = with_external_data(secret.parent / "model/model.onnx", location.format(secret=secret))
        path.with_name("inner").mkdir()
        path.with_name("link").symlink_to(secret)
        path.with_name("up").symlink_to("..")
        with tap.raises(FormatError, "outside the model's folder"):
            briki.load_onnx(path)


@tap.each(
    {
        "missing": (None, {}, "cannot find"),
        "short": (bytes(7), {}, "truncated"),
        "a Git LFS pointer": (LFS_POINTER, {}, "Git LFS"),
        "past the end": (bytes(8), {"offset": 10**17}, "truncated"),
        "before the start": (bytes(8), {"offset": -1}, "offset"),
        "of another length": (bytes(16), {"length": 16}, "needs 8 bytes"),
    }
)
def test_bad_external_data(case):
    content, entries, words = case
    with scratch("model.onnx") as path:
        if content:
            path.with_name("data").write_bytes(content)
        with tap.raises(briki.Error, str(path), '"w"', words):
            briki.load_onnx(with_external_data(path, "data", **entries))


if __name__ == "__main__":
    tap.main()
