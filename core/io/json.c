#include "core/io/json.h"

#include <stdio.h>

enum { MAX_VALUES = 4000000, MAX_NESTING = 16 };

// The length of the UTF-8 character at `at`, or 0 if there is none or it is NUL.
static size_t character_length(const unsigned char *at, size_t room) {
    if (at[0] < 0x80)
        return at[0] != 0;
    const size_t length = at[0] >= 0xf0 ? 4 : at[0] >= 0xe0 ? 3 : 2;
    if (at[0] < 0xc2 || at[0] > 0xf4 || length > room)
        return 0;
    for (size_t i = 1; i < length; i++)
        if ((at[i] & 0xc0) != 0x80)
            return 0;
    const int lowest = at[0] == 0xe0 ? 0xa0 : at[0] == 0xf0 ? 0x90 : 0x80;
    const int highest = at[0] == 0xed ? 0x9f : at[0] == 0xf4 ? 0x8f : 0xbf;
    return at[1] >= lowest && at[1] <= highest ? length : 0;
}

void text_add_utf8(Text *text, const char *bytes, size_t count) {
    text_add_bytes(text, "", 0);
    for (size_t at = 0, step; at < count; at += MAX(step, 1)) {
        const unsigned char *first = (const unsigned char *)bytes + at;
        if ((step = character_length(first, count - at)))
            text_add_bytes(text, first, step);
        else if (*first)
            text_add_bytes(text, (unsigned char[]){0xc0 | *first >> 6, 0x80 | (*first & 0x3f)}, 2);
        else
            text_add(text, "\xef\xbf\xbd");
    }
}

void text_add_json_bytes(Text *text, const char *bytes, size_t count) {
    const unsigned char *chars = (const unsigned char *)bytes;
    text_add_bytes(text, "\"", 1);
    for (size_t at = 0; at < count; at++) {
        if (chars[at] == 0xed && at + 2 < count && chars[at + 1] >= 0xa0) {
            text_add(text, "\\u%04x", 0xd000 | (chars[at + 1] & 0x3f) << 6 | (chars[at + 2] & 0x3f));
            at += 2;
        } else if (chars[at] < ' ' || chars[at] == '"' || chars[at] == '\\') {
            text_add(text, "\\u%04x", chars[at]);
        } else {
            text_add_bytes(text, &chars[at], 1);
        }
    }
    text_add_bytes(text, "\"", 1);
}

void text_add_real(Text *text, double real, bool is_brief) {
    char digits[40];
    int precision = is_brief ? 15 : 16;
    do
        snprintf(digits, sizeof digits, is_brief ? "%.*g" : "%.*e", precision, real);
    while (is_brief && precision++ < 17 && strtod(digits, NULL) != real);
    static const char portable[] = "0123456789+-aefin"; // all but the locale's decimal point
    const size_t whole = strspn(digits, portable), point = strcspn(digits + whole, portable);
    text_add(text, "%.*s%s%s", (int)whole, digits, point ? "." : "", digits + whole + point);
}

bk_error *json_check(const char *subject, const char *json, size_t length, int32_t code) {
    int depth = 0, values = 0;
    bool quoted = false, escaped = false;
    for (size_t at = 0, step; at < length; at += step) {
        const char c = json[at];
        step = character_length((const unsigned char *)json + at, length - at);
        if (!step || (escaped && length - at > 4 && memcmp(json + at, "u0000", 5) == 0))
            return fail(code, "%s is not UTF-8 text without NUL characters, at byte %zu", subject, at);
        quoted ^= c == '"' && !escaped;
        escaped = quoted && c == '\\' && !escaped;
        if (quoted)
            continue;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        values += c == ',' || c == '{' || c == '[';
        if (depth > MAX_NESTING)
            return fail(code, "%s nests deeper than the limit of %d", subject, MAX_NESTING);
        if (values > MAX_VALUES)
            return fail(code, "%s has more than the limit of %d values", subject, MAX_VALUES);
    }
    return NULL;
}
