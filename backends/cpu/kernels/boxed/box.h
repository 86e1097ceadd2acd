// A *box* holds one vector of channels of a patch of the source, with its padding, as aligned words. A word has a
// pixel and those before it, for a dot product along the row: two of bf16, or four bytes.
#pragma once

#include "backends/cpu/kernels/vec.h"
#include "base/dtype.h"

#define stage_box_row VARIANT(stage_box_row)
#define finish_box_row VARIANT(finish_box_row)
#define window_kernel VARIANT(window_kernel)

enum { BOX_PITCH = 43, MAX_PATCH_WIDTH = 32, LEAST_WINDOW = 5, MAX_WINDOW = 7 };
enum { TILE_ROWS = VEC_REGISTERS / 16, NARROW_TILE = 7, WIDE_TILE = 8 };

typedef enum { WORD_BF16, WORD_BYTES, WORD_KINDS } WordKind;

static inline int pixels_in_word(WordKind kind) { return kind == WORD_BF16 ? 2 : 4; }

// A row of the window takes this many steps. Each multiplies the word whose first pixel is at its offset.
static inline int window_steps(WordKind kind, int size) { return (size - 1) / pixels_in_word(kind) + 1; }

// The last pair of bf16 overlaps the one before. If it reached past the window, a NaN there would spoil the sum.
static inline int step_offset(WordKind kind, int size, int step) {
    return kind == WORD_BF16 && 2 * step + 2 > size ? size - 2 : step * pixels_in_word(kind);
}

typedef struct {
    WordKind kind;
    int size, stride, tile_width;
    bool on_twins;
} WindowShape;

// Sums TILE_ROWS rows of `tiles` tiles, MAX_PATCH_WIDTH apart. The filters are (size, steps), and then the first sum.
typedef void (*WindowKernel)(const WindowShape *shape, const vec *box, const vec *filters, vec *sums, int64_t tiles);
WindowKernel window_kernel(const WindowShape *shape);

typedef struct {
    WordKind kind;
    int32_t zero_point;
    int64_t pixel_bytes;
    int64_t before, inside, after; // the pixels of padding, of the source, and of padding again
} BoxRow;

void stage_box_row(const BoxRow *row, vec *to, const char *from);

// target = clip(sum * scale + bias, low, high)
typedef struct {
    DType dtype;
    bool on_twins;
    int64_t pixel_bytes;
    vec scale, bias, low, high;
} BoxFinish;

void finish_box_row(const BoxFinish *finish, char *to, const vec *sums, int64_t count);
