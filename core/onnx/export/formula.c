// Writes out an op's formula as ONNX nodes, so that the op needs no rule of its own.
#include "core/formula/program.h"
#include "core/onnx/export/writer.h"

// How ONNX spells an instruction, in the notation of elementwise.c.
typedef struct {
    const char *floating, *integer; // null where it cannot
    unsigned bool_arguments;        // a bit for each argument that is wanted as a bool
    bool gives_bool;
} Spelling;

#define BOTH(text) text, text
// The sign bit, which tells -0 from 0.
#define NEGATIVE(v) "Less(Add(" v ", Reciprocal(" v ")), 0)"
// Equal sizes stand for 0 / 0 and inf / inf.
#define SLOPE "Where(Equal(Abs(x), Abs(y)), Mul(Sign(x), Sign(y)), Div(x, y))"
#define HALF_TURN "Where(" NEGATIVE("x") ", -3.141592653589793, 3.141592653589793)"

static const Spelling spellings[CODE_COUNT] = {
    [CODE_NEG] = {BOTH("Neg(x)")},
    [CODE_ABS] = {BOTH("Abs(x)")},
    [CODE_SIGN] = {BOTH("Sign(x)")},
    [CODE_FLOOR] = {"Floor(x)", "x"},
    [CODE_CEIL] = {"Ceil(x)", "x"},
    [CODE_ROUND] = {"Round(x)", "x"},
    [CODE_TRUNC] = {"Mul(Sign(x), Floor(Abs(x)))", "x"},
    [CODE_SQRT] = {"Sqrt(x)"},
    [CODE_RSQRT] = {"Reciprocal(Sqrt(x))"},
    [CODE_EXP] = {"Exp(x)"},
    [CODE_EXPM1] = {"Sub(Exp(x), 1)"},
    [CODE_LOG] = {"Log(x)"},
    [CODE_LOG1P] = {"Log(Add(x, 1))"},
    [CODE_SIN] = {"Sin(x)"},
    [CODE_COS] = {"Cos(x)"},
    [CODE_TAN] = {"Tan(x)"},
    [CODE_TANH] = {"Tanh(x)"},
    [CODE_ERF] = {"Erf(x)"},
    [CODE_SIGMOID] = {"Sigmoid(x)"},
    [CODE_RELU] = {"Relu(x)", "Max(x, 0)"},
    [CODE_ADD] = {BOTH("Add(x, y)")},
    [CODE_SUB] = {BOTH("Sub(x, y)")},
    [CODE_MUL] = {BOTH("Mul(x, y)")},
    [CODE_DIV] = {BOTH("Div(x, y)")},
    [CODE_FMOD] = {"Mod[fmod=1](x, y)", "Sub(x, Mul(Div(x, y), y))"},
    [CODE_POW] = {BOTH("Pow(x, y)")},
    [CODE_ATAN2] = {"Add(Atan(" SLOPE "), Where(" NEGATIVE("y") ", " HALF_TURN ", 0))"},
    [CODE_MAXIMUM] = {BOTH("Max(x, y)")},
    [CODE_MINIMUM] = {BOTH("Min(x, y)")},
    [CODE_EQ] = {BOTH("Equal(x, y)"), .gives_bool = true},
    [CODE_NE] = {BOTH("Not(Equal(x, y))"), .gives_bool = true},
    [CODE_LT] = {BOTH("Less(x, y)"), .gives_bool = true},
    [CODE_LE] = {BOTH("LessOrEqual(x, y)"), .gives_bool = true},
    [CODE_AND] = {BOTH("And(x, y)"), .bool_arguments = 3, .gives_bool = true},
    [CODE_OR] = {BOTH("Or(x, y)"), .bool_arguments = 3, .gives_bool = true},
    [CODE_SELECT] = {BOTH("Where(x, y, z)"), .bool_arguments = 1},
    [CODE_CLIP] = {BOTH("Where(Less(x, y), y, Where(Greater(x, z), z, x))")},
};

