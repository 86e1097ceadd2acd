// Writing JSON, and the limits on JSON in a file. nested/nested.h has the parser.
#pragma once

#include "base/text.h"
#include "core/context.h"

enum { MAX_JSON_BYTES = 100000000 };

// Adds bytes as text that a header can hold. A byte that is not UTF-8 is taken for Latin-1, and NUL becomes U+FFFD.
void text_add_utf8(Text *text, const char *bytes, size_t count);

// Quoted and escaped. The bytes may hold NUL and halves of surrogate pairs, as Python's strings may.
void text_add_json_bytes(Text *text, const char *bytes, size_t count);
// Digits that give the number back, whatever the locale. Unless `is_brief`, which is slower, there are 17 and an
// exponent.
void text_add_real(Text *text, double real, bool is_brief);

// Refuses what the parser lets through: bad text, and documents whose trees would exhaust the stack or the memory.
// Errors start with `subject`, such as "the header".
bk_error *json_check(const char *subject, const char *json, size_t length, int32_t code);
