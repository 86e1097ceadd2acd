// Microkernels on Intel's AMX, whose registers, the *tiles*, each hold 16 rows of 16 words. One instruction multiplies
// two tiles and adds the product to a third.
//
// A tile of `a` is a *strip* of rows by a *chunk* of steps. The tiles only sum whole chunks. A vector microkernel then
// adds the steps that are left, finishes the sums and stores them. So no tile is ever padded.
//
// Here a tile has LANES rows of LANES words, so that the twins run with any instruction set.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define plan_amx VARIANT(plan_amx)
#define amx_bf16_cycles VARIANT(amx_bf16_cycles)
#define amx_bytes_cycles VARIANT(amx_bytes_cycles)
#define amx_bf16_panel VARIANT(amx_bf16_panel)
#define amx_bytes_panel VARIANT(amx_bytes_panel)
#define amx_bf16_twin VARIANT(amx_bf16_twin)
#define amx_bytes_twin VARIANT(amx_bytes_twin)

// What a step of a vector microkernel costs, against a multiply-add of reals. The first two are those of Sapphire
// Rapids. The last makes the twins use tiles even for the smallest products.
enum { INTEL_BF16_COST = 4, INTEL_BYTES_COST = 1, PROHIBITIVE_COST = 1000 };

enum { GATHERED_CHUNKS = 8 }; // that a buffer on the stack holds for each strip

// How `a` gets into the tiles. All ways but the first go through the buffer.
typedef enum {
    IN_PLACE,   // a strip's rows are evenly spaced, and a chunk's steps follow each other
    COPIED,     // only the latter
    TRANSPOSED, // a strip's rows follow each other, as in a weight gradient
    PICKED,     // word by word
} AmxAccess;

typedef struct {
    int height, steps; // of a strip and of a chunk
    AmxAccess access;
} AmxPlan;

// The fastest way for words of `group` elements. Its height is 0 if the vector microkernel would be faster alone.
AmxPlan plan_amx(const Gemm *gemm, int group, int vector_cost);

// Like gemm_cycles. The layout of `a` is not known yet, so these assume the worst that is common: that bytes must be
// copied, and that bf16, which has weight gradients, must be transposed.
double amx_bf16_cycles(int64_t rows, int64_t columns, int64_t depth);
double amx_bytes_cycles(int64_t rows, int64_t columns, int64_t depth);

// These configure the tiles on each call and release them after, since other libraries may use them in between.
void amx_bf16_panel(const Gemm *gemm);
void amx_bytes_panel(const Gemm *gemm);

// The same with plain loops for the tiles' instructions.
void amx_bf16_twin(const Gemm *gemm);
void amx_bytes_twin(const Gemm *gemm);