// A value of the ONNX graph.
typedef struct {
    Name name;
    DType dtype;
} Typed;

typedef struct {
    Writer *writer;
    const Program *program;
    int tensor_count; // the formula's inputs after these are the float attributes
    Typed *written;   // by lane, then by term
} FormulaWriter;

static Name as_type(Writer *writer, Typed value, DType dtype) {
    return add_cast(writer, value.name, value.dtype, dtype);
}

static Name write_input(const FormulaWriter *self, int input, DType lane) {
    Writer *writer = self->writer;
    if (input < self->tensor_count)
        return input_as(writer, input, lane);
    int position = self->tensor_count;
    for (const AttrSchema *row = writer->call->op->attrs; row && row->name; row++)
        if (row->type == ATTR_FLOAT && position++ == input)
            return add_scalar(writer, lane, attr_float(writer->call->attrs, row->name));
    return cannot(writer, "whose formula has too many inputs");
}

static int undetached(const Program *program, int position) {
    const Term *term = &program->terms.items[position];
    return term->code == CODE_DETACH ? undetached(program, term->args[0]) : position;
}

static Typed write_term(FormulaWriter *self, int position, DType lane);

static Typed write_afresh(FormulaWriter *self, const Term *term, DType lane) {
    Writer *writer = self->writer;
    if (term->code == CODE_LOAD)
        return (Typed){write_input(self, term->args[0], lane), lane};
    if (term->code == CODE_CONSTANT)
        return (Typed){add_scalar(writer, lane, term->constant), lane};
    if (term->code == CODE_DETACH || term->code == CODE_CAST)
        return write_term(self, term->args[0], term->code == CODE_CAST ? term->args[1] : lane);
    // A choice that only steers the gradient is left out. ONNX Runtime's Where would turn -0 into 0.
    if (term->code == CODE_SELECT &&
        undetached(self->program, term->args[1]) == undetached(self->program, term->args[2]))
        return write_term(self, term->args[1], lane);
    if (term->code == CODE_ERF && lane == BK_F64 && output_spec(writer, 0)->dtype != BK_F64)
        lane = BK_F32; // ONNX Runtime has it in no wider type
    const Spelling *spelling = &spellings[term->code];
    const char *text = dtype_is_float(lane) ? spelling->floating : spelling->integer;
    if (!text)
        return (Typed){cannot(writer, "whose formula has %s", code_name(term->code)), lane};
    Name arguments[3] = {0};
    for (int i = 0; i < term_arity(term); i++)
        arguments[i] =
            as_type(writer, write_term(self, term->args[i], lane), spelling->bool_arguments >> i & 1 ? BK_BOOL : lane);
    return (Typed){add_expression(writer, text, lane, arguments), spelling->gives_bool ? BK_BOOL : lane};
}

// As when a formula runs, a term is computed in the lane that its user asks for.
static Typed write_term(FormulaWriter *self, int position, DType lane) {
    Typed *written = &self->written[lane * self->program->terms.count + position];
    if (!written->name)
        *written = write_afresh(self, &self->program->terms.items[position], lane);
    return *written;
}

Name write_formula(Writer *writer) {
    const Op *op = writer->call->op;
    FormulaWriter self = {writer, .tensor_count = 1};
    if (!scope_check(writer->scope, program_parse(op->formula, &self.program)))
        return "";
    if (self.program->output_count != 1 || self.program->reduces[0])
        return cannot(writer, "%s", "");
    for (const char *at = op->inputs; *at; at++)
        self.tensor_count += *at == ',';
    self.written =
        scope_allocate(writer->scope, (size_t)DTYPE_LIMIT * (size_t)self.program->terms.count, sizeof(Typed));
    if (!self.written)
        return "";
    const DType promoted = writer->call->promoted;
    const DType lane = dtype_lane(op->floating && !dtype_is_float(promoted) ? BK_F32 : promoted);
    return as_type(writer, write_term(&self, self.program->outputs[0], lane), output_spec(writer, 0)->dtype);
}
