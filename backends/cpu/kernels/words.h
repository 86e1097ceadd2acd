// Moves narrow elements into the words that microkernels multiply.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define interleave_words VARIANT(interleave_words)
#define tap_words VARIANT(tap_words)
#define pair_rows VARIANT(pair_rows)
#define gather_words VARIANT(gather_words)

// Elements in memory.
typedef struct {
    const void *at;
    int size;
    bool is_signed; // for bytes that are widened
} Elements;

static inline Elements elements_from(Elements elements, int64_t offset) {
    elements.at = (const char *)elements.at + offset * elements.size;
    return elements;
}

// Word i of `count` takes from[i * stride + j * part_stride] for each j below `parts`, and zeros for the rest.
void interleave_words(real *to, int64_t count, int group, Elements from, int64_t stride, int64_t part_stride,
                      int parts);

// Where the `parts` elements of a word lie on a line of `length` positions, which are `stride` apart in memory.
typedef struct {
    int group, parts;
    int64_t length, step, stride;
    uint8_t padding; // what lies beyond the line
    int64_t shifts[4], offsets[4];
} Taps;

// Makes words `first` to `first + count`. Part j of word i is offsets[j] past position i * step + shifts[j].
void tap_words(real *to, int64_t first, int64_t count, Elements line, const Taps *taps);

// `rows` runs of `count` consecutive elements, each padded with zeros to whole words. `pitch` is in words.
void gather_words(real *to, int64_t pitch, int64_t rows, int64_t count, int group, Elements from, int64_t stride);

// Word j of row i takes first[i * stride + j] and second[i * stride + j].
void pair_rows(real *to, int64_t pitch, int64_t rows, int64_t count, const uint16_t *first, const uint16_t *second,
               int64_t stride);
