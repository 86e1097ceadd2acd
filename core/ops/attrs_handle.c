// The public handle that holds attributes, and their text form.
#include <errno.h>
#include <stdio.h>

#include "base/platform.h"
#include "core/ops/attrs.h"

struct bk_attrs {
    Object object;
    ARRAY(Attr) attrs; // which own their names
};

static void destroy_attrs(void *object) {
    bk_attrs *attrs = object;
    for (int i = 0; i < attrs->attrs.count; i++)
        free((char *)attrs->attrs.items[i].name);
    free(attrs->attrs.items);
    free(attrs);
}

const ObjectKind attrs_kind = {"attrs", destroy_attrs};

Attrs attrs_of(const bk_attrs *attrs) { return attrs ? (Attrs){attrs->attrs.items, attrs->attrs.count} : NO_ATTRS; }

bk_error *attrs_put(bk_attrs *attrs, Attr attr) {
    const Attr *old = attr_find(attrs_of(attrs), attr.name);
    if (old->name) {
        attr.name = old->name;
        attrs->attrs.items[old - attrs->attrs.items] = attr;
        return NULL;
    }
    char *name = strdup(attr.name);
    attr.name = name;
    if (name && ARRAY_PUSH(&attrs->attrs, attr))
        return NULL;
    free(name);
    return out_of_memory();
}

// False unless all of `text` is numbers of the attribute's kind, parted by commas.
static bool parse_numbers(const char *text, Attr *attr) {
    for (const char *at = text; *at; attr->count++) {
        char *end;
        if (attr->count == ATTR_MAX_VALUES)
            return false;
        errno = 0;
        if (attr->kind == VALUE_INTS)
            attr->ints[attr->count] = strtoll(at, &end, 10);
        else
            attr->floats[attr->count] = parse_double(at, &end);
        if (end == at || (*end && *end != ',') || (errno && attr->kind == VALUE_INTS))
            return false;
        at = end + (*end == ',');
    }
    return true;
}

static bk_error *parse_pair(bk_attrs *attrs, const char *pair, size_t length) {
    char name[512];
    snprintf(name, sizeof name, "%.*s", (int)MIN(length, sizeof name), pair);
    char *value = strchr(name, '=');
    if (length >= sizeof name || !value || value == name)
        return fail(BK_ERROR_ARGUMENT, "the attribute '%s' is not of the form name=value", name);
    *value++ = '\0';
    Attr ints = {name, VALUE_INTS}, floats = {name, VALUE_FLOATS};
    if (parse_numbers(value, &ints))
        return attrs_put(attrs, ints);
    if (parse_numbers(value, &floats))
        return attrs_put(attrs, floats);
    const bool is_broken_list = strchr(value, ',') && strpbrk(value, "0123456789"); // an equation has commas too
    if (is_broken_list || strlen(value) >= sizeof ints.string)
        return fail(BK_ERROR_ARGUMENT, "%s=%s is neither a word nor a list of up to %d numbers", name, value,
                    ATTR_MAX_VALUES);
    return attrs_put(attrs, string_attr(name, value));
}

bk_error *attrs_new(const char *text, bk_attrs **attrs) {
    bk_attrs *made = object_new(&attrs_kind, sizeof *made);
    bk_error *error = made ? NULL : out_of_memory();
    for (const char *at = text ? text : ""; !error && *(at += strspn(at, " \t\n"));) {
        const size_t length = strcspn(at, " \t\n");
        error = parse_pair(made, at, length);
        at += length;
    }
    if (error)
        release(made);
    else
        *attrs = made;
    return error;
}
