// From each call that the outputs need to its rule, or to a constant.
#include "core/onnx/export/writer.h"

enum { BFLOAT16_OPSET = 22 };

static const NotedValue *noted(const Writer *writer, int value) { return &writer->recordings[0]->values.items[value]; }

bool has_input(const Writer *writer, int position) {
    return position < writer->call->input_count && writer->call->inputs[position] != NOTHING;
}
const Spec *input_spec(const Writer *writer, int position) {
    return &noted(writer, writer->call->inputs[position])->spec;
}
const Spec *output_spec(const Writer *writer, int position) {
    return &noted(writer, writer->call->outputs[position])->spec;
}

bool output_is_needed(const Writer *writer, int position) {
    const NotedCall *call = writer->call;
    return position < call->output_count && call->outputs[position] != NOTHING &&
           writer->needed[call->outputs[position]];
}

void set_output(Writer *writer, int position, Name name) {
    if (output_is_needed(writer, position))
        writer->names[writer->call->outputs[position]] = name;
}

int dim_attr(const Writer *writer, const char *name, int rank) {
    return normal_axis(writer->scope, attr_int(writer->call->attrs, name), rank);
}

static Name given_name(Writer *writer, const Tensor *tensor) {
    for (int i = 0; writer->given_names && i < writer->given_names->tensors.count; i++) {
        const DictEntry *entry = &writer->given_names->tensors.items[i];
        if (entry->tensor == tensor && *entry->name && !dict_get_string(writer->taken, entry->name))
            return scope_check(writer->scope, dict_set_string(writer->taken, entry->name, "")) ? entry->name : NULL;
    }
    return NULL;
}

static bool same_values(Writer *writer, Tensor *a, Tensor *b) {
    if (a == b || (a->storage == b->storage && a->offset == b->offset && has_shape(a, b->rank, b->shape)))
        return true;
    const size_t bytes = (size_t)(element_count(a) * dtype_size(a->dtype));
    char *values = has_shape(a, b->rank, b->shape) ? scope_allocate(writer->scope, 2, bytes) : NULL;
    if (!values)
        return false;
    tensor_read(writer->scope, a, values);
    tensor_read(writer->scope, b, values + bytes);
    return memcmp(values, values + bytes, bytes) == 0;
}

static bool constant_varies(Writer *writer, int value) {
    Tensor *first = noted(writer, value)->constant;
    for (int i = 1; i < writer->recording_count; i++) {
        Tensor *other = writer->recordings[i]->values.items[value].constant;
        if (first->storage ? !same_values(writer, first, other) : first->value.integer != other->value.integer)
            return true;
    }
    return false;
}

Name value_name(Writer *writer, int value) {
    Tensor *constant = noted(writer, value)->constant;
    if (constant && !writer->names[value]) {
        REQUIRE(writer->scope, !constant_varies(writer, value), BK_ERROR_UNSUPPORTED,
                "export cannot follow a tensor of shape %s that the host makes afresh for each size of input. Make it "
                "with ops",
                SHAPE_TEXT(constant));
        writer->names[value] = add_tensor(writer, given_name(writer, constant), constant);
    }
    return or_empty(writer->names[value]);
}

static Name number_as(Writer *writer, int value, DType dtype) {
    const Tensor *number = noted(writer, value)->constant;
    const bool real = dtype_is_float(number->dtype);
    if (!constant_varies(writer, value))
        return !real && dtype == BK_I64
                   ? add_values(writer, dtype, 0, NULL, &number->value.integer)
                   : add_scalar(writer, dtype, real ? number->value.real : (double)number->value.integer);
    Size size = {0};
    for (int i = 0; i < writer->recording_count; i++) {
        const Arg each = writer->recordings[i]->values.items[value].constant->value;
        size.in[i] = real ? float_to_int(each.real) : each.integer;
        if (real && (double)size.in[i] != each.real)
            return cannot(writer, "with a fraction that depends on a dynamic axis");
    }
    return add_size(writer, size, dtype);
}

Name input_as(Writer *writer, int position, DType dtype) {
    if (!has_input(writer, position))
        return NULL;
    const int value = writer->call->inputs[position];
    const DType own = noted(writer, value)->spec.dtype;
    if (!noted(writer, value)->handle->storage)
        return number_as(writer, value, dtype ? dtype : own);
    return add_cast(writer, value_name(writer, value), own, dtype ? dtype : own);
}

