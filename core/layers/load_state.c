#include "core/layers/load_state.h"

#include "base/text.h"
#include "core/autograd/views.h"

static void list_absent(Text *report, const char *heading, const Dict *dict, const Dict *other) {
    int found = 0;
    for (int i = 0; i < dict->tensors.count; i++) {
        const char *name = dict->tensors.items[i].name;
        if (!dict_get(other, name))
            text_add(report, "%s\"%s\"", found++ ? ", " : heading, name);
    }
}

static void list_misfits(Text *report, const Dict *target, const Dict *source) {
    for (int i = 0; i < target->tensors.count; i++) {
        const char *name = target->tensors.items[i].name;
        const Tensor *to = target->tensors.items[i].tensor, *from = dict_get(source, name);
        if (!from)
            continue;
        if (!has_shape(from, to->rank, to->shape))
            text_add(report, "\n  size mismatch for \"%s\": given %s, but the model has %s", name, SHAPE_TEXT(from),
                     SHAPE_TEXT(to));
        else if (from->device == &meta_device && to->device != &meta_device)
            text_add(report, "\n  \"%s\" is given on \"meta\", where it has no values", name);
        else if (repeats_elements(to))
            text_add(report, "\n  the model's \"%s\" is an expanded view, whose elements overlap", name);
    }
}

static bk_error *check_fit(const Dict *target, const Dict *source, bool strict) {
    Text report = {0};
    if (strict) {
        list_absent(&report, "\n  missing keys: ", target, source);
        list_absent(&report, "\n  unexpected keys: ", source, target);
    }
    const int32_t code = report.length ? BK_ERROR_ARGUMENT : BK_ERROR_SHAPE;
    list_misfits(&report, target, source);
    bk_error *error = NULL;
    if (report.failed)
        error = out_of_memory();
    else if (report.length)
        error = fail(code, "the state does not fit, so nothing was loaded:%s", report.chars);
    text_free(&report);
    return error;
}

void dict_assign(Scope *scope, const Dict *target, const Dict *source, bool strict) {
    if (scope->error || !scope_check(scope, check_fit(target, source, strict)))
        return;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    for (int i = 0; i < target->tensors.count && !scope->error; i++) {
        const DictEntry *entry = &target->tensors.items[i];
        Tensor *from = dict_get(source, entry->name);
        if (!from)
            continue;
        Scope one; // so that converted copies do not pile up
        scope_open(&one, scope->context);
        assign(&one, entry->tensor, from);
        scope_check(scope, error_prefix(scope_close(&one), "loading \"%s\"", entry->name));
    }
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}
