#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const ObjectKind error_kind = {"error", free};
static bk_error no_memory = {{&error_kind, IMMORTAL}, BK_ERROR_MEMORY, "out of host memory"};

bk_error *out_of_memory(void) { return &no_memory; }

// Plug-ins link their own copy of this file, so the kind's address would not do.
bool is_error(const void *object) {
    const ObjectKind *kind = object ? ((const Object *)object)->kind : NULL;
    return kind && strcmp(kind->name, error_kind.name) == 0;
}

bk_error *fail_with(int32_t code, const char *format, va_list arguments) {
    va_list measured;
    va_copy(measured, arguments);
    const int length = vsnprintf(NULL, 0, format, measured);
    va_end(measured);
    bk_error *error = length < 0 ? NULL : object_new(&error_kind, sizeof *error + (size_t)length + 1);
    if (!error)
        return &no_memory;
    char *message = (char *)(error + 1);
    vsnprintf(message, (size_t)length + 1, format, arguments);
    error->code = code;
    error->message = message;
    return error;
}

bk_error *fail(int32_t code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    bk_error *error = fail_with(code, format, arguments);
    va_end(arguments);
    return error;
}

bk_error *error_prefix(bk_error *error, const char *format, ...) {
    if (!error)
        return NULL;
    char prefix[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    bk_error *longer = fail(error->code, "%s: %s", prefix, error->message);
    if (longer == &no_memory)
        return error;
    release(error);
    return longer;
}
