// A recording holds plain numbers where the pass computed with sizes. One that differs between recordings is matched,
// in all of them, with an extent of an earlier value or with simple arithmetic on extents.
#include "core/onnx/export/writer.h"

Size same_size(int64_t value) {
    Size size;
    for (int i = 0; i < MAX_RECORDINGS; i++)
        size.in[i] = value;
    return size;
}

Size value_extent(const Writer *writer, int value, int axis) {
    Size size = {0};
    for (int i = 0; i < writer->recording_count; i++)
        size.in[i] = writer->recordings[i]->values.items[value].spec.shape[axis];
    return size;
}

Size input_extent(const Writer *writer, int position, int axis) {
    return value_extent(writer, writer->call->inputs[position], axis);
}
Size output_extent(const Writer *writer, int position, int axis) {
    return value_extent(writer, writer->call->outputs[position], axis);
}

Size attr_size(const Writer *writer, const char *name, int index) {
    Size size = {0};
    for (int i = 0; i < writer->recording_count; i++) {
        const Attr *attr = attr_find(writer->recordings[i]->calls.items[writer->position].attrs, name);
        size.in[i] = attr->ints[attr->count == 1 ? 0 : index];
    }
    return size;
}

bool sizes_agree(const Writer *writer, Size a, Size b) {
    return memcmp(a.in, b.in, (size_t)writer->recording_count * sizeof(int64_t)) == 0;
}
bool size_varies(const Writer *writer, Size size) { return !sizes_agree(writer, size, same_size(size.in[0])); }

typedef struct {
    int value, axis;
    Size size;
} Extent;

enum { MOST_EXTENTS = 64 };
// Recordings on either side of a multiple of this show which way a division by any of its factors rounds.
enum { ROUND_SIZE = 192 };

// The distinct extents that vary, each where it first appears in the graph. Gives their number.
static int list_extents(const Writer *writer, Extent extents[MOST_EXTENTS]) {
    const Recording *recording = writer->recordings[0];
    int count = 0;
    for (int value = 0; value < recording->values.count; value++)
        for (int axis = 0; writer->names[value] && axis < recording->values.items[value].spec.rank; axis++) {
            const Size size = value_extent(writer, value, axis);
            bool fresh = count < MOST_EXTENTS && size_varies(writer, size);
            for (int i = 0; fresh && i < count; i++)
                fresh = !sizes_agree(writer, size, extents[i].size);
            if (fresh)
                extents[count++] = (Extent){value, axis, size};
        }
    return count;
}

static Name add_extent(Writer *writer, const Extent *extent) {
    Name shape = NODE(writer, "Shape", writer->names[extent->value]);
    return NODE(writer, "Gather", shape, INTS(writer, extent->axis));
}

// Whether size = base * factor + shift in every recording. Two recordings would fit any line, so they get no shift.
static bool fits_line(const Writer *writer, const Size *size, const Size *base, int64_t *factor, int64_t *shift) {
    int other = 1, third = 0;
    while (other < writer->recording_count - 1 && base->in[other] == base->in[0])
        other++;
    const int64_t run = base->in[other] - base->in[0];
    if (!run || llabs(size->in[0]) > INT32_MAX || llabs(size->in[other]) > INT32_MAX)
        return false;
    *factor = (size->in[other] - size->in[0]) / run;
    *shift = size->in[0] - base->in[0] * *factor;
    for (int i = 0; i < writer->recording_count; i++) {
        if (size->in[i] != base->in[i] * *factor + *shift)
            return false;
        third |= base->in[i] != base->in[0] && base->in[i] != base->in[other];
    }
    return third || !*shift;
}

static Name add_line(Writer *writer, Name base, int64_t factor, int64_t shift) {
    base = factor == 1 ? base : NODE(writer, "Mul", base, INTS(writer, factor));
    return shift ? NODE(writer, "Add", base, INTS(writer, shift)) : base;
}

// A line of the extent's quotient, plus the extent times `sign`: that covers remainders, and padding to a multiple.
static Name match_rounded(Writer *writer, const Size *size, const Extent *extent, int64_t divisor, bool up, int sign) {
    Size quotient = {0}, rest = {0};
    int64_t factor, shift;
    for (int i = 0; i < writer->recording_count; i++) {
        quotient.in[i] = (extent->size.in[i] + up * (divisor - 1)) / divisor;
        rest.in[i] = size->in[i] - sign * extent->size.in[i];
    }
    if (!fits_line(writer, &rest, &quotient, &factor, &shift))
        return NULL;
    Name whole = add_extent(writer, extent), part = add_line(writer, whole, 1, up * (divisor - 1));
    part = add_line(writer, NODE(writer, "Div", part, INTS(writer, divisor)), factor, shift);
    return sign ? NODE(writer, sign > 0 ? "Add" : "Sub", part, whole) : part;
}

