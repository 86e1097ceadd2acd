// Slides a window over a box. Each word is loaded once for all the sums of a tile that read it.
#include "backends/cpu/kernels/boxed/box.h"
#include "backends/cpu/kernels/narrow/elements.h"
#include "backends/cpu/kernels/shuffles.h"

ALWAYS_INLINE vec dot(WordKind kind, vec sum, vec word, vec filter) {
    return kind == WORD_BF16 ? dot_bf16(sum, word, filter) : dot_bytes(sum, word, filter);
}

// Row `row` of the box, for each row of the tile whose window covers it.
ALWAYS_INLINE void add_row(WindowShape shape, vec sums[TILE_ROWS][WIDE_TILE], const vec *box, const vec *filters,
                           int row) {
    const int steps = window_steps(shape.kind, shape.size);
    vec taps[TILE_ROWS][MAX_WINDOW];
    EACH(i, TILE_ROWS) EACH(step, steps) {
        const int line = row - i * shape.stride;
        taps[i][step] = line >= 0 && line < shape.size ? in_register(filters[line * steps + step]) : (vec){0};
    }
    EACH(column, (shape.tile_width - 1) * shape.stride + shape.size) {
        const vec word = in_register(box[row * BOX_PITCH + column + pixels_in_word(shape.kind) - 1]);
        EACH(i, TILE_ROWS) EACH(step, steps) {
            const int line = row - i * shape.stride, start = column - step_offset(shape.kind, shape.size, step);
            const int j = start / shape.stride;
            if (line >= 0 && line < shape.size && start >= 0 && start % shape.stride == 0 && j < shape.tile_width)
                sums[i][j] = pinned(dot(shape.kind, sums[i][j], word, taps[i][step]), i * WIDE_TILE + j);
        }
    }
}

// Only some instruction sets use it: see WINDOWS.
__attribute__((unused)) ALWAYS_INLINE void slide(WindowShape shape, const vec *box, const vec *filters, vec *to,
                                                 int64_t tiles) {
    for (; tiles > 0; tiles--, box += (int64_t)shape.tile_width * shape.stride, to += shape.tile_width) {
        __asm__("" : "+r"(filters)); // or the compiler hoists more taps than it has registers for
        vec sums[TILE_ROWS][WIDE_TILE];
        EACH(i, TILE_ROWS)
        EACH(j, shape.tile_width) sums[i][j] = filters[(int64_t)shape.size * window_steps(shape.kind, shape.size)];
        EACH(row, (TILE_ROWS - 1) * shape.stride + shape.size) add_row(shape, sums, box, filters, row);
        EACH(i, TILE_ROWS) EACH(j, shape.tile_width) to[i * MAX_PATCH_WIDTH + j] = sums[i][j];
    }
}

static void slide_on_twins(const WindowShape *shape, const vec *box, const vec *filters, vec *to, int64_t tiles) {
    const int steps = window_steps(shape->kind, shape->size), taps = shape->size * steps;
    for (int64_t i = 0; i < TILE_ROWS; i++)
        for (int64_t j = 0; j < tiles * shape->tile_width; j++) {
            const vec *origin = box + (i * BOX_PITCH + j) * shape->stride + pixels_in_word(shape->kind) - 1;
            vec sum = filters[taps];
            for (int tap = 0; tap < taps; tap++) {
                const vec word = origin[tap / steps * BOX_PITCH + step_offset(shape->kind, shape->size, tap % steps)];
                sum = (shape->kind == WORD_BF16 ? dot_bf16_twin : dot_bytes_twin)(sum, word, filters[tap]);
            }
            to[i * MAX_PATCH_WIDTH + j] = sum;
        }
}

// clang-format off
#define STRIDES(ROW, kind, size) ROW(kind, size, 1, 7) ROW(kind, size, 1, 8) ROW(kind, size, 2, 7) ROW(kind, size, 2, 8)
#define SIZES(ROW, kind) STRIDES(ROW, kind, 5) STRIDES(ROW, kind, 7)
#if defined(__AVX512F__)
#define WINDOWS(ROW) SIZES(ROW, WORD_BF16) SIZES(ROW, WORD_BYTES)
#elif defined(__AVX2__)
#define WINDOWS(ROW) SIZES(ROW, WORD_BYTES)
#else
#define WINDOWS(ROW)
#endif

#define DEFINE(kind, size, stride, width) \
    static void slide_##kind##_##size##_##stride##_##width(const WindowShape *shape, const vec *box, \
                                                           const vec *filters, vec *to, int64_t tiles) { \
        (void)shape; \
        slide((WindowShape){kind, size, stride, width}, box, filters, to, tiles); \
    }
WINDOWS(DEFINE)

#define ENTRY(kind, size, stride, width) \
    [kind][(size) == MAX_WINDOW][(stride) - 1][(width) - NARROW_TILE] = slide_##kind##_##size##_##stride##_##width,
static const WindowKernel kernels[WORD_KINDS][2][2][2] = {WINDOWS(ENTRY)};
// clang-format on

WindowKernel window_kernel(const WindowShape *shape) {
    if (shape->on_twins)
        return slide_on_twins;
    return kernels[shape->kind][shape->size == MAX_WINDOW][shape->stride - 1][shape->tile_width - NARROW_TILE];
}
