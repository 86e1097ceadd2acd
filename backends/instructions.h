// The elementwise instructions. Scalar C, CUDA text, the formula parser and the gradients all come from these rows.
//
// `a`, `b` and `c` are the arguments. The float column is type-generic C (tgmath.h) that is also CUDA C++, with
// `real` for the lane's type; the integer column works on int64_t and wraps through `wide` (uint64_t). NO_INT marks
// what is never asked of integers. Truth is 1 or 0, in the lane of the arguments.
//
// The last column holds one formula for each argument's gradient, parted by "|", in which `y` is the instruction's
// own value and `g` the gradient of that. An empty one is zero.
#pragma once

#define NO_INT 0

// clang-format off
#define INSTRUCTIONS(ROW) \
    /*  CODE     name    arity float                              integer                gradients */ \
    ROW(NEG,     neg,     1, -a,                                  -(wide)a,              "-g") \
    ROW(ABS,     abs,     1, fabs(a),                             a < 0 ? -(wide)a : (wide)a, "g * sign(a)") \
    ROW(SIGN,    sign,    1, (a > 0) - (a < 0),                   (a > 0) - (a < 0),     "") \
    ROW(FLOOR,   floor,   1, floor(a),                            a,                     "") \
    ROW(CEIL,    ceil,    1, ceil(a),                             a,                     "") \
    ROW(ROUND,   round,   1, rint(a),                             a,                     "") \
    ROW(TRUNC,   trunc,   1, trunc(a),                            a,                     "") \
    ROW(SQRT,    sqrt,    1, sqrt(a),                             NO_INT,                "g / (2 * y)") \
    ROW(RSQRT,   rsqrt,   1, 1 / sqrt(a),                         NO_INT,                "-0.5 * y * y * y * g") \
    ROW(EXP,     exp,     1, exp(a),                              NO_INT,                "g * y") \
    ROW(EXPM1,   expm1,   1, expm1(a),                            NO_INT,                "g * (y + 1)") \
    ROW(LOG,     log,     1, log(a),                              NO_INT,                "g / a") \
    ROW(LOG1P,   log1p,   1, log1p(a),                            NO_INT,                "g / (1 + a)") \
    ROW(SIN,     sin,     1, sin(a),                              NO_INT,                "g * cos(a)") \
    ROW(COS,     cos,     1, cos(a),                              NO_INT,                "-g * sin(a)") \
    ROW(TAN,     tan,     1, tan(a),                              NO_INT,                "g * (1 + y * y)") \
    ROW(TANH,    tanh,    1, tanh(a),                             NO_INT,                "g * (1 - y * y)") \
    ROW(ERF,     erf,     1, erf(a),                              NO_INT,                "g * 1.1283791670955126 * exp(-a * a)") \
    ROW(SIGMOID, sigmoid, 1, 1 / (1 + exp(-a)),                   NO_INT,                "g * y * (1 - y)") \
    ROW(RELU,    relu,    1, a < 0 ? 0 : a,                       a < 0 ? 0 : a,         "y <= 0 ? 0 : g") \
    ROW(ADD,     add,     2, a + b,                               (wide)a + (wide)b,     "g | g") \
    ROW(SUB,     sub,     2, a - b,                               (wide)a - (wide)b,     "g | -g") \
    ROW(MUL,     mul,     2, a * b,                               (wide)a * (wide)b,     "g * b | g * a") \
    ROW(DIV,     div,     2, a / b,                               b == 0 ? 0 : b == -1 ? -(wide)a : (wide)(a / b), "g / b | -g * (a / b / b)") \
    ROW(FMOD,    fmod,    2, fmod(a, b),                          b == 0 || b == -1 ? 0 : a % b, "g | -g * trunc(a / b)") \
    ROW(POW,     pow,     2, pow(a, b),                           int_power(a, b),       "b == 0 ? 0 : g * (b * pow(a, b - 1)) | a == 0 && b >= 0 ? 0 : g * y * log(a)") \
    ROW(ATAN2,   atan2,   2, atan2(a, b),                         NO_INT,                "g * b / (a * a + b * b) | -g * a / (a * a + b * b)") \
    ROW(MAXIMUM, maximum, 2, a > b || a != a ? a : b,             a > b ? a : b,         "a == b ? 0.5 * g : a < b ? 0 : g | a == b ? 0.5 * g : a > b ? 0 : g") \
    ROW(MINIMUM, minimum, 2, a < b || a != a ? a : b,             a < b ? a : b,         "a == b ? 0.5 * g : a > b ? 0 : g | a == b ? 0.5 * g : a < b ? 0 : g") \
    ROW(EQ,      eq,      2, a == b,                              a == b,                "") \
    ROW(NE,      ne,      2, a != b,                              a != b,                "") \
    ROW(LT,      lt,      2, a < b,                               a < b,                 "") \
    ROW(LE,      le,      2, a <= b,                              a <= b,                "") \
    ROW(AND,     both,    2, a != 0 && b != 0,                    a != 0 && b != 0,      "") \
    ROW(OR,      either,  2, a != 0 || b != 0,                    a != 0 || b != 0,      "") \
    ROW(BIT_AND, bit_and, 2, 0,                                   a & b,                 "") \
    ROW(BIT_OR,  bit_or,  2, 0,                                   a | b,                 "") \
    ROW(BIT_XOR, bit_xor, 2, 0,                                   a ^ b,                 "") \
    ROW(SELECT,  select,  3, a != 0 ? b : c,                      a != 0 ? b : c,        "| a ? g : 0 | a ? 0 : g") \
    ROW(CLIP,    clip,    3, a < b ? b : a > c ? c : a,           a < b ? b : a > c ? c : a, "y <= b || y >= c ? 0 : g")
// clang-format on
