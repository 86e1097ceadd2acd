"""Small models with subgraphs, sequences, functions and scatters, and the inputs of a few calls to each."""

import numpy as np

from tests.onnx.graphs import parsed

OWN = '<domain: "own", opset_import: ["": 18, "own": 1]>'


class Program:
    def __init__(self, text, *calls, opset=18, **weights):
        self.text, self.calls, self.opset, self.weights = text, calls, opset, weights

    def model(self):
        return parsed(self.text, self.opset, **self.weights)


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole(value):
    return np.array(value, np.int64)


def scatter(kind, reduction):
    index = [[0, -1, 2], [0, 3, 2], [0, 1, 1]] if kind == "Elements" else [[1], [-3], [0]]
    text = f"""(float[4, 3] x, float[3, 3] u) => (float[4, 3] y) {{
        y = Scatter{kind} <reduction = "{reduction}"> (x, index, u)
    }}"""
    return Program(text, [draw(4, 3), draw(3, 3)], [draw(4, 3, seed=1), draw(3, 3, seed=1)], index=whole(index))


PROGRAMS = {
    "a loop over the rows": Program(
        """(float[n, 3] x) => (float[3] h, float[n, 3] all) {
            shape = Shape <end = 1> (x)
            count = Squeeze(shape)
            h, all = Loop(count, , first) <body = step (int64 i, bool go, float[3] old) => (
                bool on, float[3] new, float[3] out
            ) {
                on = Identity(go)
                row = Gather(x, i)
                mixed = MatMul(old, w)
                sum = Add(mixed, row)
                new = Tanh(sum)
                half = Constant <value = float[3] {0.5, 0.5, 2.0}> ()
                out = Mul(new, half)
            }>
        }""",
        [draw(4, 3)],
        [draw(1, 3)],
        [draw(0, 3)],
        w=draw(3, 3),
        first=draw(3),
    ),
    "a loop until a value is large": Program(
        """(float[2] x, int64 most) => (float[2] y, int64[k] steps) {
            size = ReduceL1 <keepdims = 0> (x)
            start = Less(size, limit)
            y, steps = Loop(most, start, x) <body = step (int64 i, bool go, float[2] x) => (
                bool on, float[2] next, int64 step
            ) {
                next = Mul(x, factor)
                now = ReduceL1 <keepdims = 0> (next)
                on = Less(now, limit)
                step = Identity(i)
            }>
        }""",
        [np.float32([1, -2]), whole(9)],
        [np.float32([0.1, 0.2]), whole(3)],
        [np.float32([30, 0]), whole(3)],
        limit=np.float32(20),
        factor=np.float32([2, 1.5]),
    ),
    "loops in loops, which swap and grow what they carry": Program(
        """(float[1] x, float[1] z) => (float[k] a, float[m] b) {
            a, b = Loop(three, , x, z) <body = outer (int64 i, bool go, float[] p, float[] q) => (
                bool on, float[] r, float[] s
            ) {
                on = Identity(go)
                r = Identity(q)
                s = Loop(i, , p) <body = inner (int64 j, bool go2, float[] t) => (bool on2, float[] u) {
                    on2 = Identity(go2)
                    early = Less(j, one)
                    more = If(early) <
                        then_branch = a () => (float[] c) {c = Sin(q)},
                        else_branch = b () => (float[] d) {d = Mul(x, z)}
                    >
                    u = Concat <axis = 0> (t, more)
                }>
            }>
        }""",
        [draw(1), draw(1, seed=1)],
        three=whole(3),
        one=whole(1),
    ),
    "a loop that carries its own counter": Program(
        """(float[n] x) => (float[k] y) {
            length = Shape(x)
            start = Less(zero, length)
            last, y = Loop( , start, zero) <body = step (int64 i, bool[1] go, int64[1] at) => (
                bool[1] on, int64[1] end, float total
            ) {
                end = Add(at, two)
                part = Slice(x, at, end)
                total = ReduceSumSquare <keepdims = 0> (part)
                on = Less(end, length)
            }>
        }""",
        [draw(5)],
        [draw(2)],
        zero=whole([0]),
        two=whole([2]),
    ),
    "a scan with axes and directions": Program(
        """(float[2] s, float[2, n] x, float[n, 2] z) => (float[2] last, float[2, n] a, float[n, 2] b) {
            last, a, b = Scan <
                num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
                scan_output_axes = [1, 0], scan_output_directions = [0, 1],
                body = step (float[2] old, float[2] p, float[2] q) => (float[2] new, float[2] c, float[2] d) {
                    scaled = Mul(old, w)
                    new = Add(scaled, p)
                    c = Mul(new, q)
                    d = Sub(old, q)
                }
            > (s, x, z)
        }""",
        [draw(2), draw(2, 3), draw(3, 2)],
        [draw(2), draw(2, 1), draw(1, 2)],
        w=draw(2, seed=1),
    ),
    "sequences that share their start": Program(
        """(float[2] x) => (float[] p, float[] q, float[] r, float[] s, int64 length) {
            a = Neg(x)
            b = Exp(x)
            none = SequenceEmpty()
            start = SequenceInsert(none, x)
            left = SequenceInsert(start, a)
            right = SequenceInsert(start, b)
            middle = SequenceInsert(left, b, back)
            short = SequenceErase(middle, zero)
            p = ConcatFromSequence <axis = 0> (left)
            q = ConcatFromSequence <axis = -1, new_axis = 1> (right)
            r = ConcatFromSequence <axis = 0, new_axis = 1> (short)
            s = SequenceAt(start, back)
            length = SequenceLength(middle)
        }""",
        [draw(2)],
        back=whole(-1),
        zero=whole(0),
    ),
    "a split, mapped and joined": Program(
        """(float[2, n] x) => (float[2, n] y, float[n, 2] z) {
            parts = SplitToSequence <axis = 1> (x, two)
            mapped = SequenceMap(parts, w) <body = each (float[2, k] p, float[2, 2] m) => (float[2, k] q) {
                q = MatMul(m, p)
            }>
            y = ConcatFromSequence <axis = 1> (mapped)
            columns = SplitToSequence <axis = -1, keepdims = 0> (y)
            z = ConcatFromSequence <axis = 0, new_axis = 1> (columns)
        }""",
        [draw(2, 5)],
        [draw(2, 2)],
        two=whole(2),
        w=draw(2, 2),
    ),
    "sizes from a sequence": Program(
        """(float[n, m] x) => (float[m, n] y) {
            shape = Shape(x)
            sizes = SplitToSequence(shape)
            rows = SequenceAt(sizes, zero)
            rest = SequenceErase(sizes, zero)
            turned = SequenceInsert(rest, rows)
            new = ConcatFromSequence <axis = 0> (turned)
            y = Reshape(x, new)
        }""",
        [draw(2, 3)],
        [draw(4, 1)],
        zero=whole(0),
    ),
    "a sequence in and out": Program(
        """(seq(float[k]) xs, float[2] x) => (seq(float[k]) ys, float[k] all) {
            ys = Loop(two, , xs) <body = step (int64 i, bool go, seq(float[k]) old) => (bool on, seq(float[k]) new) {
                on = Identity(go)
                f = Cast <to = 1> (i)
                item = Mul(x, f)
                new = SequenceInsert(old, item)
            }>
            all = ConcatFromSequence <axis = 0> (ys)
        }""",
        [[draw(3), draw(1)], draw(2)],
        [[draw(1), draw(4)], draw(2, seed=1)],
        [[], draw(2)],
        two=whole(2),
    ),
    "a mapped sequence": Program(
        """(seq(float[k]) xs, seq(float[k]) zs) => (seq(float[k]) ys) {
            ys = SequenceMap(xs, zs) <body = each (float[k] x, float[k] z) => (float[k] y) {y = Mul(x, z)}>
        }""",
        [[draw(3), draw(1)], [draw(3, seed=1), draw(1, seed=1)]],
        [[draw(3, seed=2), draw(1, seed=2)], [draw(3), draw(1)]],
        [[draw(2)], [draw(2)]],
    ),
    "an optional in and out": Program(
        """(float[2] x, optional(float[2]) maybe) => (float[2] y, optional(float[2]) same) {
            has = OptionalHasElement(maybe)
            y = If(has) <
                then_branch = a () => (float[2] p) {m = OptionalGetElement(maybe) p = Mul(x, m)},
                else_branch = b () => (float[2] q) {q = Neg(x)}
            >
            same = Identity(maybe)
        }""",
        [draw(2), draw(2, seed=1)],
        [draw(2), None],
    ),
    "functions in functions, with references and defaults": Program(
        f"""(float[2, 3] x) => (float[2, 3] y, float[2, 3] z) {{
            a, b = own.Block <slope = 0.3> (x, w)
            y = own.Leak(a)
            z, unused = own.Block(b)
        }}
        {OWN} Block <slope> (x, bound) => (y, z) {{
            a = own.Leak <amount: float = @slope> (x)
            y = Clip(a, , bound)
            z = Elu <alpha: float = @slope> (a)
        }}
        {OWN} Leak <amount: float = 0.7> (x) => (y) {{y = LeakyRelu <alpha: float = @amount> (x)}}""",
        [draw(2, 3)],
        w=np.float32(0.2),
    ),
    "a function with a loop, called from a branch": Program(
        f"""(float[2] x, bool c) => (float[2] y) {{
            y = If(c) <
                then_branch = a () => (float[2] p) {{p = own.Power <times = 2> (x)}},
                else_branch = b () => (float[2] q) {{r = own.Power <times = 1> (w) q = Add(r, x)}}
            >
        }}
        {OWN} Power <times> (base) => (y) {{
            n = Constant <value_int: int = @times> ()
            y = Loop(n, , base) <body = step (int64 i, bool go, float[2] old) => (bool on, float[2] new) {{
                on = Identity(go)
                new = Mul(old, base)
            }}>
        }}""",
        [draw(2), np.array(False)],
        [draw(2), np.array(True)],
        w=draw(2, seed=1),
    ),
    "a batch norm for each element": Program(
        "(float[n, 2, 3] x) => (float[n, 2, 3] y) {y = BatchNormalization <spatial = 0> (x, g, b, m, v)}",
        [draw(4, 2, 3)],
        opset=7,
        **{name: np.abs(draw(2, 3, seed=i)) for i, name in enumerate("gbmv")},
    ),
    "reversed sequences": Program(
        """(float[3, 4, 2] x, int64[3] lengths) => (float[3, 4, 2] y) {
            y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths)
        }""",
        [draw(3, 4, 2), whole([4, 1, 2])],
    ),
    **{
        f"Scatter{kind} by {reduction}": scatter(kind, reduction)
        for kind in ("Elements", "ND")
        for reduction in ("add", "mul", "max", "min")
    },
}
