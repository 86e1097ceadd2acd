// Attention, spelled out in operators that every opset has. Runtimes find the pattern and fuse it again.
#include "core/onnx/export/writer.h"

enum { QUERY, KEY, VALUE, MASK };

static DType result_type(const Writer *writer) { return output_spec(writer, 0)->dtype; }

static Symbol from_end(const Writer *writer, int input, int back) {
    const int rank = input_spec(writer, input)->rank;
    return back <= rank ? input_extent(writer, input, rank - back) : constant(writer, 1);
}

// The keys or the values, with a head for each of the query's.
static Name with_query_heads(Writer *writer, int input) {
    Name x = input_as(writer, input, result_type(writer));
    const Symbol heads = from_end(writer, QUERY, 3), own = from_end(writer, input, 3);
    if (!attr_int(writer->call->attrs, "enable_gqa") || own == heads || own == constant(writer, 1))
        return x;
    Name sources = add_positions(writer, heads, BK_I64);
    sources = NODE(writer, "Mul", sources, add_number(writer, own, BK_I64));
    sources = NODE(writer, "Div", sources, add_number(writer, heads, BK_I64));
    x = NODE(writer, "Gather", x, sources);
    set_int(writer, "axis", -3);
    return x;
}

static Name add_scale(Writer *writer) {
    const DType dtype = result_type(writer);
    const Symbol features = from_end(writer, QUERY, 1);
    if (attr_given(writer->call->attrs, "scale"))
        return add_scalar(writer, dtype, attr_float(writer->call->attrs, "scale"));
    if (!varies(writer, features))
        return add_scalar(writer, dtype, 1 / sqrt((double)MAX(fixed(writer, features), 1)));
    return NODE(writer, "Reciprocal", NODE(writer, "Sqrt", add_number(writer, features, dtype)));
}

static Name hide(Writer *writer, Name seen, Name bias) {
    bias = bias ? bias : add_scalar(writer, result_type(writer), 0);
    return NODE(writer, "Where", seen, bias, add_scalar(writer, result_type(writer), -INFINITY));
}

// What the mask and causality add to the scores, or null.
static Name add_bias(Writer *writer) {
    const bool is_boolean = has_input(writer, MASK) && input_spec(writer, MASK)->dtype == BK_BOOL;
    Name bias = is_boolean ? hide(writer, input_name(writer, MASK), NULL) : input_as(writer, MASK, result_type(writer));
    if (!attr_int(writer->call->attrs, "is_causal"))
        return bias;
    Name queries = add_positions(writer, from_end(writer, QUERY, 2), BK_I64);
    queries = NODE(writer, "Unsqueeze", queries, INTS(writer, 1));
    Name keys = add_positions(writer, from_end(writer, KEY, 2), BK_I64);
    return hide(writer, NODE(writer, "LessOrEqual", keys, queries), bias);
}

static Name zero_where_no_key_is_seen(Writer *writer, Name out, Name bias) {
    const int rank = MAX(input_spec(writer, MASK)->rank, attr_int(writer->call->attrs, "is_causal") ? 2 : 0);
    bias = add_cast(writer, bias, result_type(writer), dtype_lane(result_type(writer)));
    Name top = rank ? add_reduction(writer, "ReduceMax", bias, AXIS(rank - 1), true) : bias;
    Name is_blind = NODE(writer, "IsInf", top);
    set_int(writer, "detect_positive", 0);
    return NODE(writer, "Where", is_blind, add_scalar(writer, result_type(writer), 0), out);
}

static Name write_attention(Writer *writer) {
    if (attr_float(writer->call->attrs, "dropout_p") > 0)
        return cannot(writer, "with dropout");
    const int rank = input_spec(writer, KEY)->rank;
    Name query = input_as(writer, QUERY, result_type(writer));
    query = NODE(writer, "Mul", query, add_scale(writer));
    Name key = add_transpose(writer, with_query_heads(writer, KEY), rank, rank - 2, rank - 1);
    Name value = with_query_heads(writer, VALUE), bias = add_bias(writer);
    Name scores = NODE(writer, "MatMul", query, key);
    Name weights = NODE(writer, "Softmax", bias ? NODE(writer, "Add", scores, bias) : scores);
    set_int(writer, "axis", -1);
    Name out = NODE(writer, "MatMul", weights, value);
    const bool may_be_blind = has_input(writer, MASK) && !attr_int(writer->call->attrs, "strict_rows");
    return may_be_blind ? zero_where_no_key_is_seen(writer, out, bias) : out;
}

const ExportRule attention_rules[] = {{"attention", write_attention}, {0}};
