// TAP output for a C test: call the checks, and return tap_done() from main.
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

// Weak, so that all of a program's files share one count.
__attribute__((weak)) int tap_count, tap_failures;
__attribute__((weak)) bool tap_quiet; // drops notes, around a check that is meant to fail

static inline bool tap_report(bool passed, const char *name, va_list arguments) {
    tap_failures += !passed;
    printf("%sok %d - ", passed ? "" : "not ", ++tap_count);
    vprintf(name, arguments);
    puts("");
    fflush(stdout);
    return passed;
}

__attribute__((format(printf, 2, 3))) static inline bool tap_ok(bool passed, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    tap_report(passed, name, arguments);
    va_end(arguments);
    return passed;
}

#define TAP_CHECK(condition) tap_ok(condition, "line %d: %s", __LINE__, #condition)
#define TAP_NOTE(...) (tap_quiet ? 0 : (fputs("# ", stdout), printf(__VA_ARGS__), puts("")))

static inline void tap_skip(const char *name, const char *reason) { tap_ok(true, "%s # SKIP %s", name, reason); }

// Only before the first check.
_Noreturn static inline void tap_skip_all(const char *reason) {
    printf("1..0 # SKIP %s\n", reason);
    exit(0);
}

static inline int tap_done(void) {
    printf("1..%d\n", tap_count);
    return tap_failures || !tap_count;
}

// Fails the suite where it cannot go on. Exit handlers would tear libraries down under the threads that still use them.
_Noreturn static inline void tap_abandon(const char *reason) {
    tap_ok(false, "%s", reason);
    const int status = tap_done();
    fflush(stdout);
    _Exit(status);
}
