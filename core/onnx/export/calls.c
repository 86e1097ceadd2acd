// From each call that the outputs need to its rule, or to a constant.
#include "core/onnx/export/writer.h"

enum { BFLOAT16_OPSET = 22 };

static const GraphValue *value_at(const Writer *writer, int value) { return &writer->graph->values.items[value]; }

bool has_input(const Writer *writer, int position) {
    return position < writer->call->input_count && writer->call->inputs[position] != NOTHING;
}
const Spec *input_spec(const Writer *writer, int position) {
    return &value_at(writer, writer->call->inputs[position])->spec;
}
const Spec *output_spec(const Writer *writer, int position) {
    return &value_at(writer, writer->call->outputs[position])->spec;
}

Symbol input_extent(const Writer *writer, int position, int axis) {
    return value_at(writer, writer->call->inputs[position])->extents[axis];
}
const Symbol *output_extents(const Writer *writer, int position) {
    return value_at(writer, writer->call->outputs[position])->extents;
}
Symbol attr_symbol(const Writer *writer, const char *name, int index) {
    return graph_attr(writer->graph, writer->call, name, index);
}

bool output_is_needed(const Writer *writer, int position) {
    const GraphCall *call = writer->call;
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
            return entry->name;
    }
    return NULL;
}

Name value_name(Writer *writer, int value) {
    Tensor *tensor = value_at(writer, value)->constant;
    if (tensor && !writer->names[value])
        writer->names[value] = add_tensor(writer, given_name(writer, tensor), tensor);
    return or_empty(writer->names[value]);
}

Name input_as(Writer *writer, int position, DType dtype) {
    if (!has_input(writer, position))
        return NULL;
    const int value = writer->call->inputs[position];
    const DType own = value_at(writer, value)->spec.dtype;
    if (!value_at(writer, value)->handle->storage)
        return add_number(writer, value_at(writer, value)->number, dtype ? dtype : own);
    return add_cast(writer, value_name(writer, value), own, dtype ? dtype : own);
}

static const ExportRule *find_rule(const Op *op) {
    static const ExportRule *const tables[] = {elementwise_rules, shape_rules,   window_rules,    network_rules,
                                               attention_rules,   warping_rules, detection_rules, signal_rules,
                                               recurrent_rules,   loaded_rules};
    for (int table = 0; table < COUNT_OF(tables); table++)
        for (const ExportRule *rule = tables[table]; rule->op; rule++)
            if (strcmp(rule->op, op->name) == 0)
                return rule;
    return op->onnx || op->formula ? &rule_by_record : NULL;
}

static void select_call(Writer *writer, int position) {
    writer->call = &writer->graph->calls.items[position];
    writer->symbols->place = writer->call->place;
    writer->rule = find_rule(writer->call->op);
}

// An op without a rule can still be exported where it only sees constants, as weight_norm does.
static void fold_outputs(Writer *writer) {
    for (int i = 0; i < writer->call->output_count; i++)
        if (output_is_needed(writer, i)) {
            Tensor *result = graph_evaluate(writer->scope, writer->graph, writer->call->outputs[i], false);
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
    return in_bfloat16 && writer->opset < BFLOAT16_OPSET && strcmp(writer->call->op->name, "to") != 0 &&
           !writer->call->body.owner;
}

static void write_call(Writer *writer) {
    const ExportRule *rule = writer->rule;
    for (int i = 0; i < writer->call->attrs.count; i++) {
        const Attr *attr = &writer->call->attrs.items[i];
        const Symbol *symbols = graph_attr_symbols(writer->graph, attr);
        for (int k = 0; symbols && k < attr->count && !is_listed(rule->varying, attr->name); k++)
            fixed(writer, symbols[k]);
    }
    if (needs_newer_opset(writer))
        cannot(writer, "in bfloat16 before opset %d", BFLOAT16_OPSET);
    else if (!writer->call->stores)
        set_output(writer, 0, rule->write(writer));
    else
        set_output(writer, 0, rule->store ? rule->store(writer) : cannot(writer, "whose result is changed in place"));
}

// The values whose extents the symbol is computed from. `seen` has a flag for each symbol.
static void need_symbol(Writer *writer, Symbol x, bool *seen) {
    const SymbolNode *node = symbol_node(writer->symbols, x);
    if (seen[x])
        return;
    seen[x] = true;
    if (node->kind == SYMBOL_EXTENT)
        writer->needed[node->value] = true;
    if (symbol_has_operands(node)) {
        need_symbol(writer, node->a, seen);
        need_symbol(writer, node->b, seen);
    }
}

static void need_operands(Writer *writer, bool *seen) {
    const GraphCall *call = writer->call;
    for (int i = 0; i < call->input_count; i++)
        if (has_input(writer, i)) {
            writer->needed[call->inputs[i]] = true;
            need_symbol(writer, value_at(writer, call->inputs[i])->number, seen);
        }
    for (int i = 0; i < call->attrs.count; i++) {
        const Symbol *symbols = graph_attr_symbols(writer->graph, &call->attrs.items[i]);
        for (int k = 0; symbols && k < call->attrs.items[i].count; k++)
            need_symbol(writer, symbols[k], seen);
    }
}

static void find_needed(Writer *writer) {
    const OpGraph *graph = writer->graph;
    bool *seen = scope_allocate(writer->scope, (size_t)graph->symbols.nodes.count, sizeof *seen);
    for (int i = 0; i < graph->outputs.count; i++)
        writer->needed[graph->outputs.items[i].value] = true;
    for (int i = 0; seen && i < graph->symbols.guards.count; i++)
        need_symbol(writer, graph->symbols.guards.items[i].condition, seen);
    for (int position = graph->calls.count - 1; position >= 0 && !writer->scope->error; position--) {
        select_call(writer, position);
        if (gives_containers(writer->call))
            writer->needed[writer->call->outputs[0]] = true;
        if (!is_needed(writer))
            continue;
        if (!writer->rule)
            fold_outputs(writer);
        if (writer->rule || writer->missing->strings.count)
            need_operands(writer, seen);
    }
}

void write_calls(Writer *writer) {
    find_needed(writer);
    for (int position = 0; position < writer->graph->calls.count && !writer->scope->error; position++) {
        select_call(writer, position);
        if (!writer->rule || !is_needed(writer))
            continue;
        write_guards(writer, writer->call->outputs[0]);
        write_call(writer);
    }
    write_guards(writer, writer->graph->values.count);
}
