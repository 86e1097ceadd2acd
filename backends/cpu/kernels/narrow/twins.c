// The dot products in plain loops, with which any processor can test the tiling and packing around them.
#include <math.h>

#include "backends/cpu/kernels/narrow/dots.h"

static int64_t narrow_place(const Gemm *gemm, int64_t row, int64_t column) {
    return gemm->c_rows[row] / GEMM_MAX_WIDTH * gemm->finish.narrow_stride + column;
}

static real activated(const GemmFinish *finish, real sum, int64_t column) {
    if (finish->clamp)
        return sum < finish->low ? finish->low : sum > finish->high ? finish->high : sum;
    return finish->slope && sum < 0 ? sum * finish->slope[column] : sum;
}

void bf16_twin(const Gemm *gemm) {
    const GemmFinish *finish = &gemm->finish;
    for (int64_t i = 0; i < gemm->rows; i++)
        for (int64_t j = 0; j < gemm->columns; j++) {
            const int64_t place = gemm->c_rows[i] + j;
            real sum = finish->bias ? finish->bias[j] : 0;
            for (int64_t k = 0; k < gemm->depth; k++) {
                const uint16_t *a = (const uint16_t *)gemm->a + gemm->a_rows[i] + gemm->a_depth[k];
                uint16_t b[2];
                memcpy(b, gemm->b + k * gemm->b_stride + j, sizeof b);
                sum += bf16_to_float(a[0]) * bf16_to_float(b[0]) + bf16_to_float(a[1]) * bf16_to_float(b[1]);
            }
            void *result = finish->narrow ? finish->narrow : gemm->c;
            const int64_t stored = finish->narrow ? narrow_place(gemm, i, j) : place;
            const DType dtype = finish->narrow ? BK_BF16 : BK_F32;
            sum += gemm->partial_sums ? gemm->partial_sums[i * GEMM_MAX_WIDTH + j] : 0;
            sum += gemm->accumulate ? gemm->c[place] : 0;
            sum += finish->addend ? (real)load_float(finish->addend, dtype, stored) : 0;
            store_float(result, dtype, stored, activated(finish, sum, j));
        }
}

static uint32_t word_at(const real *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

void bytes_twin(const Gemm *gemm) {
    for (int64_t i = 0; i < gemm->rows; i++)
        for (int64_t j = 0; j < gemm->columns; j++) {
            real *c = gemm->c + gemm->c_rows[i] + j;
            uint32_t sum =
                (gemm->finish.bias ? word_at(gemm->finish.bias + j) : 0) + (gemm->accumulate ? word_at(c) : 0);
            sum += gemm->partial_sums ? word_at(gemm->partial_sums + i * GEMM_MAX_WIDTH + j) : 0;
            for (int64_t k = 0; k < gemm->depth; k++) {
                const uint8_t *a = (const uint8_t *)gemm->a + gemm->a_rows[i] + gemm->a_depth[k];
                const int8_t *b = (const int8_t *)(gemm->b + k * gemm->b_stride + j);
                sum += (uint32_t)(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
            }
            const GemmFinish *finish = &gemm->finish;
            if (finish->narrow)
                ((uint8_t *)finish->narrow)[narrow_place(gemm, i, j)] =
                    (uint8_t)rintf(activated(finish, (real)(int32_t)sum * finish->scale[j] + finish->offset[j], j));
            else
                memcpy(c, &sum, sizeof sum);
        }
}
