// Rules that are one expression of ONNX operators, such as "Mul(x, Sigmoid(x))".
//
// x, y and z are the call's inputs in the type that it computes in, and X, Y and Z the same as bools. Other words are
// float attributes. "Elu[alpha=alpha](x)" gives a node an attribute.
#include <ctype.h>
#include <math.h>

#include "base/platform.h"
#include "core/onnx/export/writer.h"

typedef struct {
    Writer *writer;
    const char *at;
    DType dtype;
    DType narrow; // if not 0, the type whose range the inputs wrap into first
    Name inputs[3];
} Parser;

static Name read_word(Parser *parser) {
    const char *start = parser->at;
    while (isalnum((unsigned char)*parser->at) || *parser->at == '_')
        parser->at++;
    return make_name(parser->writer, "%.*s", (int)(parser->at - start), start);
}

static bool skip(Parser *parser, char mark) {
    const bool found = *parser->at == mark;
    parser->at += found;
    parser->at += strspn(parser->at, " ");
    return found;
}

static double read_number(Parser *parser) {
    if (isalpha((unsigned char)*parser->at))
        return attr_float(parser->writer->call->attrs, read_word(parser));
    char *end;
    const double value = parse_double(parser->at, &end);
    parser->at = end;
    return value;
}

static Name convert_input(const Parser *parser, int position) {
    const DType own = parser->narrow ? parser->narrow : parser->dtype;
    return add_cast(parser->writer, input_as(parser->writer, position, own), own, parser->dtype);
}

static Name read_expression(Parser *parser) {
    Writer *writer = parser->writer;
    const char *input = isalnum((unsigned char)parser->at[1]) ? NULL : strchr("xyzXYZ", *parser->at);
    if (input) {
        const int position = tolower(*parser->at++) - 'x';
        if (isupper((unsigned char)*input))
            return input_as(writer, position, BK_BOOL);
        return parser->inputs[position] =
                   parser->inputs[position] ? parser->inputs[position] : convert_input(parser, position);
    }
    if (!isupper((unsigned char)*parser->at))
        return add_scalar(writer, parser->dtype, read_number(parser));
    Name kind = read_word(parser), attribute = NULL, arguments[3];
    double value = 0;
    if (skip(parser, '[')) {
        attribute = read_word(parser);
        skip(parser, '=');
        value = read_number(parser);
        skip(parser, ']');
    }
    int count = 0;
    while (!writer->scope->error && skip(parser, count ? ',' : '('))
        arguments[count++] = read_expression(parser);
    skip(parser, ')');
    Name result = add_node(writer, kind, arguments, count);
    if (attribute && strcmp(kind, "Mod") == 0)
        set_int(writer, attribute, (int64_t)value);
    else if (attribute)
        set_float(writer, attribute, value);
    return result;
}

// What the call computes in. In place, that may be wider than its result.
static DType compute_type(const Writer *writer) {
    const DType result = output_spec(writer, 0)->dtype, promoted = writer->call->promoted;
    return result == BK_BOOL || dtype_is_float(result) == dtype_is_float(promoted) ? promoted : result;
}

// Whether an operand is a plain number that may lie outside float16's normal range, such as the area of an image.
static bool has_number_beyond_f16(const Writer *writer) {
    const double smallest = 0x1p-14, largest = 65504;
    for (int i = 0; i < writer->call->input_count; i++) {
        const GraphValue *value = has_input(writer, i) ? &writer->graph->values.items[writer->call->inputs[i]] : NULL;
        if (!value || value->handle->storage)
            continue;
        const SymbolNode *node = symbol_node(writer->symbols, value->number);
        const double size = fabs(node->is_float ? node->example.real : (double)node->example.integer);
        if (node->kind != SYMBOL_CONSTANT || (size > 0 && size < smallest) || (size > largest && isfinite(size)))
            return true;
    }
    return false;
}

static Name write_text(Writer *writer, const char *text) {
    const DType narrow = is_narrow(compute_type(writer)) ? compute_type(writer) : 0;
    const bool needs_f32 = compute_type(writer) == BK_F16 && has_number_beyond_f16(writer);
    const DType dtype = narrow ? BK_I32 : needs_f32 ? BK_F32 : compute_type(writer);
    if (dtype == BK_BOOL)
        return cannot(writer, "of bools");
    return add_cast(writer, read_expression(&(Parser){writer, text, dtype, narrow}), dtype,
                    output_spec(writer, 0)->dtype);
}

