// Hashing for caches, and the mixer behind random numbers. Not for adversarial keys.
#pragma once

#include <stdint.h>
#include <string.h>

#define GOLDEN_GAMMA 0x9e3779b97f4a7c15ULL

// The SplitMix64 finaliser.
static inline uint64_t mix_bits(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
}

static inline uint64_t hash_bytes(const void *bytes, size_t count, uint64_t seed) {
    const char *at = bytes;
    uint64_t hash = seed + count, word = 0;
    for (; count >= sizeof word; count -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = ((hash << 23 | hash >> 41) ^ word) * GOLDEN_GAMMA;
    }
    word = 0;
    if (count)
        memcpy(&word, at, count);
    return mix_bits(hash ^ mix_bits(word));
}
