// Attributes: named values that a schema checks and completes.
#pragma once

#include "core/context.h"

enum { ATTR_MAX_VALUES = 2 * MAX_RANK, MAX_ATTRS = 14 };

typedef enum {
    ATTR_INT,
    ATTR_INTS,
    ATTR_FLOAT,
    ATTR_FLOATS,
    ATTR_FLAG,
    ATTR_CHOICE,
    ATTR_DTYPE,
    ATTR_DEVICE,
    ATTR_TEXT
} AttrType;

typedef enum {
    ATTR_REQUIRED = 1,
    ATTR_OPTIONAL = 2, // has no default: see attr_given(). Types, devices and texts are always so unless required
    ATTR_POSITIVE = 4,
    ATTR_NOT_NEGATIVE = 8,
} AttrRule;

// A list of these ends with a null name.
typedef struct {
    const char *name;
    AttrType type;
    int rules;
    double fallback;
    const char *choices; // "mean|sum|none": the first is the default, and the value is the position
} AttrSchema;

#define SCHEMA(...) ((const AttrSchema[]){__VA_ARGS__, {0}})

typedef enum { VALUE_INTS, VALUE_FLOATS, VALUE_STRING, VALUE_DEVICE, VALUE_ABSENT } AttrValueKind;

typedef struct {
    const char *name;
    AttrValueKind kind;
    int32_t count;
    union {
        int64_t ints[ATTR_MAX_VALUES];
        double floats[ATTR_MAX_VALUES];
        char string[ATTR_MAX_VALUES * sizeof(int64_t)];
        Device *device;
    };
    uint32_t symbols; // if not 0, the values are examples, and a graph has their symbols under this key
} Attr;

typedef struct Attrs {
    const Attr *items;
    int count;
} Attrs;

#define ATTRS(...) ((Attrs){(const Attr[]){__VA_ARGS__}, COUNT_OF(((const Attr[]){__VA_ARGS__}))})
#define NO_ATTRS ((Attrs){NULL, 0})

Attr int_attr(const char *name, int64_t value); // flags, choices and types too
Attr ints_attr(const char *name, const int64_t *values, int count);
Attr float_attr(const char *name, double value);
Attr floats_attr(const char *name, const double *values, int count);
Attr string_attr(const char *name, const char *value);
Attr device_attr(const char *name, Device *device);

// Checks `given` and writes one attribute for each row of `schema` (which may be null) to `resolved`. The result
// points to nothing in `given`, and can itself be given again.
Attrs attrs_resolve(Scope *scope, const AttrSchema *schema, Attrs given, Attr resolved[MAX_ATTRS]);

// These read resolved attributes. An absent one reads as 0, null or no values.
const Attr *attr_find(Attrs attrs, const char *name);
bool attr_given(Attrs attrs, const char *name);
int64_t attr_int(Attrs attrs, const char *name);
double attr_float(Attrs attrs, const char *name);
Device *attr_device(Attrs attrs, const char *name);
// Exactly `count` values, where a single one stands for all. Fails the scope, and gives ones, on any other number.
void attr_ints(Scope *scope, Attrs attrs, const char *name, int count, int64_t *values);
// The axes as a bit mask; all of them if the attribute is absent or empty. Fails the scope on a bad or repeated one.
uint32_t attr_axes(Scope *scope, Attrs attrs, const char *name, int rank);

void schema_describe(const AttrSchema *schema, Text *json);

// The public handle.
extern const ObjectKind attrs_kind;
bk_error *attrs_new(const char *text, bk_attrs **attrs);
bk_error *attrs_put(bk_attrs *attrs, Attr attr);
Attrs attrs_of(const bk_attrs *attrs); // null has none