static Name write_plain(Writer *writer) { return write_text(writer, writer->rule->text); }

Name add_expression(Writer *writer, const char *text, DType dtype, const Name arguments[3]) {
    return read_expression(&(Parser){writer, text, dtype, .inputs = {arguments[0], arguments[1], arguments[2]}});
}

static Name write_by_record(Writer *writer) {
    const Op *op = writer->call->op;
    if (op->onnx && writer->opset >= op->onnx_since)
        return write_text(writer, make_name(writer, "%s(%s)", op->onnx, strchr(op->inputs, ',') ? "x, y" : "x"));
    return op->formula ? write_formula(writer) : cannot(writer, "before opset %d", op->onnx_since);
}

const ExportRule rule_by_record = {"", write_by_record};

static Name write_relu(Writer *writer) {
    return write_text(writer, dtype_is_float(compute_type(writer)) ? "Relu(x)" : "Max(x, 0)");
}

// It gives bools.
static Name write_test(Writer *writer) {
    const DType promoted = writer->call->promoted;
    const bool wants_floats = strstr(writer->rule->text, "Is");
    const DType narrow = is_narrow(promoted) ? promoted : 0,
                compared = narrow || promoted == BK_BOOL ? BK_I32 : promoted;
    const DType dtype = !wants_floats ? compared : promoted == BK_F64 ? BK_F64 : BK_F32;
    return add_cast(writer, read_expression(&(Parser){writer, writer->rule->text, dtype, narrow}), BK_BOOL,
                    output_spec(writer, 0)->dtype);
}

static Name write_bitwise(Writer *writer) {
    return writer->call->promoted == BK_BOOL ? write_test(writer) : cannot(writer, "of integers");
}

static Name write_scaled(Writer *writer) {
    const bool plain = attr_float(writer->call->attrs, "alpha") == 1;
    return write_text(writer, make_name(writer, plain ? "%s(x, y)" : "%s(x, Mul(y, alpha))", writer->rule->text));
}

static Name write_division(Writer *writer, int64_t rounding) {
    static const char *const texts[2][3] = {
        {"Div(x, y)", "Div(x, y)", "Div(Sub(x, Mod(x, y)), y)"},
        {"Div(x, y)", "Mul(Sign(Div(x, y)), Floor(Abs(Div(x, y))))", "Floor(Div(x, y))"}};
    return write_text(writer, texts[dtype_is_float(compute_type(writer))][rounding]);
}

static Name write_div(Writer *writer) { return write_division(writer, attr_int(writer->call->attrs, "rounding_mode")); }
static Name write_floor_divide(Writer *writer) { return write_division(writer, 2); }

#define FMOD "Mod[fmod=1](x, y)"

// The divisor is added only where the signs differ, since a large one would round a small remainder away.
static Name write_remainder(Writer *writer) {
    return write_text(writer, dtype_is_float(compute_type(writer)) ? "Where(Less(Mul(Sign(" FMOD "), y), 0), Add(" FMOD
                                                                     ", y), " FMOD ")"
                                                                   : "Mod(x, y)");
}

static Name write_clamp(Writer *writer) {
    const bool low = has_input(writer, 1), high = has_input(writer, 2);
    if (low && high && !input_spec(writer, 1)->rank && !input_spec(writer, 2)->rank)
        return write_text(writer, "Clip(x, y, z)");
    return write_text(writer, !high ? "Max(x, y)" : !low ? "Min(x, z)" : "Min(Max(x, y), z)");
}

// The condition has no say in the type.
static Name write_choice(Writer *writer) {
    const DType dtype = output_spec(writer, 0)->dtype, wide = dtype == BK_BOOL ? BK_I32 : widened_type(dtype);
    return add_cast(writer, read_expression(&(Parser){writer, writer->rule->text, wide}), wide, dtype);
}

static Name write_gelu(Writer *writer) {
    return write_text(writer, attr_int(writer->call->attrs, "approximate")
                                  ? "Mul(x, Sigmoid(Mul(1.5957691216057308, Add(x, Mul(0.044715, Mul(x, Mul(x, x)))))))"
                                  : "Mul(Mul(x, Add(Erf(Div(x, 1.4142135623730951)), 1)), 0.5)");
}

static Name write_dropout(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    return attr_int(attrs, "training") && attr_float(attrs, "p") > 0 ? cannot(writer, "in training")
                                                                     : input_name(writer, 0);
}

