#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool reserve(Text *text, size_t extra) {
    if (text->failed)
        return false;
    if (text->length + extra < text->capacity)
        return true;
    const size_t capacity = 2 * (text->length + extra) + 64;
    char *chars = realloc(text->chars, capacity);
    if (!chars) {
        text->failed = true;
        return false;
    }
    text->chars = chars;
    text->capacity = capacity;
    return true;
}

void text_add(Text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (length < 0 || !reserve(text, (size_t)length))
        return;
    va_start(arguments, format);
    vsnprintf(text->chars + text->length, (size_t)length + 1, format, arguments);
    va_end(arguments);
    text->length += (size_t)length;
}

void text_add_bytes(Text *text, const void *bytes, size_t count) {
    if (!reserve(text, count))
        return;
    if (count)
        memcpy(text->chars + text->length, bytes, count);
    text->length += count;
    text->chars[text->length] = '\0';
}

void text_add_json(Text *text, const char *string) {
    text_add(text, "\"");
    for (const unsigned char *c = (const unsigned char *)string; *c; c++) {
        if (*c == '"' || *c == '\\')
            text_add(text, "\\%c", *c);
        else if (*c < ' ')
            text_add(text, "\\u%04x", *c);
        else
            text_add_bytes(text, c, 1);
    }
    text_add(text, "\"");
}

void text_free(Text *text) {
    free(text->chars);
    *text = (Text){0};
}

ListText list_text(const int64_t *values, int count) {
    ListText text = {"["};
    size_t length = 1;
    for (int i = 0; i < count && length + 26 < sizeof text.chars; i++)
        length += (size_t)snprintf(text.chars + length, 24, "%s%" PRId64, i ? ", " : "", values[i]);
    text.chars[length] = ']';
    return text;
}
