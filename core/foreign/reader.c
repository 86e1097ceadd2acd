#include "core/foreign/reader.h"

#include <math.h>

#include "base/platform.h"

enum { MAX_DEPTH = 32 };

static const char digits[] = "0123456789";
static const char name_chars[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

static bool skip_blanks(Reader *reader) {
    reader->at += strspn(reader->at, " \t\r\n");
    return !reader->scope->error;
}

static void complain(Reader *reader, const char *quote, const char *expected) {
    if (*reader->at)
        refuse(reader->scope, BK_ERROR_ARGUMENT, "expected %s%s%s at \"%.30s\"", quote, expected, quote, reader->at);
    else
        refuse(reader->scope, BK_ERROR_ARGUMENT, "expected %s%s%s at the end", quote, expected, quote);
}

bool accept_mark(Reader *reader, const char *mark) {
    if (!skip_blanks(reader) || strncmp(reader->at, mark, strlen(mark)) != 0)
        return false;
    reader->at += strlen(mark);
    return true;
}

bool accept_name(Reader *reader, Name *name) {
    if (!skip_blanks(reader) || strspn(reader->at, digits))
        return false;
    const size_t length = strspn(reader->at, name_chars);
    if (!length || !REQUIRE(reader->scope, length < sizeof name->chars, BK_ERROR_ARGUMENT,
                            "the name \"%.30s...\" is too long", reader->at))
        return false;
    *name = (Name){""};
    memcpy(name->chars, reader->at, length);
    reader->at += length;
    return true;
}

void expect_mark(Reader *reader, const char *mark) {
    if (!accept_mark(reader, mark))
        complain(reader, "\"", mark);
}

Name expect_name(Reader *reader, const char *role) {
    Name name = {""};
    if (!accept_name(reader, &name))
        complain(reader, "", role);
    return name;
}

void expect_end(Reader *reader) {
    if (skip_blanks(reader) && *reader->at)
        complain(reader, "", "nothing more");
}

int find_symbol(const Reader *reader, const char *name) {
    for (int i = 0; i < reader->symbol_count; i++)
        if (name_is(&reader->symbols[i].name, name))
            return i;
    return -1;
}

static Number read_symbol(Reader *reader, const Name *name) {
    const int found = find_symbol(reader, name->chars);
    if (found >= 0)
        return (Number){reader->values ? reader->values[found] : 1, reader->symbols[found].whole};
    Text known = {0};
    for (int i = 0; i < reader->symbol_count; i++)
        text_add(&known, "%s%s", i ? ", " : ". It knows ", reader->symbols[i].name.chars);
    refuse(reader->scope, BK_ERROR_ARGUMENT, "\"%s\" is not a number that the declaration gives%s", name->chars,
           text_chars(&known));
    text_free(&known);
    return (Number){0};
}

static Number read_literal(Reader *reader) {
    char *end;
    const double value = parse_double(reader->at, &end);
    const size_t length = (size_t)(end - reader->at);
    if (!length)
        complain(reader, "", "a number or a name");
    const bool whole = strspn(reader->at, digits) == length;
    const Number number = {whole ? (long double)strtoull(reader->at, NULL, 10) : value, whole};
    reader->at = end;
    return number;
}

static Number read_factor(Reader *reader) {
    Number number = {0};
    Name name;
    if (!REQUIRE(reader->scope, reader->depth < MAX_DEPTH, BK_ERROR_ARGUMENT, "an expression nests too deeply"))
        return number;
    reader->depth++;
    if (accept_mark(reader, "-")) {
        number = read_factor(reader);
        number.value = -number.value;
    } else if (accept_mark(reader, "(")) {
        number = read_expression(reader);
        expect_mark(reader, ")");
    } else {
        number = accept_name(reader, &name) ? read_symbol(reader, &name) : read_literal(reader);
    }
    reader->depth--;
    return number;
}

static Number read_product(Reader *reader) {
    Number left = read_factor(reader);
    for (bool divides; (divides = accept_mark(reader, "/")) || accept_mark(reader, "*");) {
        const Number right = read_factor(reader);
        left.whole &= right.whole;
        left.value = divides ? left.value / right.value : left.value * right.value;
        if (left.whole)
            left.value = floorl(left.value);
    }
    return left;
}

Number read_expression(Reader *reader) {
    Number left = read_product(reader);
    for (bool subtracts; (subtracts = accept_mark(reader, "-")) || accept_mark(reader, "+");) {
        const Number right = read_product(reader);
        left.whole &= right.whole;
        left.value += subtracts ? -right.value : right.value;
    }
    return left;
}
