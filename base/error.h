// Errors: null is success.
#pragma once

#include <inttypes.h>
#include <stdarg.h>

#include "base/object.h"
#include "capi/briki.h"

struct bk_error {
    Object object;
    int32_t code;
    const char *message;
};

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

// None of these returns null: without memory they give a static BK_ERROR_MEMORY.
__attribute__((returns_nonnull)) bk_error *fail(int32_t code, const char *format, ...) PRINTF_LIKE(2);
__attribute__((returns_nonnull)) bk_error *fail_with(int32_t code, const char *format, va_list arguments);
__attribute__((returns_nonnull)) bk_error *out_of_memory(void);

// Consumes `error` and gives one that reads "<prefix>: <message>". Null stays null.
bk_error *error_prefix(bk_error *error, const char *format, ...) PRINTF_LIKE(2);

bool is_error(const void *object);

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        bk_error *error_ = (call);                                                                                     \
        if (error_)                                                                                                    \
            return error_;                                                                                             \
    } while (0)
