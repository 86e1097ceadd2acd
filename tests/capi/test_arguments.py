"""Spoils a good call of every op, one argument at a time. Each such call works, or names the op and changes nothing."""

import math
import re

import briki
from briki._call import call_outputs
from scripts.list_ops import TYPES, records, working_sample
from tests.support import tap

OPS = {op["name"]: op for op in records()}
HUGE = [2**44, 2**62, 2**63 - 1]  # no machine has the memory for any of these
INTEGERS = [-(2**63), -99, -1, 0, 99, *HUGE]
BAD_VALUES = {
    "int": INTEGERS,
    "ints": [*INTEGERS, (), (1,) * 9, (2**32,) * 2, (2**62,) * 4, (-1, -1), (0, 2**62, 2**62)],
    "float": [-math.inf, -1.0, 0.0, 1e300, math.inf, math.nan],
    "floats": [-math.inf, -1.0, 0.0, 1e300, math.inf, math.nan, (), (1.0,) * 9],
}
SHAPES = [(), (0,), (3,), (1, 3), (2, 0, 2), (0, 2, 2, 2), (2, 0, 2, 2), (2, 2, 2, 0), (3, 3, 3, 3), (1,) * 8]


def is_only_costly(name, value):
    """Valid, but it would take for ever, or all of a large machine's memory."""
    return (name == "n_power_iterations" and value in HUGE) or (name == "pad" and value == (2**32,) * 2)


class Call:
    def __init__(self, op):
        (self.specs, self.attrs), self.dtype = working_sample(op)
        self.name, self.outputs = op["name"], int(bool(op["outputs"]))

    def inputs(self):
        return [
            None if shape is None else briki.ones(shape, dtype=fixed or self.dtype, device=tap.DEVICE)
            for shape, fixed in self.specs
        ]

    def replacing(self, position, value):
        return [value if at == position else each for at, each in enumerate(self.inputs())]

    def error(self, inputs=None, **changes):
        """The message, or None if the call works."""
        inputs = self.inputs() if inputs is None else inputs
        try:
            for result in call_outputs(self.name, self.outputs, *inputs, **{**self.attrs, **changes}):
                if result.numel() < 10**6:  # a view may be vast
                    result.tolist()
        except briki.Error as error:
            what = f"{error}, with {changes}"
            if asked := re.search(r"out of memory.*?(\d+) bytes", what):  # a machine that had them would fill up
                assert int(asked[1]) >= min(HUGE), f"the size was checked too late: {what}"
            assert self.name in str(error) or tap.DEVICE.startswith("cuda"), what  # a GPU reports faults later
            for each in filter(briki.is_tensor, inputs):
                assert (tap.as_array(each) == 1).all(), what
            return str(error)
        return None


@tap.each(OPS)
def test_attributes(op):
    call = Call(op)
    assert call.error() is None
    assert "colour" in call.error(colour=1)
    for attr in op["attrs"]:
        name = attr["name"]
        assert "wrong" in (message := call.error(**{name: "wrong"})) or name in message, message
        for value in BAD_VALUES.get(attr["type"], [-1, 99]):
            if not is_only_costly(name, value):
                message = call.error(**{name: value})
                assert message or attr["type"] in (*BAD_VALUES, "flag"), f"{name}={value} passed"
                assert message or name != "dim" or value in (-1, 0, ()), f"the axis {value} passed"


@tap.each({name: op for name, op in OPS.items() if op["inputs"]})
def test_inputs(op):
    call = Call(op)
    shapes = SHAPES[:-1] if call.dtype.is_complex else SHAPES  # it has an axis less
    assert call.error([]) and ("..." in op["inputs"] or call.error(call.inputs() * 9))
    for position, (shape, fixed) in enumerate(call.specs):
        others = [briki.ones(each, dtype=fixed or call.dtype, device=tap.DEVICE) for each in shapes]
        others += [briki.ones(shape, dtype=each, device=tap.DEVICE) for each in TYPES.values() if shape is not None]
        for other in (*others, None, 1, 1.0):
            call.error(call.replacing(position, other))
        if shape and sum(bool(each) for each, _ in call.specs) > 1 and op["name"] != "copy":
            elsewhere = call.inputs()[position].to("cpu" if tap.DEVICE == "reference" else "reference")
            assert "reference" in (call.error(call.replacing(position, elsewhere)) or ""), f"input {position} moved"
    for shape in shapes:
        call.error([briki.ones(shape, dtype=fixed or call.dtype, device=tap.DEVICE) for _, fixed in call.specs])


def test_padding_checks_the_whole_size_before_its_first_axis():
    with tap.raises(briki.Error, "overflows"):
        briki.nn.functional.pad(briki.ones(1, 2, 2, device=tap.DEVICE), (2**32,) * 4, mode="replicate")


def test_indexing_checks_shapes_before_values():
    """Else a GPU would raise the bad index as well, from some later call."""
    beyond = briki.full((2, 2), 5, device=tap.DEVICE)
    deep, flat, empty, values = (briki.ones(shape, device=tap.DEVICE) for shape in ((1,) * 8, (1, 3), (1, 0), (4,)))
    with tap.raises(briki.Error, "more than 8 axes"):
        deep[beyond]
    with tap.raises(briki.Error, "does not broadcast"):
        flat[beyond] = values
    with tap.raises(briki.Error, "do not broadcast"):
        flat[beyond, values.long()]
    with tap.raises(briki.Error, "is empty"):
        empty[beyond, beyond]
    assert flat.tolist() == [[1, 1, 1]]


if __name__ == "__main__":
    tap.main()
