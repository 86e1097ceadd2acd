// Declarations, such as "leaky(x[..., c], bias[c], slope = 0.1) -> y[..., c]", and the shapes that they imply.
#include <stdio.h>

#include "core/foreign/foreign.h"

int find_tensor(const Foreign *foreign, const char *name) {
    for (int i = 0; i < foreign->tensor_count; i++)
        if (name_is(&foreign->tensors[i].name, name))
            return i;
    return -1;
}

static bool check_new_name(Reader *reader, const Foreign *foreign, const char *name) {
    return REQUIRE(reader->scope, find_tensor(foreign, name) < 0 && find_symbol(reader, name) < 0, BK_ERROR_ARGUMENT,
                   "the name \"%s\" is used twice", name) &&
           REQUIRE(reader->scope, strcmp(name, "stream") != 0 && strncmp(name, "grad_", 5) != 0, BK_ERROR_ARGUMENT,
                   "the name \"%s\" is kept for prototypes", name);
}

static int add_number(Reader *reader, Foreign *foreign, const Name *name, const char *suffix, bool whole) {
    Symbol symbol = {.whole = whole};
    const size_t room = sizeof symbol.name.chars;
    if (!REQUIRE(reader->scope, (size_t)snprintf(symbol.name.chars, room, "%s%s", name->chars, suffix) < room,
                 BK_ERROR_ARGUMENT, "the name \"%s\" is too long", name->chars) ||
        !REQUIRE(reader->scope, foreign->number_count < FOREIGN_MAX_NUMBERS, BK_ERROR_ARGUMENT,
                 "it has too many names") ||
        !check_new_name(reader, foreign, symbol.name.chars))
        return 0;
    foreign->numbers[foreign->number_count] = symbol;
    reader->symbol_count = ++foreign->number_count;
    return foreign->number_count - 1;
}

static bool has_rest(const TensorPattern *pattern) {
    for (int axis = 0; axis < pattern->rank; axis++)
        if (pattern->axes[axis].kind == AXIS_REST)
            return true;
    return false;
}

// An input's axis that is just a new name defines that extent.
static AxisPattern read_axis(Reader *reader, Foreign *foreign, bool is_input) {
    if (accept_mark(reader, "..."))
        return (AxisPattern){AXIS_REST};
    Reader ahead = *reader;
    Name name;
    if (is_input && accept_name(&ahead, &name) && find_symbol(reader, name.chars) < 0) {
        *reader = ahead;
        return (AxisPattern){AXIS_NAMED, add_number(reader, foreign, &name, "", true)};
    }
    const AxisPattern axis = {AXIS_COMPUTED, .expression = reader->at};
    if (!read_expression(reader).whole)
        refuse(reader->scope, BK_ERROR_ARGUMENT, "the extent \"%.*s\" is not an integer",
               (int)(reader->at - axis.expression), axis.expression);
    return axis;
}

// From just after the opening bracket.
static void read_tensor(Reader *reader, Foreign *foreign, const Name *name, bool is_input) {
    Scope *scope = reader->scope;
    if (!REQUIRE(scope, foreign->tensor_count < FOREIGN_MAX_TENSORS, BK_ERROR_ARGUMENT,
                 "it has more than %d inputs and outputs", FOREIGN_MAX_TENSORS) ||
        !check_new_name(reader, foreign, name->chars))
        return;
    TensorPattern *pattern = &foreign->tensors[foreign->tensor_count++];
    *pattern = (TensorPattern){*name, .text = reader->at - 1};
    while (!accept_mark(reader, "]")) {
        if (pattern->rank)
            expect_mark(reader, ",");
        const AxisPattern axis = read_axis(reader, foreign, is_input);
        if (!REQUIRE(scope, axis.kind != AXIS_REST || !has_rest(pattern), BK_ERROR_ARGUMENT, "%s has \"...\" twice",
                     name->chars) ||
            !REQUIRE(scope, pattern->rank < MAX_RANK, BK_ERROR_ARGUMENT, "%s has more than %d axes", name->chars,
                     MAX_RANK))
            return;
        pattern->axes[pattern->rank++] = axis;
    }
    pattern->text_length = (int)(reader->at - pattern->text);
    pattern->count_number = add_number(reader, foreign, name, "_count", true);
    add_number(reader, foreign, name, "_rank", true);
    Text *list = is_input ? &foreign->inputs : &foreign->outputs;
    text_add(list, "%s%s", list->length ? ", " : "", name->chars);
}

