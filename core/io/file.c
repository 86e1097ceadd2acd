#include "core/io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/platform.h"

enum { LARGEST_TRANSFER = 1 << 30, MAX_LINKS = 40, NAMING_TRIES = 100 };

static bk_error *system_error(void) {
    return errno == ENOMEM ? out_of_memory() : fail(BK_ERROR_IO, "%s", strerror(errno));
}

static bk_error *check_regular(const struct stat *status) {
    if (S_ISREG(status->st_mode))
        return NULL;
    return fail(BK_ERROR_IO, S_ISDIR(status->st_mode) ? "it is a folder, not a file" : "it is not a regular file");
}

bk_error *file_open(const char *path, InputFile *file) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe would wait for its writer
    if (descriptor < 0)
        return system_error();
    struct stat status = {0};
    bk_error *error = fstat(descriptor, &status) ? system_error() : check_regular(&status);
    if (error)
        close(descriptor);
    else
        *file = (InputFile){descriptor, status.st_size};
    return error;
}

bk_error *file_read(const InputFile *file, int64_t offset, void *bytes, size_t count) {
    for (size_t done = 0; done < count;) {
        const ssize_t got =
            pread(file->descriptor, (char *)bytes + done, MIN(count - done, LARGEST_TRANSFER), offset + (off_t)done);
        if (got == 0)
            return fail(BK_ERROR_FORMAT, "the file is truncated: it ends before byte %" PRId64,
                        offset + (int64_t)count);
        if (got < 0 && errno != EINTR)
            return system_error();
        done += (size_t)MAX(got, 0);
    }
    return NULL;
}

void file_close(const InputFile *file) { close(file->descriptor); }

// Unlike realpath, this also follows a link to a file that does not exist yet.
static bool follow_links(const char *path, char resolved[PATH_MAX]) {
    size_t kept = 0;
    char target[PATH_MAX];
    for (int links = 0; links < MAX_LINKS; links++) {
        if (kept + strlen(path) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return false;
        }
        memcpy(resolved + kept, path, strlen(path) + 1);
        const ssize_t length = readlink(resolved, target, sizeof target - 1);
        if (length < 0)
            return true;
        target[length] = '\0';
        const char *slash = strrchr(resolved, '/');
        kept = slash && target[0] != '/' ? (size_t)(slash + 1 - resolved) : 0;
        path = target;
    }
    errno = ELOOP;
    return false;
}

// Gives the new file a name that nothing else has, and creates the file if it is not open yet.
static bool name_draft(OutputFile *file) {
    static _Atomic uint64_t serial;
    for (int tries = 0; tries < NAMING_TRIES && !file->named; tries++) {
        snprintf(file->draft, sizeof file->draft, ".briki-%d-%016" PRIx64 ".tmp", (int)getpid(),
                 mix_bits(++serial ^ mix_bits((uint64_t)(seconds_now() * 1e9))));
        if (file->descriptor >= 0) {
            file->named = unnamed_file_link(file->descriptor, file->folder, file->draft);
        } else {
            file->descriptor = openat(file->folder, file->draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
            file->named = file->descriptor >= 0;
        }
        if (!file->named && errno != EEXIST)
            break;
    }
    return file->named;
}

bk_error *file_begin(const char *path, OutputFile *file) {
    struct stat old;
    const bool replaces = stat(path, &old) == 0;
    if (replaces)
        TRY(check_regular(&old));
    char resolved[PATH_MAX];
    if ((replaces && access(path, W_OK)) || !follow_links(path, resolved))
        return system_error();
    char *slash = strrchr(resolved, '/'), *name = slash ? slash + 1 : resolved;
    *file = (OutputFile){.descriptor = -1};
    if (!*name || snprintf(file->name, sizeof file->name, "%s", name) >= (int)sizeof file->name) {
        errno = *name ? ENAMETOOLONG : ENOENT;
        return system_error();
    }
    *name = '\0';
    file->folder = open(slash ? resolved : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (file->folder < 0)
        return system_error();
    file->descriptor = unnamed_file_open(file->folder); // which a killed process does not leave behind
    if (file->descriptor < 0 && !name_draft(file))
        return file_finish(file, system_error());
    if (replaces)
        file_copy_permissions(path, &old, file->descriptor);
    return NULL;
}

bk_error *file_write(const OutputFile *file, const void *bytes, size_t count) {
    for (size_t done = 0; done < count;) {
        const ssize_t written =
            write(file->descriptor, (const char *)bytes + done, MIN(count - done, LARGEST_TRANSFER));
        if (written < 0 && errno != EINTR)
            return system_error();
        done += (size_t)MAX(written, 0);
    }
    return NULL;
}

bk_error *file_finish(OutputFile *file, bk_error *error) {
    if (!error && !(sync_to_disk(file->descriptor) && name_draft(file)))
        error = system_error();
    if (file->descriptor >= 0 && close(file->descriptor) && errno != EINTR && !error)
        error = system_error();
    if (!error && renameat(file->folder, file->draft, file->folder, file->name))
        error = system_error();
    if (error && file->named)
        unlinkat(file->folder, file->draft, 0);
    if (!error && !sync_to_disk(file->folder))
        error = error_prefix(system_error(), "the new file is in place, but its folder could not be synced");
    close(file->folder);
    return error;
}

bk_error *file_replace(const char *path, const void *bytes, size_t count) {
    OutputFile file = {0};
    TRY(file_begin(path, &file));
    return file_finish(&file, file_write(&file, bytes, count));
}
