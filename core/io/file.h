// Reading files, and replacing them atomically. Errors do not name the file: the format's entry point adds that.
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include "base/error.h"

enum { FILE_START_BYTES = 512 }; // enough to tell the formats apart

typedef struct {
    int descriptor;
    int64_t size;
} InputFile;

// Only a regular file. Close it unless this fails.
bk_error *file_open(const char *path, InputFile *file);
bk_error *file_read(const InputFile *file, int64_t offset, void *bytes, size_t count);
void file_close(const InputFile *file);

// For a file that its reader could not make sense of: an error that says what it is instead, going by its first
// bytes. `wanted` is such as "a safetensors file". Null if it is of no known kind.
bk_error *file_refuse_foreign(const void *start, size_t count, const char *wanted);

// Until file_finish succeeds, the path keeps what it held, whatever happens to the process or the disk.
typedef struct {
    int descriptor, folder;
    bool named; // the new file has the name `draft` in the folder
    char name[NAME_MAX + 1], draft[64];
} OutputFile;

// Follows a symbolic link, and keeps the replaced file's owner and permissions. Finish it unless this fails.
bk_error *file_begin(const char *path, OutputFile *file);
bk_error *file_write(const OutputFile *file, const void *bytes, size_t count);
// Syncs the new file and puts it in place. If `error` is not null, discards the file and hands `error` back.
bk_error *file_finish(OutputFile *file, bk_error *error);

// For file_begin. `old` is the status of `path`.
void file_copy_permissions(const char *path, const struct stat *old, int descriptor);

// All three steps.
bk_error *file_replace(const char *path, const void *bytes, size_t count);
