// Compiled kernels and timed choices, kept between processes. Any failure is merely a miss.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t words[2];
} CacheKey;

CacheKey cache_key(uint64_t seed);
void cache_key_add(CacheKey *key, const void *bytes, size_t count);

// The caller frees what it is given. Null if the entry is missing or damaged.
void *disk_cache_read(CacheKey key, size_t *bytes);
void disk_cache_write(CacheKey key, const void *contents, size_t bytes);

// Which of `count` candidates was found fastest, or -1.
int disk_cache_read_choice(CacheKey key, int count);
void disk_cache_write_choice(CacheKey key, int choice);
