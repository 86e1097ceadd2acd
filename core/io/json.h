// JSON from a file, within limits. Errors start with `subject`, such as "the header".
#pragma once

#include <cjson/cJSON.h>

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
bk_error *json_check(const char *subject, const char *json, size_t length, int32_t code);

// The document must be an object. The caller gives the result to cJSON_Delete, even if the scope has failed.
cJSON *json_parse(Scope *scope, const char *subject, const char *json, size_t length);
