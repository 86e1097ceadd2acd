// A node's attributes, checked against its operator's list.
#include <stdio.h>

#include "base/platform.h"
#include "core/onnx/import/model.h"

// One word of Operator.options.
typedef struct {
    char name[40], type[200];
    const char *fallback; // inside `type`, or null
} Declared;

static bool next_declared(const char **list, Declared *declared) {
    int length = 0;
    if (!*list || sscanf(*list, " %39[^:]:%199s%n", declared->name, declared->type, &length) != 2)
        return false;
    *list += length;
    char *equals = strchr(declared->type, '=');
    declared->fallback = equals ? equals + 1 : NULL;
    if (equals)
        *equals = 0;
    return true;
}

static const struct {
    const char *name;
    int type;
} plain_types[] = {{"int", PB_INT},       {"flag", PB_INT},        {"type", PB_INT},       {"float", PB_FLOAT},
                   {"ints", PB_INTS},     {"floats", PB_FLOATS},   {"tensor", PB_TENSOR},  {"graph", PB_GRAPH},
                   {"string", PB_STRING}, {"strings", PB_STRINGS}, {"value_type", PB_TYPE}};

// 0 for a list of choices.
static int plain_type(const Declared *declared) {
    for (int i = 0; i < COUNT_OF(plain_types); i++)
        if (strcmp(plain_types[i].name, declared->type) == 0)
            return plain_types[i].type;
    return 0;
}

static int find_choice(const char *choices, const char *word) {
    for (int position = 0; *choices; position++) {
        const size_t length = strcspn(choices, "|");
        if (strlen(word) == length && strncmp(choices, word, length) == 0)
            return position;
        choices += length + (choices[length] == '|');
    }
    return -1;
}

static void read_choice(Loader *loader, const OnnxNode *node, const Declared *declared, const Pb__Attribute *from,
                        Option *option) {
    char word[64] = "";
    if (from->type == PB_INT)
        snprintf(word, sizeof word, "%" PRId64, from->integer);
    else
        snprintf(word, sizeof word, "%s", or_empty(from->text));
    for (size_t i = 0, length = 0; i < from->n_texts && length < sizeof word; i++)
        length += (size_t)snprintf(word + length, sizeof word - length, "%s%s", i ? "," : "", from->texts[i]);
    option->is_choice = true;
    option->text = model_string(loader, word);
    option->integer = find_choice(declared->type, word);
    if (option->integer < 0)
        note_missing(loader, "%s with %s=%s", node->kind->name, declared->name, word);
}

static void read_plain(Loader *loader, const Declared *declared, const Pb__Attribute *from, Option *option) {
    option->is_dtype = strcmp(declared->type, "type") == 0;
    option->integer = option->is_dtype ? load_type(loader, from->integer) : from->integer;
    option->real = from->real;
    option->text = model_string(loader, from->text);
    if (from->type == PB_INTS) {
        int64_t *items = model_allocate(loader, from->n_integers, sizeof *items);
        for (size_t i = 0; items && i < from->n_integers; i++)
            items[i] = from->integers[i];
        option->ints = (Ints){items, items ? (int)from->n_integers : 0, true};
    } else if (from->type == PB_FLOATS) {
        double *items = model_allocate(loader, from->n_reals, sizeof *items);
        for (size_t i = 0; items && i < from->n_reals; i++)
            items[i] = from->reals[i];
        option->floats = (Floats){items, items ? (int)from->n_reals : 0, true};
    } else if (from->type == PB_STRINGS) {
        const char **items = (const char **)model_allocate(loader, from->n_texts, sizeof *items);
        for (size_t i = 0; items && i < from->n_texts; i++)
            items[i] = model_string(loader, from->texts[i]);
        option->texts = (Texts){items, items ? (int)from->n_texts : 0};
    } else if (from->type == PB_TENSOR && REQUIRE(loader->scope, from->tensor, BK_ERROR_FORMAT,
                                                  "its attribute %s holds no tensor", declared->name)) {
        Scope scope;
        scope_nest(&scope, loader->scope);
        option->tensor = model_keep(loader, load_tensor(loader, &scope, from->tensor));
        scope_check(loader->scope, scope_close(&scope));
    } else if (from->type == PB_TYPE) {
        OnnxPort *port = model_allocate(loader, 1, sizeof *port);
        if (port)
            load_port_type(loader, from->value_type, port);
        option->value_type = port;
    }
}

const Pb__Attribute *find_attribute(const Pb__Node *node, const char *name) {
    for (size_t i = 0; i < node->n_attributes; i++)
        if (strcmp(or_empty(node->attributes[i]->name), name) == 0)
            return node->attributes[i];
    return NULL;
}

static bool is_declared(const char *list, const char *name) {
    for (Declared declared; next_declared(&list, &declared);)
        if (strcmp(declared.name, name) == 0)
            return true;
    return false;
}

void load_options(Loader *loader, const Pb__Node *from, OnnxNode *node) {
    const char *list = node->kind->options;
    for (size_t i = 0; i < from->n_attributes; i++) {
        const char *name = or_empty(from->attributes[i]->name);
        if (!is_declared(list, name))
            note_missing(loader, "%s with the attribute %s", node->kind->name, name);
        REQUIRE(loader->scope, !*or_empty(from->attributes[i]->reference), BK_ERROR_FORMAT,
                "its attribute %s refers to one of a function, but it is in none", name);
    }
    size_t room = 0;
    for (const char *at = or_empty(list); *at; at++)
        room += *at == ':';
    Option *options = room ? model_allocate(loader, room, sizeof *options) : NULL;
    node->options = options;
    for (Declared declared; options && next_declared(&list, &declared);) {
        const Pb__Attribute *given = find_attribute(from, declared.name);
        const int type = plain_type(&declared);
        if (!given && !declared.fallback)
            continue;
        Option *option = &options[node->option_count++];
        option->name = model_string(loader, declared.name);
        option->type = !given ? 0 : type ? type : given->type == PB_INT ? PB_INT : PB_STRING;
        if (!given) {
            option->real = (float)parse_double(declared.fallback, NULL);
            option->integer = (int64_t)option->real;
        } else if (!type) {
            read_choice(loader, node, &declared, given, option);
        } else if (REQUIRE(loader->scope, given->type == type, BK_ERROR_FORMAT, "its attribute %s is not of type %s",
                           declared.name, declared.type)) {
            read_plain(loader, &declared, given, option);
            if (strcmp(declared.type, "flag") == 0 && given->integer & ~1) // runtimes differ on other values
                note_missing(loader, "%s with %s=%" PRId64, node->kind->name, declared.name, given->integer);
        }
    }
}
