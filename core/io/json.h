// JSON from a file, within limits. Errors start with `subject`, such as "the header".
#pragma once

#include <cjson/cJSON.h>

#include "core/context.h"

enum { MAX_JSON_BYTES = 100000000 };

// Refuses what the parser lets through: bad text, and documents whose trees would exhaust the stack or the memory.
bk_error *json_check(const char *subject, const char *json, size_t length, int32_t code);

// The document must be an object. The caller gives the result to cJSON_Delete, even if the scope has failed.
cJSON *json_parse(Scope *scope, const char *subject, const char *json, size_t length);
