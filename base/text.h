// A growing string. Running out of memory sticks, so that writers check once, at the end.
#pragma once

#include "base/error.h"

typedef struct {
    char *chars; // null until something is written
    size_t length, capacity;
    bool failed;
} Text;

void text_add(Text *text, const char *format, ...) PRINTF_LIKE(2);
void text_add_bytes(Text *text, const void *bytes, size_t count);
void text_add_json(Text *text, const char *string); // quoted and escaped
void text_free(Text *text);

static inline const char *text_chars(const Text *text) { return text->chars ? text->chars : ""; }

// "[2, 3, 4]", alive to the end of the full expression.
typedef struct {
    char chars[400];
} ListText;
ListText list_text(const int64_t *values, int count);
#define LIST_TEXT(values, count) (list_text(values, count).chars)
#define SHAPE_TEXT(shaped) LIST_TEXT((shaped)->shape, (shaped)->rank)
