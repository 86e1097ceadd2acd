// Attribute values, and checking them against a schema.
#include "core/ops/attrs.h"

#include <math.h>
#include <stdio.h>

#include "core/tensor/complex.h"

Attr ints_attr(const char *name, const int64_t *values, int count) {
    Attr attr = {name, VALUE_INTS, MIN(count, ATTR_MAX_VALUES)};
    for (int i = 0; i < attr.count; i++)
        attr.ints[i] = values[i];
    return attr;
}

Attr floats_attr(const char *name, const double *values, int count) {
    Attr attr = {name, VALUE_FLOATS, MIN(count, ATTR_MAX_VALUES)};
    for (int i = 0; i < attr.count; i++)
        attr.floats[i] = values[i];
    return attr;
}

Attr int_attr(const char *name, int64_t value) { return ints_attr(name, &value, 1); }
Attr float_attr(const char *name, double value) { return floats_attr(name, &value, 1); }

Attr string_attr(const char *name, const char *value) {
    Attr attr = {name, VALUE_STRING, 1};
    snprintf(attr.string, sizeof attr.string, "%s", value);
    return attr;
}

Attr device_attr(const char *name, Device *device) {
    return (Attr){name, device ? VALUE_DEVICE : VALUE_ABSENT, device != NULL, .device = device};
}

static const char *const type_names[] = {"int", "ints", "float", "floats", "flag", "choice", "dtype", "device", "text"};

// The position of `word` among the choices, or -1. A null word gives their number.
static int find_choice(const char *choices, const char *word) {
    int position = 0;
    for (const char *at = choices; *at; position++) {
        const size_t length = strcspn(at, "|");
        if (word && strlen(word) == length && !strncmp(at, word, length))
            return position;
        at += length + (at[length] == '|');
    }
    return word ? -1 : position;
}

static void resolve_word(Scope *scope, const AttrSchema *row, Attr *attr) {
    const Attr word = *attr;
    Device *device = NULL;
    if (row->type == ATTR_CHOICE) {
        *attr = int_attr(row->name, find_choice(row->choices, word.string));
        REQUIRE(scope, attr->ints[0] >= 0, BK_ERROR_ARGUMENT, "%s is '%s', but must be one of %s", row->name,
                word.string, row->choices);
    } else if (row->type == ATTR_DTYPE) {
        *attr = int_attr(row->name, dtype_from_name(word.string));
        REQUIRE(scope, attr->ints[0], BK_ERROR_TYPE, "%s is '%s', which is no element type", row->name, word.string);
    } else if (row->type == ATTR_DEVICE && scope_check(scope, device_open(word.string, &device))) {
        *attr = device_attr(row->name, device);
    }
}

static void check_value(Scope *scope, const AttrSchema *row, double value) {
    const char *need = NULL;
    if (row->rules & ATTR_POSITIVE && !(value > 0))
        need = "be positive";
    else if (row->rules & ATTR_NOT_NEGATIVE && !(value >= 0))
        need = "not be negative";
    else if (row->type == ATTR_FLAG && value != 0 && value != 1)
        need = "be 0 or 1";
    else if (row->type == ATTR_CHOICE && (value < 0 || value >= find_choice(row->choices, NULL)))
        need = "be one of its choices";
    else if (row->type == ATTR_DTYPE && !dtype_is_valid(float_to_int(value)))
        need = dtype_is_complex(float_to_int(value)) ? "not be complex" : "be an element type";
    REQUIRE(scope, !need, BK_ERROR_ARGUMENT, "%s is %.15g, but must %s", row->name, value, need);
}

static void resolve_value(Scope *scope, const AttrSchema *row, Attr *attr) {
    const bool floating = row->type == ATTR_FLOAT || row->type == ATTR_FLOATS;
    attr->name = row->name;
    if (row->type == ATTR_TEXT) {
        REQUIRE(scope, attr->kind == VALUE_STRING, BK_ERROR_ARGUMENT, "%s must be a text", row->name);
        return;
    }
    if (attr->kind == VALUE_STRING)
        resolve_word(scope, row, attr);
    if (floating && attr->kind == VALUE_INTS) {
        for (int i = 0; i < attr->count; i++)
            attr->floats[i] = (double)attr->ints[i];
        attr->kind = VALUE_FLOATS;
    }
    const AttrValueKind kind = floating ? VALUE_FLOATS : row->type == ATTR_DEVICE ? VALUE_DEVICE : VALUE_INTS;
    const bool list = row->type == ATTR_INTS || row->type == ATTR_FLOATS;
    if (!REQUIRE(scope, (attr->kind == kind || !attr->count) && (list || attr->count == 1), BK_ERROR_ARGUMENT,
                 "%s must be %s%s", row->name, list ? "a list of " : "one ", type_names[row->type]))
        return;
    attr->kind = kind;
    for (int i = 0; i < attr->count && kind != VALUE_DEVICE; i++)
        check_value(scope, row, floating ? attr->floats[i] : (double)attr->ints[i]);
}

static bool has_default(const AttrSchema *row) {
    return !(row->rules & (ATTR_OPTIONAL | ATTR_REQUIRED)) && row->type != ATTR_DTYPE && row->type != ATTR_DEVICE &&
           row->type != ATTR_TEXT;
}

