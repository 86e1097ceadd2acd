// Reads the words and the arithmetic of declarations and prototypes.
#pragma once

#include "core/context.h"

typedef struct {
    char chars[48];
} Name;

typedef struct {
    Name name;
    bool whole; // an integer
} Symbol;

// Once the scope has failed, nothing more is accepted.
typedef struct {
    Scope *scope;
    const char *at;
    const Symbol *symbols;
    int symbol_count;
    const long double *values; // of the symbols; null while a text is only being checked
    int depth;
} Reader;

// Wide enough for every int64_t.
typedef struct {
    long double value;
    bool whole;
} Number;

bool accept_mark(Reader *reader, const char *mark);
bool accept_name(Reader *reader, Name *name);
// These fail the scope, saying what was expected and where.
void expect_mark(Reader *reader, const char *mark);
Name expect_name(Reader *reader, const char *role);
void expect_end(Reader *reader);

int find_symbol(const Reader *reader, const char *name); // -1 if there is none

// Numbers and symbols with + - * / and brackets. Division of integers rounds down.
Number read_expression(Reader *reader);

static inline bool name_is(const Name *name, const char *chars) { return strcmp(name->chars, chars) == 0; }
