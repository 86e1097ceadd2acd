#include "backends/cuda/compile/disk_cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/platform.h"

// A set-associative cache: a key may be in any of WAYS neighbouring files, and evicts one if all are taken. That bounds
// the size without an index.
enum { FILE_COUNT = 1 << 14, WAYS = 4, LARGEST_ENTRY = 16 << 20 };

typedef struct {
    CacheKey key;
    uint64_t bytes, checksum;
} Header;

CacheKey cache_key(uint64_t seed) { return (CacheKey){{seed, ~seed}}; }

void cache_key_add(CacheKey *key, const void *bytes, size_t count) {
    key->words[0] = hash_bytes(bytes, count, key->words[0]);
    key->words[1] = hash_bytes(bytes, count, mix_bits(key->words[1]) ^ key->words[0]);
}

static bool entry_path(CacheKey key, int way, char path[PATH_MAX]) {
    static const char *const roots[][2] = {
        {"BRIKI_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "/briki"}, {"HOME", "/.cache/briki"}};
    for (size_t i = 0; i < sizeof roots / sizeof roots[0]; i++) {
        const char *root = trusted_variable(roots[i][0]);
        if (*root)
            return snprintf(path, PATH_MAX, "%s%s/cuda/%04" PRIx64, root, roots[i][1],
                            (key.words[0] + (uint64_t)way) % FILE_COUNT) < PATH_MAX;
    }
    return false;
}

// The open file, placed after its header, if it holds `key`. Otherwise -1.
static int open_entry(const char *path, CacheKey key, Header *header) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file >= 0 &&
        (read(file, header, sizeof *header) != sizeof *header || memcmp(&header->key, &key, sizeof key) != 0)) {
        close(file);
        return -1;
    }
    return file;
}

void *disk_cache_read(CacheKey key, size_t *bytes) {
    char path[PATH_MAX];
    for (int way = 0; way < WAYS && entry_path(key, way, path); way++) {
        Header header;
        const int file = open_entry(path, key, &header);
        if (file < 0)
            continue;
        void *contents = header.bytes && header.bytes <= LARGEST_ENTRY ? malloc(header.bytes) : NULL;
        const bool sound = contents && read(file, contents, header.bytes) == (ssize_t)header.bytes &&
                           hash_bytes(contents, header.bytes, 0) == header.checksum;
        close(file);
        if (sound) {
            *bytes = header.bytes;
            return contents;
        }
        free(contents);
    }
    return NULL;
}

static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

static bool choose_path(CacheKey key, char path[PATH_MAX]) {
    for (int way = 0; way < WAYS && entry_path(key, way, path); way++) {
        Header header;
        const int file = open_entry(path, key, &header);
        if (file >= 0)
            close(file);
        if (file >= 0 || access(path, F_OK) != 0)
            return true;
    }
    return entry_path(key, (int)(key.words[1] % WAYS), path);
}

void disk_cache_write(CacheKey key, const void *contents, size_t bytes) {
    char path[PATH_MAX], temporary[PATH_MAX + 8];
    if (bytes > LARGEST_ENTRY || !choose_path(key, path))
        return;
    make_parents(path);
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    const int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0)
        return;
    const Header header = {key, bytes, hash_bytes(contents, bytes, 0)};
    const bool written =
        write(file, &header, sizeof header) == sizeof header && write(file, contents, bytes) == (ssize_t)bytes;
    if (close(file) != 0 || !written || rename(temporary, path) != 0)
        unlink(temporary);
}

int disk_cache_read_choice(CacheKey key, int count) {
    size_t bytes = 0;
    int *stored = disk_cache_read(key, &bytes);
    const int choice = stored && bytes == sizeof *stored && *stored >= 0 && *stored < count ? *stored : -1;
    free(stored);
    return choice;
}

void disk_cache_write_choice(CacheKey key, int choice) { disk_cache_write(key, &choice, sizeof choice); }