static void refuse_unknown(Scope *scope, const AttrSchema *schema, const char *name) {
    Text known = {0};
    for (const AttrSchema *row = schema; row && row->name; row++)
        text_add(&known, "%s%s", row == schema ? "" : ", ", row->name);
    refuse(scope, BK_ERROR_ARGUMENT, "there is no attribute '%s'. It takes %s", name,
           known.chars ? known.chars : "none");
    text_free(&known);
}

Attrs attrs_resolve(Scope *scope, const AttrSchema *schema, Attrs given, Attr resolved[MAX_ATTRS]) {
    int count = 0;
    for (; schema && schema[count].name && count < MAX_ATTRS; count++) {
        const AttrSchema *row = &schema[count];
        const bool floating = row->type == ATTR_FLOAT || row->type == ATTR_FLOATS;
        if (!has_default(row))
            resolved[count] = (Attr){row->name, VALUE_ABSENT};
        else
            resolved[count] =
                floating ? float_attr(row->name, row->fallback) : int_attr(row->name, (int64_t)row->fallback);
    }
    const Attrs result = {resolved, count};
    for (int i = 0; i < given.count; i++) {
        const Attr *slot = attr_find(result, given.items[i].name);
        if (given.items[i].kind == VALUE_ABSENT)
            continue;
        if (!slot->name || !schema) {
            refuse_unknown(scope, schema, given.items[i].name);
            continue;
        }
        resolved[slot - resolved] = given.items[i];
        resolve_value(scope, &schema[slot - resolved], &resolved[slot - resolved]);
    }
    for (int i = 0; i < count; i++)
        REQUIRE(scope, !(schema[i].rules & ATTR_REQUIRED) || resolved[i].kind != VALUE_ABSENT, BK_ERROR_ARGUMENT,
                "the attribute '%s' is required", schema[i].name);
    return result;
}

const Attr *attr_find(Attrs attrs, const char *name) {
    static const Attr absent = {NULL, VALUE_ABSENT};
    for (int i = 0; i < attrs.count; i++)
        if (*attrs.items[i].name == *name && strcmp(attrs.items[i].name, name) == 0)
            return &attrs.items[i];
    return &absent;
}

bool attr_given(Attrs attrs, const char *name) { return attr_find(attrs, name)->kind != VALUE_ABSENT; }
int64_t attr_int(Attrs attrs, const char *name) { return attr_find(attrs, name)->ints[0]; }
double attr_float(Attrs attrs, const char *name) { return attr_find(attrs, name)->floats[0]; }
Device *attr_device(Attrs attrs, const char *name) { return attr_find(attrs, name)->device; }

void attr_ints(Scope *scope, Attrs attrs, const char *name, int count, int64_t *values) {
    const Attr *attr = attr_find(attrs, name);
    const bool fits =
        REQUIRE(scope, attr->count == 1 || attr->count == count, BK_ERROR_ARGUMENT,
                "%s is %s, but must have 1 or %d values", name, LIST_TEXT(attr->ints, attr->count), count);
    for (int i = 0; i < count; i++)
        values[i] = fits ? attr->ints[attr->count == 1 ? 0 : i] : 1;
}

uint32_t attr_axes(Scope *scope, Attrs attrs, const char *name, int rank) {
    const Attr *attr = attr_find(attrs, name);
    uint32_t axes = attr->count ? 0 : UINT32_MAX;
    for (int i = 0; i < attr->count; i++) {
        const int axis = normal_axis(scope, attr->ints[i], rank);
        REQUIRE(scope, !(axes >> axis & 1), BK_ERROR_ARGUMENT, "%s %s names axis %d twice", name,
                LIST_TEXT(attr->ints, attr->count), axis);
        axes |= 1U << axis;
    }
    return axes & ((1U << rank) - 1);
}

static void describe_default(const AttrSchema *row, Text *json) {
    if (row->type == ATTR_CHOICE) {
        text_add(json, "\"%.*s\"", (int)strcspn(row->choices, "|"), row->choices);
    } else if (!isfinite(row->fallback)) {
        text_add(json, "\"%g\"", row->fallback);
    } else {
        char digits[32];
        snprintf(digits, sizeof digits, "%.15g", row->fallback);
        char *comma = strchr(digits, ','); // the decimal mark of some locales
        if (comma)
            *comma = '.';
        text_add(json, "%s", digits);
    }
}

void schema_describe(const AttrSchema *schema, Text *json) {
    text_add(json, "[");
    for (const AttrSchema *row = schema; row && row->name; row++) {
        text_add(json, "%s{\"name\": \"%s\", \"type\": \"%s\", \"required\": %s", row == schema ? "" : ", ", row->name,
                 type_names[row->type], row->rules & ATTR_REQUIRED ? "true" : "false");
        if (row->choices)
            text_add(json, ", \"choices\": \"%s\"", row->choices);
        if (has_default(row)) {
            text_add(json, ", \"default\": ");
            describe_default(row, json);
        }
        text_add(json, "}");
    }
    text_add(json, "]");
}