// "slope = 0.1", or with a type, which a required one needs: "float slope = 1", "int size".
static void read_attr(Reader *reader, Foreign *foreign, Name name) {
    Scope *scope = reader->scope;
    const bool typed = name_is(&name, "int") || name_is(&name, "float");
    bool whole = name_is(&name, "int");
    if (typed)
        name = expect_name(reader, "an attribute's name");
    AttrSchema row = {.rules = ATTR_REQUIRED};
    if (accept_mark(reader, "=")) {
        Reader constants = {scope, reader->at};
        const Number fallback = read_expression(&constants);
        reader->at = constants.at;
        if (whole && !fallback.whole)
            refuse(scope, BK_ERROR_ARGUMENT, "%s is an int, but its default is not", name.chars);
        whole = typed ? whole : fallback.whole;
        row = (AttrSchema){.fallback = (double)fallback.value};
    } else if (!typed) {
        refuse(scope, BK_ERROR_ARGUMENT, "\"%s\" needs a shape, as in %s[n, c], or a default, as in %s = 1.0",
               name.chars, name.chars, name.chars);
    }
    const int number = add_number(reader, foreign, &name, "", whole);
    if (!REQUIRE(scope, foreign->attr_count < MAX_ATTRS, BK_ERROR_ARGUMENT, "it has more than %d attributes",
                 MAX_ATTRS))
        return;
    row.name = foreign->numbers[number].name.chars;
    row.type = whole ? ATTR_INT : ATTR_FLOAT;
    foreign->attr_numbers[foreign->attr_count] = number;
    foreign->schema[foreign->attr_count++] = row;
}

void read_declaration(Scope *scope, Foreign *foreign) {
    Reader reader = {scope, foreign->declaration, foreign->numbers};
    foreign->name = expect_name(&reader, "the op's name");
    expect_mark(&reader, "(");
    do {
        const Name name = expect_name(&reader, "an input or an attribute");
        if (accept_mark(&reader, "["))
            read_tensor(&reader, foreign, &name, true);
        else
            read_attr(&reader, foreign, name);
    } while (accept_mark(&reader, ","));
    expect_mark(&reader, ")");
    foreign->input_count = foreign->tensor_count;
    if (!foreign->input_count)
        refuse(scope, BK_ERROR_ARGUMENT, "it needs an input, to tell the device");
    expect_mark(&reader, "->");
    do {
        const Name name = expect_name(&reader, "an output");
        expect_mark(&reader, "[");
        read_tensor(&reader, foreign, &name, false);
    } while (accept_mark(&reader, ","));
    expect_end(&reader);

    bool rest_is_known = false;
    for (int i = 0; i < foreign->tensor_count; i++) {
        rest_is_known |= i < foreign->input_count && has_rest(&foreign->tensors[i]);
        if (has_rest(&foreign->tensors[i]) && !rest_is_known)
            refuse(scope, BK_ERROR_ARGUMENT, "%s has \"...\", but no input does", foreign->tensors[i].name.chars);
    }
    scope_check_memory(scope, !foreign->inputs.failed && !foreign->outputs.failed);
}

// The axes that "..." stands for; `rank` is -1 until an input has told.
typedef struct {
    int rank;
    int64_t shape[MAX_RANK];
} Rest;

