// JSON as a nested value.
#include <errno.h>

#include "base/platform.h"
#include "core/io/json.h"
#include "core/io/nested/nested.h"

// A dictionary takes three levels of JSON, as in {"dict": [[key, item]]}, and some kinds take more.
enum { MAX_JSON_NESTING = 6 * MAX_VALUE_NESTING };

typedef struct {
    Scope *scope;
    const char *subject;
    bool is_from_python; // see nested_parse_json
    const char *start, *at;
    int64_t count;
} Parser;

static bool expect(Parser *parser, bool condition) {
    return REQUIRE(parser->scope, condition, BK_ERROR_FORMAT, "%s is not valid JSON, at byte %td", parser->subject,
                   parser->at - parser->start);
}

static bool take(Parser *parser, const char *word) {
    parser->at += strspn(parser->at, " \t\r\n");
    const bool found = strncmp(parser->at, word, strlen(word)) == 0;
    parser->at += found ? strlen(word) : 0;
    return found;
}

// The code of "\uXXXX", or -1.
static int escaped_code(const char *at) {
    char digits[5] = {0};
    if (at[0] != '\\' || at[1] != 'u')
        return -1;
    strncpy(digits, at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int)strtol(digits, NULL, 16) : -1;
}

static void add_character(Text *text, int code) {
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    unsigned char bytes[4] = {(unsigned char)(leads[more] | code >> 6 * more)};
    for (int i = 1; i <= more; i++)
        bytes[i] = (unsigned char)(0x80 | (code >> 6 * (more - i) & 0x3f));
    text_add_bytes(text, bytes, (size_t)more + 1);
}

static void parse_escape(Parser *parser, Text *text) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    int code = escaped_code(parser->at);
    if (code < 0) {
        const char *letter = parser->at[1] ? strchr(letters, parser->at[1]) : NULL;
        if (expect(parser, letter)) {
            add_character(text, meanings[letter - letters]);
            parser->at += 2;
        }
        return;
    }
    parser->at += strlen("\\uXXXX");
    const int second = code >= 0xd800 && code < 0xdc00 ? escaped_code(parser->at) : -1;
    if (second >= 0xdc00 && second < 0xe000) {
        code = 0x10000 + ((code - 0xd800) << 10) + (second - 0xdc00);
        parser->at += strlen("\\uXXXX");
    }
    const bool is_half = code >= 0xd800 && code < 0xe000;
    if (expect(parser, !is_half || parser->is_from_python))
        add_character(text, code);
}

// After the opening quote.
static Nested *parse_string(Parser *parser) {
    Text text = {0};
    while (*parser->at != '"' && expect(parser, *parser->at)) {
        const size_t plain = strcspn(parser->at, "\"\\");
        text_add_bytes(&text, parser->at, plain);
        parser->at += plain;
        if (*parser->at == '\\')
            parse_escape(parser, &text);
    }
    parser->at += *parser->at == '"';
    return nested_text(parser->scope, &text);
}

static Nested *parse_number(Parser *parser) {
    const char *start = parser->at;
    const size_t whole = strspn(start, "-0123456789"), length = strspn(start, "-+0123456789.eE");
    char *end;
    errno = 0;
    const int64_t integer = strtoll(start, &end, 10);
    const bool fits = errno != ERANGE;
    Nested *value;
    if (whole < length || (!fits && !parser->is_from_python))
        value = nested_real(parser->scope, parse_double(start, &end));
    else
        value =
            fits ? nested_integer(parser->scope, BK_VALUE_INT, integer) : nested_string(parser->scope, start, length);
    if (expect(parser, length && end == start + length))
        parser->at = end;
    return value;
}

static Nested *parse_value(Parser *parser, int depth);

// After the opening bracket.
static Nested *parse_container(Parser *parser, int32_t kind, const char *closer, int depth) {
    NestedList parts = {0};
    while (!take(parser, closer) && expect(parser, !parts.count || take(parser, ","))) {
        if (kind == BK_VALUE_DICT && expect(parser, take(parser, "\""))) {
            nested_append(parser->scope, &parts, parse_string(parser));
            expect(parser, take(parser, ":"));
        }
        nested_append(parser->scope, &parts, parse_value(parser, depth + 1));
    }
    return nested_collect(parser->scope, kind, &parts);
}

static Nested *parse_value(Parser *parser, int depth) {
    Scope *scope = parser->scope;
    if (!REQUIRE(scope, depth <= MAX_JSON_NESTING, BK_ERROR_FORMAT, "%s nests deeper than the limit of %d",
                 parser->subject, MAX_VALUE_NESTING) ||
        !REQUIRE(scope, ++parser->count <= MAX_NESTED_VALUES, BK_ERROR_UNSUPPORTED,
                 "%s has more than the limit of %d values", parser->subject, MAX_NESTED_VALUES) ||
        take(parser, "null"))
        return nested_none();
    if (take(parser, "\""))
        return parse_string(parser);
    if (take(parser, "["))
        return parse_container(parser, BK_VALUE_LIST, "]", depth);
    if (take(parser, "{"))
        return parse_container(parser, BK_VALUE_DICT, "}", depth);
    const bool is_true = take(parser, "true");
    return is_true || take(parser, "false") ? nested_integer(scope, BK_VALUE_BOOL, is_true) : parse_number(parser);
}

static Nested *parse_document(Scope *scope, const char *subject, const char *json, bool is_from_python) {
    Parser parser = {scope, subject, is_from_python, json, json};
    Nested *value = parse_value(&parser, 0);
    take(&parser, ""); // skips the space at the end
    return expect(&parser, !*parser.at) ? value : nested_none();
}

Nested *nested_parse_json(Scope *scope, const char *json) { return parse_document(scope, "it", json, true); }

const Nested *json_parse(Scope *scope, const char *subject, const char *json, size_t length) {
    char *terminated = scope_allocate(scope, length + 1, 1);
    if (!terminated || !scope_check(scope, json_check(subject, json, length, BK_ERROR_FORMAT)))
        return nested_none();
    const Nested *root = parse_document(scope, subject, memcpy(terminated, json, length), false);
    REQUIRE(scope, root->kind == BK_VALUE_DICT, BK_ERROR_FORMAT, "%s is not a JSON object", subject);
    return root;
}

const Nested *json_member(const Nested *object, const char *key) {
    const Nested *found = object->kind == BK_VALUE_DICT ? nested_find(object, key) : NULL;
    return found ? found : nested_none();
}