static Name match_quotient(Writer *writer, const Size *size, const Extent *extent) {
    static const int signs[] = {0, 1, -1};
    Name found = NULL;
    for (int64_t divisor = 2; divisor < ROUND_SIZE && !found; divisor++)
        for (int form = 0; ROUND_SIZE % divisor == 0 && form < 2 * COUNT_OF(signs) && !found; form++)
            found = match_rounded(writer, size, extent, divisor, form % 2, signs[form / 2]);
    return found;
}

static Name match_product(Writer *writer, const Size *size, const Extent *a, const Extent *b) {
    Size product = {0};
    int64_t factor, shift;
    for (int i = 0; i < writer->recording_count; i++)
        product.in[i] = a->size.in[i] * b->size.in[i];
    if (!fits_line(writer, size, &product, &factor, &shift) || shift)
        return NULL;
    Name first = add_extent(writer, a);
    return add_line(writer, NODE(writer, "Mul", first, add_extent(writer, b)), factor, 0);
}

// A vector of one, or null.
static Name match(Writer *writer, const Size *size, const Extent *extents, int count, bool only_extents) {
    Name found = NULL;
    int64_t factor, shift;
    for (int i = 0; i < count; i++)
        if (sizes_agree(writer, *size, extents[i].size))
            return add_extent(writer, &extents[i]);
    if (only_extents)
        return NULL;
    for (int i = 0; i < count; i++)
        if (fits_line(writer, size, &extents[i].size, &factor, &shift))
            return add_line(writer, add_extent(writer, &extents[i]), factor, shift);
    for (int i = 0; i < count && !found; i++)
        found = match_quotient(writer, size, &extents[i]);
    for (int i = 0; i < count * count && !found; i++)
        found = match_product(writer, size, &extents[i / count], &extents[i % count]);
    return found;
}

Name add_sizes(Writer *writer, const Size *sizes, int count, bool may_infer) {
    int64_t fixed[ATTR_MAX_VALUES];
    int varying = 0;
    for (int i = 0; i < count; i++) {
        varying += size_varies(writer, sizes[i]);
        fixed[i] = size_varies(writer, sizes[i]) ? -1 : sizes[i].in[0];
    }
    if (varying <= may_infer)
        return add_ints(writer, fixed, count);
    Extent extents[MOST_EXTENTS];
    const int known = list_extents(writer, extents);
    Name parts[ATTR_MAX_VALUES];
    for (int i = 0; i < count; i++) {
        const bool varies = size_varies(writer, sizes[i]);
        parts[i] = varies ? match(writer, &sizes[i], extents, known, may_infer) : NULL;
        if (!parts[i] && varies && !may_infer)
            return cannot(writer, "with a size that follows from the dynamic axes in no simple way");
        may_infer &= parts[i] || !varies;
        parts[i] = parts[i] ? parts[i] : INTS(writer, fixed[i]);
    }
    if (count == 1)
        return parts[0];
    Name joined = add_node(writer, "Concat", parts, count);
    set_int(writer, "axis", 0);
    return joined;
}

Name add_output_shape(Writer *writer, bool may_infer) {
    Size sizes[MAX_RANK];
    for (int axis = 0; axis < output_spec(writer, 0)->rank; axis++)
        sizes[axis] = output_extent(writer, 0, axis);
    return add_sizes(writer, sizes, output_spec(writer, 0)->rank, may_infer);
}

Name add_size(Writer *writer, Size size, DType dtype) {
    Name vector = add_sizes(writer, &size, 1, false);
    return add_cast(writer, NODE(writer, "Squeeze", vector, INTS(writer, 0)), BK_I64, dtype);
}

Name add_slice(Writer *writer, Name x, int axis, Size start, Size stop, int64_t step) {
    Name starts = add_sizes(writer, &start, 1, false), stops = add_sizes(writer, &stop, 1, false),
         axes = INTS(writer, axis);
    return NODE(writer, "Slice", x, starts, stops, axes, step == 1 ? NULL : INTS(writer, step));
}