#define PLAIN(op, text)                                                                                                \
    { op, write_plain, text }
#define TEST(op, text)                                                                                                 \
    { op, write_test, text }
#define HARD_SIGMOID "HardSigmoid[alpha=0.16666666666666666](x)"

const ExportRule elementwise_rules[] = {
    PLAIN("addcdiv", "Add(x, Mul(value, Div(y, z)))"),
    PLAIN("addcmul", "Add(x, Mul(value, Mul(y, z)))"),
    PLAIN("celu", "Celu[alpha=alpha](x)"),
    PLAIN("elu", "Elu[alpha=alpha](x)"),
    PLAIN("exp2", "Pow(2, x)"),
    PLAIN("expm1", "Sub(Exp(x), 1)"),
    PLAIN("fmod", FMOD),
    PLAIN("hardshrink", "Shrink[lambd=lambd](x)"),
    PLAIN("hardsigmoid", HARD_SIGMOID),
    PLAIN("hardswish", "Mul(x, " HARD_SIGMOID ")"),
    PLAIN("hardtanh", "Clip(x, min_val, max_val)"),
    PLAIN("leaky_relu", "LeakyRelu[alpha=negative_slope](x)"),
    PLAIN("lerp", "Add(x, Mul(z, Sub(y, x)))"),
    PLAIN("log10", "Div(Log(x), 2.302585092994046)"),
    PLAIN("log1p", "Log(Add(x, 1))"),
    PLAIN("log2", "Div(Log(x), 0.6931471805599453)"),
    PLAIN("logit", "Log(Div(x, Sub(1, x)))"),
    PLAIN("logsigmoid", "Neg(Softplus(Neg(x)))"),
    PLAIN("maximum", "Max(x, y)"),
    PLAIN("minimum", "Min(x, y)"),
    PLAIN("mish", "Mul(x, Tanh(Softplus(x)))"),
    PLAIN("mul", "Mul(x, y)"),
    PLAIN("pow", "Pow(x, y)"),
    PLAIN("relu6", "Clip(x, 0, 6)"),
    PLAIN("rsqrt", "Reciprocal(Sqrt(x))"),
    PLAIN("selu", "Selu(x)"),
    PLAIN("silu", "Mul(x, Sigmoid(x))"),
    PLAIN("softplus", "Where(Greater(Mul(x, beta), threshold), x, Div(Softplus(Mul(x, beta)), beta))"),
    PLAIN("softshrink", "Sub(x, Clip(x, Neg(lambd), lambd))"),
    PLAIN("softsign", "Softsign(x)"),
    PLAIN("square", "Mul(x, x)"),
    PLAIN("tanhshrink", "Sub(x, Tanh(x))"),
    PLAIN("threshold", "Where(LessOrEqual(x, threshold), value, x)"),
    PLAIN("trunc", "Mul(Sign(x), Floor(Abs(x)))"),
    TEST("eq", "Equal(x, y)"),
    TEST("ge", "GreaterOrEqual(x, y)"),
    TEST("gt", "Greater(x, y)"),
    TEST("isfinite", "Not(Or(IsInf(x), IsNaN(x)))"),
    TEST("isinf", "IsInf(x)"),
    TEST("isnan", "IsNaN(x)"),
    TEST("le", "LessOrEqual(x, y)"),
    TEST("logical_and", "And(X, Y)"),
    TEST("logical_not", "Not(X)"),
    TEST("logical_or", "Or(X, Y)"),
    TEST("logical_xor", "Xor(X, Y)"),
    TEST("lt", "Less(x, y)"),
    TEST("ne", "Not(Equal(x, y))"),
    {"add", write_scaled, "Add"},
    {"bitwise_and", write_bitwise, "And(X, Y)"},
    {"bitwise_not", write_bitwise, "Not(X)"},
    {"bitwise_or", write_bitwise, "Or(X, Y)"},
    {"bitwise_xor", write_bitwise, "Xor(X, Y)"},
    {"channel_dropout", write_dropout},
    {"clamp", write_clamp},
    {"div", write_div},
    {"dropout", write_dropout},
    {"floor_divide", write_floor_divide},
    {"gelu", write_gelu},
    {"masked_fill", write_choice, "Where(Y, z, x)"},
    {"relu", write_relu},
    {"remainder", write_remainder},
    {"sub", write_scaled, "Sub"},
    {"where", write_choice, "Where(X, y, z)"},
    {0},
};
