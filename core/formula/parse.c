// Text to terms.
#include <ctype.h>
#include <math.h>

#include "base/hash.h"
#include "base/platform.h"
#include "core/formula/program.h"

static int complain(Builder *builder, const char *what) {
    if (!builder->error)
        builder->error = fail(BK_ERROR_ARGUMENT, "formula \"%s\": %s at \"%s\"", builder->text, what, builder->at);
    return 0;
}

static int add_term(Builder *builder, Term term) {
    Program *program = builder->program;
    if (builder->error)
        return 0;
    for (int i = 0; i < program->terms.count; i++) {
        const Term *old = &program->terms.items[i];
        if (old->code == term.code && old->constant == term.constant && !memcmp(old->args, term.args, sizeof term.args))
            return i;
    }
    if (program->terms.count == PROGRAM_MAX_TERMS)
        builder->error = fail(BK_ERROR_UNSUPPORTED, "a derivative of this order is too large for one kernel");
    else if (!ARRAY_PUSH(&program->terms, term))
        builder->error = out_of_memory();
    return builder->error ? 0 : program->terms.count - 1;
}

int build_term(Builder *builder, int code, int a, int b, int c) { return add_term(builder, (Term){code, {a, b, c}}); }

int build_constant(Builder *builder, double value) { return add_term(builder, (Term){CODE_CONSTANT, {0}, value}); }

void build_name(Builder *builder, const char *name, int length, int term) {
    if (builder->name_count == COUNT_OF(builder->names))
        complain(builder, "too many names");
    else
        builder->names[builder->name_count++] = (NamedTerm){name, length, term};
}

static void skip_spaces(Builder *builder) { builder->at += strspn(builder->at, " \n"); }

static bool take(Builder *builder, const char *symbol) {
    skip_spaces(builder);
    const size_t length = strlen(symbol);
    const bool doubled = length == 1 && strchr("|=", *symbol) && builder->at[0] && builder->at[1] == *symbol;
    if (builder->error || strncmp(builder->at, symbol, length) != 0 || doubled)
        return false;
    builder->at += length;
    return true;
}

static void expect(Builder *builder, const char *symbol) {
    if (!take(builder, symbol))
        complain(builder, "a missing mark");
}

// Of length 0 if none stands there.
static NamedTerm take_name(Builder *builder) {
    skip_spaces(builder);
    NamedTerm name = {builder->at};
    if (!isdigit((unsigned char)*builder->at))
        for (; isalnum((unsigned char)*builder->at) || *builder->at == '_'; builder->at++)
            name.length++;
    return name;
}

static bool spells(NamedTerm name, const char *word) {
    return strncmp(name.start, word, (size_t)name.length) == 0 && !word[name.length];
}

static int parse_call(Builder *builder, NamedTerm name) {
    int args[3] = {0}, count = 0;
    do
        args[count++] = build_expression(builder);
    while (count < 3 && take(builder, ","));
    expect(builder, ")");
    if (count == 1 && spells(name, "detach"))
        return build_term(builder, CODE_DETACH, args[0], 0, 0);
    FOR_DTYPES (lane)
        if (count == 1 && lane == dtype_lane(lane) && spells(name, dtype_name(lane)))
            return build_term(builder, CODE_CAST, args[0], lane, 0);
    for (int code = CODE_UNIFORM; code < CODE_COUNT; code++)
        if (count == code_arity(code) && spells(name, code_name(code)))
            return build_term(builder, code, args[0], args[1], args[2]);
    return complain(builder, "an unknown function, or a wrong number of arguments");
}

static int parse_factor(Builder *builder) {
    if (take(builder, "-")) {
        const int term = parse_factor(builder);
        const Term *operand = builder->error ? NULL : &builder->program->terms.items[term];
        if (operand && operand->code == CODE_CONSTANT && operand->constant != 0)
            return build_constant(builder, -operand->constant);
        return build_term(builder, CODE_NEG, term, 0, 0);
    }
    if (take(builder, "!")) {
        const int term = parse_factor(builder);
        return build_term(builder, CODE_EQ, term, build_constant(builder, 0), 0);
    }
    if (take(builder, "(")) {
        const int term = build_expression(builder);
        expect(builder, ")");
        return term;
    }
    const NamedTerm name = take_name(builder);
    if (!name.length) {
        char *end;
        const double value = parse_double(builder->at, &end);
        if (end == builder->at)
            return complain(builder, "no value");
        builder->at = end;
        return build_constant(builder, value);
    }
    if (take(builder, "("))
        return parse_call(builder, name);
    for (int i = builder->name_count - 1; i >= 0; i--)
        if (builder->names[i].length == name.length &&
            !memcmp(builder->names[i].start, name.start, (size_t)name.length))
            return builder->names[i].term;
    if (spells(name, "inf") || spells(name, "nan"))
        return build_constant(builder, *name.start == 'i' ? INFINITY : NAN);
    return complain(builder, "an unknown name");
}

