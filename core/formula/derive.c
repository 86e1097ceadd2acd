// Reverse-mode differentiation of a program, which gives another program.
#include "core/formula/program.h"

static const char *const gradient_texts[CODE_DETACH + 1] = {[CODE_CAST] = "g",
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = (gradients),
                                                            INSTRUCTIONS(ROW)
#undef ROW
};

// Until unused readings are pruned, a load's argument is kind * READING_STEP + index.
enum { READING_STEP = 32 };

static int build_reading(Builder *builder, int kind, int index) {
    return build_term(builder, CODE_LOAD, kind * READING_STEP + index, 0, 0);
}

static void accumulate(Builder *builder, int *sum, int term) {
    *sum = *sum == NO_TERM ? term : build_term(builder, CODE_ADD, *sum, term, 0);
}

static int stored_output(const Program *program, const DerivativeKey *key, int term, Reduce reduce) {
    for (int i = 0; i < program->output_count; i++)
        if (program->outputs[i] == term && key->reduces[i] == reduce && key->stored_outputs >> i & 1)
            return i;
    return -1;
}

// The gradient that reaches one element's value from output `index`.
static int output_seed(Builder *builder, const Program *program, const DerivativeKey *key, int index) {
    const int grad = build_reading(builder, READS_OUTPUT_GRAD, index), value = program->outputs[index];
    if (key->reduces[index] == REDUCE_NONE || key->reduces[index] == REDUCE_SUM)
        return grad;
    const int share = build_term(builder, CODE_DIV, grad, build_reading(builder, READS_REDUCED_COUNT, 0), 0);
    if (key->reduces[index] == REDUCE_MEAN)
        return share;
    const int mean = stored_output(program, key, value, REDUCE_MEAN);
    if (mean < 0 && !builder->error)
        builder->error = fail(BK_ERROR_AUTOGRAD, "a variance has a gradient only beside its mean");
    const int deviation = build_term(builder, CODE_SUB, value, build_reading(builder, READS_OUTPUT, MAX(mean, 0)), 0);
    const int twice = build_term(builder, CODE_ADD, share, share, 0);
    return build_term(builder, CODE_MUL, deviation, twice, 0);
}

// `flows` marks the terms that depend on a wanted input.
static void pass_back(Builder *builder, const Program *program, const DerivativeKey *key, int position,
                      const bool *flows, int *sums) {
    static const char arg_names[] = "abc";
    const Term *term = &program->terms.items[position];
    const int output = stored_output(program, key, position, REDUCE_NONE);
    builder->name_count = 0;
    for (int arg = 0; arg < term_arity(term); arg++)
        build_name(builder, &arg_names[arg], 1, term->args[arg]);
    build_name(builder, "y", 1, output < 0 ? position : build_reading(builder, READS_OUTPUT, output));
    build_name(builder, "g", 1, sums[position]);
    builder->text = builder->at = gradient_texts[term->code];
    for (int arg = 0; arg < term_arity(term) && !builder->error; arg++) {
        builder->at += strspn(builder->at, " ");
        if (*builder->at && *builder->at != '|') {
            const int gradient = build_expression(builder);
            if (flows[term->args[arg]])
                accumulate(builder, &sums[term->args[arg]], gradient);
        }
        builder->at += *builder->at == '|';
    }
}

// Drops the terms that no output uses, and numbers the readings that remain.
static bk_error *prune(Derivative *derivative) {
    Program *program = &derivative->program;
    Term *terms = program->terms.items;
    int moved[PROGRAM_MAX_TERMS] = {0}, count = 0; // first whether a term is used, then where it went
    for (int i = 0; i < program->output_count; i++)
        if (program->outputs[i] != NO_TERM)
            moved[program->outputs[i]] = 1;
    for (int i = program->terms.count - 1; i >= 0; i--)
        for (int arg = 0; moved[i] && arg < term_arity(&terms[i]); arg++)
            moved[terms[i].args[arg]] = 1;
    for (int i = 0; i < program->terms.count; i++) {
        if (!moved[i])
            continue;
        Term term = terms[i];
        for (int arg = 0; arg < term_arity(&term); arg++)
            term.args[arg] = moved[term.args[arg]];
        if (term.code == CODE_LOAD) {
            if (program->input_count == PROGRAM_MAX_INPUTS)
                return fail(BK_ERROR_UNSUPPORTED, "a derivative of this order reads too many tensors for one kernel");
            derivative->readings[program->input_count] =
                (Reading){term.args[0] / READING_STEP, term.args[0] % READING_STEP};
            term.args[0] = program->input_count++;
        }
        terms[moved[i] = count++] = term;
    }
    program->terms.count = count;
    for (int i = 0; i < program->output_count; i++)
        if (program->outputs[i] != NO_TERM)
            program->outputs[i] = moved[program->outputs[i]];
    program_find_reaches(program);
    return NULL;
}

static bk_error *derive(const Program *program, Derivative *derivative) {
    const DerivativeKey *key = &derivative->key;
    Program *result = &derivative->program;
    Builder builder = {result};
    bool flows[PROGRAM_MAX_TERMS] = {0};
    int sums[PROGRAM_MAX_TERMS];
    for (int i = 0; i < PROGRAM_MAX_TERMS; i++)
        sums[i] = NO_TERM;
    for (int i = 0; i < program->terms.count; i++) {
        const Term *term = &program->terms.items[i];
        if (!ARRAY_PUSH(&result->terms, *term))
            return out_of_memory();
        flows[i] = term->code == CODE_LOAD && key->wanted_inputs >> term->args[0] & 1;
        for (int arg = 0; arg < term_arity(term) && gradient_texts[term->code]; arg++)
            flows[i] |= flows[term->args[arg]];
    }
    uint32_t reached = 0;
    for (int i = 0; i < program->output_count; i++)
        if (key->outputs_with_grad >> i & 1 && program->reaches[i]) {
            reached |= program->reaches[i];
            accumulate(&builder, &sums[program->outputs[i]], output_seed(&builder, program, key, i));
        }
    result->output_count = program->input_count;
    for (int i = 0; i < program->input_count; i++)
        result->outputs[i] = (key->wanted_inputs & reached) >> i & 1 ? build_constant(&builder, 0) : NO_TERM;
    for (int i = program->terms.count - 1; i >= 0; i--) {
        const Term *term = &program->terms.items[i];
        if (sums[i] == NO_TERM || !flows[i])
            continue;
        if (term->code == CODE_LOAD)
            result->outputs[term->args[0]] = sums[i];
        else
            pass_back(&builder, program, key, i, flows, sums);
    }
    return builder.error ? builder.error : prune(derivative);
}

bk_error *program_derive(const Program *program, const DerivativeKey *key, const Derivative **derivative) {
    Derivative *_Atomic *list = &((Program *)program)->derivatives;
    Derivative *found = *list;
    while (found && memcmp(&found->key, key, sizeof *key) != 0)
        found = found->next;
    if (!found) {
        if (!(found = calloc(1, sizeof *found)))
            return out_of_memory();
        found->key = *key;
        bk_error *error = derive(program, found);
        if (error) {
            free(found->program.terms.items);
            free(found);
            return error;
        }
        while (!atomic_compare_exchange_weak(list, &found->next, found))
            ;
    }
    *derivative = found;
    return NULL;
}