// Takes the extents that this input is the first to show.
static void learn_extents(const TensorPattern *pattern, const Spec *given, Rest *rest, Sizes *sizes) {
    const int rest_rank = given->rank - (pattern->rank - 1);
    for (int i = 0, axis = 0; i < pattern->rank; i++) {
        if (pattern->axes[i].kind == AXIS_NAMED)
            sizes->numbers[pattern->axes[i].number] = given->shape[axis];
        if (pattern->axes[i].kind == AXIS_REST && rest->rank < 0) {
            rest->rank = rest_rank;
            memcpy(rest->shape, given->shape + axis, (size_t)rest_rank * sizeof *rest->shape);
        }
        axis += pattern->axes[i].kind == AXIS_REST ? rest_rank : 1;
    }
}

static Spec implied_shape(Scope *scope, const Foreign *foreign, const TensorPattern *pattern, const Rest *rest,
                          const Sizes *sizes) {
    Spec spec = {0};
    if (!REQUIRE(scope, !has_rest(pattern) || pattern->rank - 1 + rest->rank <= MAX_RANK, BK_ERROR_SHAPE,
                 "%s would have more than %d axes", pattern->name.chars, MAX_RANK))
        return spec;
    for (int i = 0; i < pattern->rank; i++) {
        const AxisPattern *axis = &pattern->axes[i];
        if (axis->kind == AXIS_REST) {
            memcpy(spec.shape + spec.rank, rest->shape, (size_t)rest->rank * sizeof *rest->shape);
            spec.rank += rest->rank;
            continue;
        }
        Reader reader = {scope, axis->expression, foreign->numbers, foreign->number_count, sizes->numbers};
        const long double extent =
            axis->kind == AXIS_NAMED ? sizes->numbers[axis->number] : read_expression(&reader).value;
        if (REQUIRE(scope, extent >= 0 && extent < 0x1p63L, BK_ERROR_SHAPE, "%s%.*s would have the extent %Lg",
                    pattern->name.chars, pattern->text_length, pattern->text, extent))
            spec.shape[spec.rank++] = (int64_t)extent;
    }
    check_shape(scope, BK_U8, spec.rank, spec.shape);
    return spec;
}

void infer_sizes(Scope *scope, const Foreign *foreign, Attrs attrs, Sizes *sizes) {
    for (int i = 0; i < foreign->attr_count; i++) {
        const AttrSchema *row = &foreign->schema[i];
        sizes->numbers[foreign->attr_numbers[i]] =
            row->type == ATTR_INT ? (long double)attr_int(attrs, row->name) : attr_float(attrs, row->name);
    }
    Rest rest = {-1};
    for (int i = 0; i < foreign->tensor_count; i++) {
        const TensorPattern *pattern = &foreign->tensors[i];
        Spec *spec = &sizes->specs[i];
        const bool is_input = i < foreign->input_count;
        if (is_input) {
            if (!REQUIRE(scope, has_rest(pattern) ? spec->rank >= pattern->rank - 1 : spec->rank == pattern->rank,
                         BK_ERROR_SHAPE, "%s has shape %s, but is declared as %.*s", pattern->name.chars,
                         SHAPE_TEXT(spec), pattern->text_length, pattern->text))
                return;
            learn_extents(pattern, spec, &rest, sizes);
        }
        const Spec implied = implied_shape(scope, foreign, pattern, &rest, sizes);
        if (!is_input)
            *spec = implied;
        if (!REQUIRE(scope,
                     spec->rank == implied.rank &&
                         memcmp(spec->shape, implied.shape, (size_t)spec->rank * sizeof *spec->shape) == 0,
                     BK_ERROR_SHAPE, "%s has shape %s, but is declared as %.*s, which is %s here", pattern->name.chars,
                     SHAPE_TEXT(spec), pattern->text_length, pattern->text, SHAPE_TEXT(&implied)))
            return;
        sizes->numbers[pattern->count_number] = shape_product(spec->shape, spec->rank);
        sizes->numbers[pattern->count_number + 1] = spec->rank;
    }
}