static int parse_operators(Builder *builder, int level) {
    static const struct {
        const char *symbol;
        int level, code;
        bool swapped;
    } operators[] = {{"||", 0, CODE_OR}, {"&&", 1, CODE_AND}, {"==", 2, CODE_EQ},       {"!=", 2, CODE_NE},
                     {"<=", 3, CODE_LE}, {"<", 3, CODE_LT},   {">=", 3, CODE_LE, true}, {">", 3, CODE_LT, true},
                     {"+", 4, CODE_ADD}, {"-", 4, CODE_SUB},  {"*", 5, CODE_MUL},       {"/", 5, CODE_DIV}};
    if (level > 5)
        return parse_factor(builder);
    int left = parse_operators(builder, level + 1);
    for (int i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level != level || !take(builder, operators[i].symbol))
            continue;
        const int right = parse_operators(builder, level + 1);
        const bool swapped = operators[i].swapped;
        left = build_term(builder, operators[i].code, swapped ? right : left, swapped ? left : right, 0);
        i = -1;
    }
    return left;
}

int build_expression(Builder *builder) {
    const int condition = parse_operators(builder, 0);
    if (!take(builder, "?"))
        return condition;
    const int yes = build_expression(builder);
    expect(builder, ":");
    return build_term(builder, CODE_SELECT, condition, yes, build_expression(builder));
}

static void parse_statement(Builder *builder) {
    static const char *const reductions[] = {"", "sum", "max", "min", "mean", "variance"};
    const char *start = builder->at;
    const NamedTerm name = take_name(builder);
    if (name.length && take(builder, "=")) {
        build_name(builder, name.start, name.length, build_expression(builder));
        return;
    }
    Reduce reduce = REDUCE_NONE;
    for (int i = 1; i < COUNT_OF(reductions); i++)
        if (spells(name, reductions[i]) && take(builder, "("))
            reduce = (Reduce)i;
    if (!reduce)
        builder->at = start;
    const int term = build_expression(builder);
    if (reduce)
        expect(builder, ")");
    Program *program = builder->program;
    if (program->output_count == PROGRAM_MAX_OUTPUTS) {
        complain(builder, "too many outputs");
        return;
    }
    program->reduces[program->output_count] = reduce;
    program->outputs[program->output_count++] = term;
}

void program_find_reaches(Program *program) {
    uint32_t reaches[PROGRAM_MAX_TERMS] = {0};
    for (int i = 0; i < program->terms.count; i++) {
        const Term *term = &program->terms.items[i];
        if (term->code == CODE_LOAD)
            reaches[i] = 1U << term->args[0];
        for (int arg = 0; arg < term_arity(term) && term->code != CODE_DETACH; arg++)
            reaches[i] |= reaches[term->args[arg]];
    }
    for (int i = 0; i < program->output_count; i++) {
        const bool blocked = program->reduces[i] == REDUCE_MAX || program->reduces[i] == REDUCE_MIN;
        program->reaches[i] = blocked || program->outputs[i] == NO_TERM ? 0 : reaches[program->outputs[i]];
    }
}

static bk_error *parse(const char *text, Program *program) {
    Builder builder = {program, .text = text, .at = text};
    do {
        const NamedTerm name = take_name(&builder);
        if (name.length)
            build_name(&builder, name.start, name.length,
                       build_term(&builder, CODE_LOAD, program->input_count++, 0, 0));
    } while (program->input_count < PROGRAM_MAX_INPUTS && take(&builder, ","));
    expect(&builder, ":");
    do
        parse_statement(&builder);
    while (take(&builder, ";") && *builder.at);
    if (*builder.at || !program->output_count)
        complain(&builder, "an unexpected end");
    if (!builder.error)
        program_find_reaches(program);
    return builder.error;
}

typedef struct Parsed {
    struct Parsed *next;
    Program program;
    char text[];
} Parsed;

// The texts are the library's own, so their number is bounded. Entries are only ever added, which needs no lock.
bk_error *program_parse(const char *text, const Program **program) {
    static Parsed *_Atomic buckets[512];
    const size_t length = strlen(text);
    Parsed *_Atomic *bucket = &buckets[hash_bytes(text, length, 0) % COUNT_OF(buckets)];
    Parsed *parsed = *bucket;
    while (parsed && strcmp(parsed->text, text) != 0)
        parsed = parsed->next;
    if (!parsed) {
        if (!(parsed = calloc(1, sizeof *parsed + length + 1)))
            return out_of_memory();
        bk_error *error = parse(memcpy(parsed->text, text, length + 1), &parsed->program);
        if (error) {
            free(parsed->program.terms.items);
            free(parsed);
            return error;
        }
        while (!atomic_compare_exchange_weak(bucket, &parsed->next, parsed))
            ;
    }
    *program = &parsed->program;
    return NULL;
}