static bool is_listed(const char *list, const char *word) {
    const size_t length = strlen(word);
    for (const char *at = list; at && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}

// The first attribute that differs between recordings and is not in the list, or null.
static const char *varying_attr(const Writer *writer, int position, const char *allowed) {
    const Attrs attrs = writer->recordings[0]->calls.items[position].attrs;
    for (int r = 1; r < writer->recording_count; r++)
        for (int i = 0; i < attrs.count; i++) {
            const Attr *a = &attrs.items[i], *b = &writer->recordings[r]->calls.items[position].attrs.items[i];
            if (a->kind != b->kind || a->count != b->count ||
                (!is_listed(allowed, a->name) && memcmp(a->ints, b->ints, (size_t)a->count * sizeof(int64_t)) != 0))
                return a->name;
        }
    return NULL;
}

// Runs the call that makes the value, if its inputs follow from constants. Null if not.
static Tensor *fold(Writer *writer, int value, int depth) {
    enum { DEEPEST = 200 };
    Scope *scope = writer->scope;
    const int position = noted(writer, value)->call;
    if (noted(writer, value)->constant)
        return constant_varies(writer, value) ? NULL : noted(writer, value)->constant;
    if (writer->folded[value] || position == NOTHING || depth > DEEPEST)
        return writer->folded[value];
    const NotedCall *call = &writer->recordings[0]->calls.items[position];
    const bool has_effects = attr_int(call->attrs, "training");
    Tensor **tensors =
        (Tensor **)scope_allocate(scope, (size_t)call->input_count + (size_t)call->output_count, sizeof(Tensor *));
    if (!tensors || call->stores || has_effects || varying_attr(writer, position, NULL))
        return NULL;
    for (int i = 0; i < call->input_count; i++)
        if (call->inputs[i] != NOTHING && !(tensors[i] = fold(writer, call->inputs[i], depth + 1)))
            return NULL;
    Tensor **outputs = tensors + call->input_count;
    const uint64_t draws = scope->context->generator->draws;
    call_op_outputs(scope, call->op, (Tensors){tensors, call->input_count}, call->attrs, outputs, call->output_count);
    if (scope->error || scope->context->generator->draws != draws)
        return NULL;
    for (int i = 0; i < call->output_count; i++)
        if (call->outputs[i] != NOTHING)
            writer->folded[call->outputs[i]] = cast(scope, outputs[i], noted(writer, call->outputs[i])->spec.dtype);
    return writer->folded[value];
}

static const ExportRule *find_rule(const Op *op) {
    static const ExportRule *const tables[] = {elementwise_rules, shape_rules, window_rules, network_rules};
    for (int table = 0; table < COUNT_OF(tables); table++)
        for (const ExportRule *rule = tables[table]; rule->op; rule++)
            if (strcmp(rule->op, op->name) == 0)
                return rule;
    return op->onnx || op->formula ? &rule_by_record : NULL;
}

static void select_call(Writer *writer, int position) {
    writer->position = position;
    writer->call = &writer->recordings[0]->calls.items[position];
    writer->rule = find_rule(writer->call->op);
}

// An op without a rule can still be exported where it only sees constants, as weight_norm does.
static void fold_outputs(Writer *writer) {
    for (int i = 0; i < writer->call->output_count; i++)
        if (output_is_needed(writer, i)) {
            Tensor *result = fold(writer, writer->call->outputs[i], 0);
            set_output(writer, i, result ? add_tensor(writer, NULL, result) : cannot(writer, "%s", ""));
        }
}

static bool is_needed(const Writer *writer) {
    for (int i = 0; i < writer->call->output_count; i++)
        if (output_is_needed(writer, i))
            return true;
    return false;
}

// Older opsets can cast to and from the type, but Conv and many other operators lack it.
static bool needs_newer_opset(const Writer *writer) {
    bool in_bfloat16 = false;
    for (int i = 0; i < writer->call->input_count; i++)
        in_bfloat16 |= has_input(writer, i) && input_spec(writer, i)->dtype == BK_BF16;
    for (int i = 0; i < writer->call->output_count; i++)
        in_bfloat16 |= output_is_needed(writer, i) && output_spec(writer, i)->dtype == BK_BF16;
    return in_bfloat16 && writer->opset < BFLOAT16_OPSET && strcmp(writer->call->op->name, "to") != 0;
}

static void write_call(Writer *writer) {
    const ExportRule *rule = writer->rule;
    const char *varying = varying_attr(writer, writer->position, rule->varying);
    if (varying)
        cannot(writer, "whose %s depends on a dynamic axis", varying);
    else if (needs_newer_opset(writer))
        cannot(writer, "in bfloat16 before opset %d", BFLOAT16_OPSET);
    else if (!writer->call->stores)
        set_output(writer, 0, rule->write(writer));
    else
        set_output(writer, 0, rule->store ? rule->store(writer) : cannot(writer, "whose result is changed in place"));
}

void write_calls(Writer *writer) {
    const Recording *recording = writer->recordings[0];
    for (int i = 0; i < recording->outputs.count; i++)
        writer->needed[recording->outputs.items[i].value] = true;
    for (int position = recording->calls.count - 1; position >= 0; position--) {
        select_call(writer, position);
        if (!is_needed(writer))
            continue;
        if (!writer->rule)
            fold_outputs(writer);
        for (int i = 0; i < writer->call->input_count; i++)
            if (has_input(writer, i) && (writer->rule || writer->missing->strings.count))
                writer->needed[writer->call->inputs[i]] = true;
    }
    for (int position = 0; position < recording->calls.count && !writer->scope->error; position++) {
        select_call(writer, position);
        if (writer->rule && is_needed(writer))
            write_call(writer);
    }
}
