"""Convolutions, poolings and resizings with seeded random attributes, against ONNX Runtime."""

import numpy as np

import briki
from tests.onnx.graphs import listed, loaded, parsed, tensor
from tests.onnx.networks import draw, onnx_runtime
from tests.support import tap
from tests.support.table import SEEDS


def check(kind, x, attributes, opset=18, outputs="y", **weights):
    words = (f'{k} = "{v}"' if isinstance(v, str) else f"{k} = {np.array(v).tolist()}" for k, v in attributes.items())
    inputs = ", ".join(["x", *('""' if value is None else name for name, value in weights.items())])
    ports = "float[] y" + ", int64[] i" * ("i" in outputs)
    text = f"(float[] x) => ({ports}) {{{outputs} = {kind}<{', '.join(words)}>({inputs})}}"
    weights = {name: value for name, value in weights.items() if value is not None}
    data = parsed(text, opset, **weights).SerializeToString()
    for got, wanted in zip(listed(briki.load_onnx(data, tap.DEVICE)(tensor(x))), onnx_runtime(data)(x), strict=True):
        tap.close(got, wanted, 2e-5, f"{text} on {x.shape} with {weights.get('scales', '')}", 0.1)


def draw_window(random, dilated=True):
    """An input of six channels, and attributes."""
    dims = random.integers(1, 4)
    size = random.integers(1, 5, dims)
    attributes = {"kernel_shape": size, "strides": random.integers(1, size + 1)}
    if random.random() < 0.3:
        attributes["auto_pad"] = str(random.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
    else:
        attributes["pads"] = random.integers(0, np.tile(size, 2))
        attributes["strides"] = random.integers(1, 4, dims)
        attributes |= {"dilations": random.integers(1, 3, dims)} if dilated else {}
    return draw(2, 6, *random.integers(7, 12, dims)), attributes


@tap.each(SEEDS)
def test_conv(seed):
    x, attributes = draw_window(random := np.random.default_rng(seed))
    group = random.choice([1, 2, 6])
    check("Conv", x, {**attributes, "group": group}, w=draw(12, 6 // group, *attributes["kernel_shape"]), b=draw(12))


@tap.each(SEEDS)
def test_conv_transpose(seed):
    x, attributes = draw_window(random := np.random.default_rng(seed))
    attributes |= {"group": random.choice([1, 3])}
    if "pads" in attributes:
        attributes["output_padding"] = random.integers(attributes["strides"])
    check("ConvTranspose", x, attributes, w=draw(6, 2, *attributes["kernel_shape"]))


@tap.each(SEEDS)
def test_max_pool(seed):
    x, attributes = draw_window(np.random.default_rng(seed))
    check("MaxPool", x, {**attributes, "ceil_mode": seed % 2 * ("pads" in attributes)}, outputs="y, i")


@tap.each(SEEDS)
def test_average_pool(seed):
    x, attributes = draw_window(np.random.default_rng(seed), dilated=False)
    # With both, ONNX Runtime also counts what lies beyond the padding.
    attributes |= {"count_include_pad": seed % 2, "ceil_mode": int(seed % 4 == 0 and "pads" in attributes)}
    check("AveragePool", x, attributes)


@tap.each(SEEDS)
def test_resize(seed):
    random = np.random.default_rng(seed)
    x = draw(2, 3, *random.integers(4, 12, 2))
    choices = {
        "mode": ["nearest", "linear", "cubic"],
        "coordinate_transformation_mode": ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"],
        "nearest_mode": ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    }
    attributes = {name: str(random.choice(words)) for name, words in choices.items()}
    if seed % 2:
        check("Resize", x, attributes, roi=None, none=None, sizes=np.array([2, 3, *random.integers(1, 20, 2)]))
    else:
        check("Resize", x, attributes, roi=None, scales=np.float32([1, 1, *random.choice([0.5, 0.7, 1.5, 2, 3], 2)]))


@tap.each([("linear", "floor"), *(("nearest", way) for way in ("round_prefer_floor", "round_prefer_ceil", "ceil"))])
def test_tf_half_pixel_leaves_other_axes_alone(case):
    attributes = {"mode": case[0], "nearest_mode": case[1], "coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    for scales in ([1, 1, 2, 2], [1, 1, 1, 1.5]):
        check("Resize", draw(2, 3, 4, 6), attributes, 11, roi=np.float32([]), scales=np.float32(scales))


def antialiased(x, mode, *sizes):
    text = f'(float[] x) => (float[] y) {{y = Resize<mode = "{mode}", antialias = 1>(x, "", "", sizes)}}'
    return loaded(text, sizes=np.array(sizes))(tensor(x)).cpu().numpy()


@tap.each({"linear": ("linear", 2), "cubic": ("cubic", 4)})
def test_antialiasing_keeps_a_nan_in_its_windows(case):
    x = np.ones((1, 1, 40, 40), np.float32)
    x[0, 0, 20, 20] = np.nan
    y = antialiased(x, case[0], 1, 1, 10, 10)
    assert np.isnan(y).sum() == case[1] ** 2
    np.testing.assert_allclose(y[~np.isnan(y)], 1, rtol=1e-6)


def test_antialiasing_a_long_axis():
    y = antialiased(np.arange(10**6, dtype=np.float32), "linear", 10**6 // 2)  # a dense filter would take 4 TB
    np.testing.assert_allclose(y[1:-1], 2 * np.arange(1, len(y) - 1) + 0.5, rtol=1e-6)


def test_max_unpool_to_an_odd_size():
    attributes, indices = {"kernel_shape": [2, 2], "strides": [2, 2]}, np.array([[[[0, 7], [16, 13]]]])
    check("MaxUnpool", draw(1, 1, 2, 2), attributes, indices=indices, shape=np.array([1, 1, 5, 5]))


@tap.each([(padding, corners) for padding in ("zeros", "border", "reflection") for corners in (0, 1)])
def test_grid_sample(case):
    for mode in ("bilinear", "nearest"):
        attributes = {"mode": mode, "padding_mode": case[0], "align_corners": case[1]}
        check("GridSample", draw(2, 3, 5, 7), attributes, grid=2 * draw(2, 9, 4, 2))


@tap.each([(mode, opset) for mode in ("nearest", "linear") for opset in (7, 9, 10)])
def test_resize_in_old_opsets(case):
    mode, opset = case
    scales = np.float32([1, 1, 2, 2.5 if opset < 10 else 0.6])
    attributes, weights = ({"scales": scales}, {}) if opset == 7 else ({}, {"scales": scales})
    check("Upsample" if opset < 10 else "Resize", draw(1, 2, 5, 7), {"mode": mode, **attributes}, opset, **weights)


if __name__ == "__main__":
    tap.main()
