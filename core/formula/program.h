// A formula once it is parsed: a graph of untyped terms.
#pragma once

#include "backends/map.h"
#include "base/array.h"
#include "base/error.h"

enum { PROGRAM_MAX_INPUTS = MAP_MAX_OPERANDS, PROGRAM_MAX_OUTPUTS = MAP_MAX_OPERANDS, PROGRAM_MAX_TERMS = 600 };

// Beside a map's codes. CODE_LOAD reads input `a`, and CODE_CAST computes `a` in the lane `b`.
enum { CODE_DETACH = CODE_COUNT, NO_TERM = -1 };

typedef struct {
    int code, args[3];
    double constant;
} Term;

typedef struct Derivative Derivative;

// Kept for the life of the process, and never changed but for its list of derivatives.
typedef struct {
    ARRAY(Term) terms;
    int input_count, output_count;
    int outputs[PROGRAM_MAX_OUTPUTS];
    Reduce reduces[PROGRAM_MAX_OUTPUTS];
    uint32_t reaches[PROGRAM_MAX_OUTPUTS]; // the inputs that each output passes a gradient to, if only a zero
    Derivative *_Atomic derivatives;
} Program;

static inline int term_arity(const Term *term) { return term->code == CODE_DETACH ? 1 : code_arity(term->code); }

typedef struct {
    const char *start;
    int length, term;
} NamedTerm;

// Adds terms to a program. The first error sticks, and from then on every term is 0.
typedef struct {
    Program *program;
    bk_error *error;
    const char *text, *at;
    NamedTerm names[64];
    int name_count;
} Builder;

int build_term(Builder *builder, int code, int a, int b, int c);
int build_constant(Builder *builder, double value);
void build_name(Builder *builder, const char *name, int length, int term);
int build_expression(Builder *builder); // reads one from `at`
void program_find_reaches(Program *program);

bk_error *program_parse(const char *text, const Program **program);

// What a derivative reads in place of one of its own inputs.
typedef struct {
    enum { READS_INPUT, READS_OUTPUT, READS_OUTPUT_GRAD, READS_REDUCED_COUNT } kind;
    int index;
} Reading;

// Bit masks over the program's inputs and outputs, and how the outputs were reduced.
typedef struct {
    uint32_t wanted_inputs, stored_outputs, outputs_with_grad;
    uint8_t reduces[PROGRAM_MAX_OUTPUTS];
} DerivativeKey;

// Its output i is the gradient of input i before broadcasting is undone, or NO_TERM if that is not wanted.
struct Derivative {
    DerivativeKey key;
    Program program;
    Reading readings[PROGRAM_MAX_INPUTS];
    Derivative *next;
};

bk_error *program_derive(const Program *program, const DerivativeKey *key, const Derivative **derivative);
