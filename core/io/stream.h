// Reading part of a file, or bytes in memory, in small pieces. Reading past the end fails the scope.
#pragma once

#include "core/context.h"
#include "core/io/file.h"

typedef struct {
    Scope *scope;
    int64_t at, end; // `at` may be set freely
    const InputFile *file;
    const char *memory; // in place of `file`
    int64_t buffer_start, buffer_end;
    char buffer[4096];
} Stream;

// All three are true if the scope has not failed.
bool stream_has(Stream *stream, int64_t count);
bool stream_skip(Stream *stream, int64_t count);
bool stream_read(Stream *stream, void *to, int64_t count);

// Little-endian, of at most 8 bytes. 0 if the scope fails.
uint64_t stream_number(Stream *stream, int bytes);
