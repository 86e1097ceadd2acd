// The dot products in plain loops, with which any processor can test the tiling and packing around them.
#include "backends/cpu/kernels/narrow/dots.h"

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
            sum += (gemm->accumulate ? gemm->c[place] : 0) + (finish->addend ? finish->addend[place] : 0);
            gemm->c[place] = activated(finish, sum, j);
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
            for (int64_t k = 0; k < gemm->depth; k++) {
                const uint8_t *a = (const uint8_t *)gemm->a + gemm->a_rows[i] + gemm->a_depth[k];
                const int8_t *b = (const int8_t *)(gemm->b + k * gemm->b_stride + j);
                sum += (uint32_t)(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
            }
            memcpy(c, &sum, sizeof sum);
        }
}
