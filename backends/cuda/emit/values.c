// A map's instructions as CUDA statements.
#include "backends/cuda/emit/emitter.h"

static const char *function_body(int code, DType lane) {
    static const char *const bodies[CODE_COUNT][2] = {
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = {#floating, #integer},
        INSTRUCTIONS(ROW)
#undef ROW
    };
    // Within 2 ulps. A division that rounds correctly is a subroutine, slow to compile and to run.
    if (code == CODE_RSQRT && lane != BK_I64)
        return "rsqrt(a)";
    if (code == CODE_SIGMOID && lane == BK_F32)
        return "__fdividef(1, 1 + exp(-a))";
    const char *body = bodies[code][lane == BK_I64];
    return body && strcmp(body, "NO_INT") == 0 ? "0" : body;
}

void write_functions(Emitter *e) {
    bool written[CODE_COUNT][DTYPE_LIMIT] = {0};
    for (int i = 0; i < e->map->length; i++) {
        const int code = e->map->code[i].code, lane = e->map->code[i].lane;
        const char *type = cuda_type(lane), *body = function_body(code, lane);
        if (!e->used[i] || !body || written[code][lane])
            continue;
        written[code][lane] = true;
        WRITE("static INLINE %s %s_%s(%s a, %s b = 0, %s c = 0) { typedef %s real; return %s; }\n", type,
              code_name(code), type, type, type, type, type, body);
    }
}

static void write_load(Emitter *e, int operand, const char *lane) {
    const Operand *o = &e->map->operands[operand];
    const int varies = operand_varies(e, operand), layout = e->layouts[operand];
    const Name arg = arg_text(e, operand);
    if (o->kind == OPERAND_MEMORY)
        WRITE("%sx%d.get<%s>(%s)", varies & BY_LOOP ? "in." : "", operand, lane, varies & BY_LANE ? "i" : "0");
    else if (o->kind == OPERAND_INDEX)
        WRITE("convert<%s>(%s + (%s%d + %s * step%d()))", lane, arg.chars, varies & BY_LOOP ? "in.at" : "fixed", layout,
              !(varies & BY_LANE)          ? "0"
              : e->walk->role == ROLE_ROWS ? "column_of(i)"
                                           : "i",
              layout);
    else
        WRITE("convert<%s>(%s(%s))", lane, o->dtype == BK_F64 ? "__longlong_as_double" : "i64", arg.chars);
}

// Whether rounding the value to `dtype` would change nothing.
static bool is_exact(const Map *map, int value, DType dtype) {
    const Instruction *in = &map->code[value];
    switch (in->code) {
    case CODE_LOAD:
        return map->operands[in->a].kind == OPERAND_MEMORY && map->operands[in->a].dtype == dtype;
    case CODE_CONSTANT:
        return in->constant == 0;
    case CODE_CAST:
        return in->b == dtype;
    case CODE_RELU:
        return is_exact(map, in->a, dtype);
    case CODE_SELECT:
        return map->code[in->b].code != CODE_SELECT && is_exact(map, in->b, dtype) && is_exact(map, in->c, dtype);
    default:
        return false;
    }
}

// The x of an instruction that is 1 + erf(x) in f32, or -1.
static int one_plus_erf_argument(const Map *map, const Instruction *in) {
    for (int side = 0; side < 2 && in->code == CODE_ADD && in->lane == BK_F32; side++) {
        const Instruction *one = &map->code[argument(in, side)], *erf = &map->code[argument(in, !side)];
        if (one->code == CODE_CONSTANT && one->constant == 1 && erf->code == CODE_ERF)
            return erf->a;
    }
    return -1;
}

static void write_instruction(Emitter *e, int i) {
    const Instruction *in = &e->map->code[i];
    const char *lane = cuda_type(in->lane);
    int64_t bits;
    WRITE("%s%s = ", e->varies[i] & BY_LANE ? "EACH(i, LANES) " : "", value_text(e, i).chars);
    const int erf_argument = one_plus_erf_argument(e->map, in);
    if (erf_argument >= 0) {
        WRITE("one_plus_erf(%s);\n", value_text(e, erf_argument).chars);
        return;
    }
    switch (in->code) {
    case CODE_LOAD:
        write_load(e, in->a, lane);
        break;
    case CODE_CONSTANT:
        memcpy(&bits, &in->constant, sizeof bits);
        WRITE(in->lane == BK_I64 ? "%s(0x%" PRIx64 "ULL)" : "%s(__longlong_as_double(0x%" PRIx64 "ULL))", lane,
              (uint64_t)(in->lane == BK_I64 ? float_to_int(in->constant) : bits));
        break;
    case CODE_CAST:
        if (in->lane == BK_F32 && e->map->code[in->a].lane == BK_F32 && is_exact(e->map, in->a, in->b))
            WRITE("%s", value_text(e, in->a).chars);
        else
            WRITE("rounded<%s, %s>(%s)", lane, cuda_type(in->b), value_text(e, in->a).chars);
        break;
    case CODE_UNIFORM:
        WRITE("uniform<%s>(%s, %s)", lane, value_text(e, in->a).chars, value_text(e, in->b).chars);
        break;
    case CODE_CHECK:
        if (e->varies[i] & BY_LANE)
            WRITE("i >= %s ? 0 : ", e->valid.chars);
        WRITE("checked(%s, %s, words[FAULT])", value_text(e, in->a).chars, value_text(e, in->b).chars);
        break;
    default:
        WRITE("%s_%s(", code_name(in->code), lane);
        for (int a = 0; a < code_arity(in->code); a++)
            WRITE("%s%s", a ? ", " : "", value_text(e, argument(in, a)).chars);
        WRITE(")");
    }
    WRITE(";\n");
}

void declare_values(Emitter *e, int by_loop) {
    for (int i = 0; i < e->map->length; i++)
        if (e->used[i] && (e->varies[i] & BY_LOOP) == by_loop)
            WRITE("%s v%d%s;\n", cuda_type(e->map->code[i].lane), i, e->varies[i] & BY_LANE ? "[LANES]" : "");
}

void write_instructions(Emitter *e, int by_loop) {
    for (int i = 0; i < e->map->length; i++)
        if (e->used[i] && (e->varies[i] & BY_LOOP) == by_loop)
            (e->map->code[i].code == CODE_ROW ? write_row_reduction : write_instruction)(e, i);
}
