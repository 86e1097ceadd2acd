// AMX's instructions, and a plain twin of each. A tile's number is part of the instruction, so most are macros.
//
// They are in assembly because GCC's intrinsics do not tell the compiler which memory they read and write.
#pragma once

#include "backends/cpu/kernels/narrow/elements.h"

enum { TILE_COUNT = 8 };

// As ldtilecfg reads it. What is not in use must be zero.
typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;
_Static_assert(sizeof(TileConfig) == 64, "ldtilecfg reads 64 bytes");

// The registers of the twins. Each instruction below takes a pointer to these, or null for the processor's own.
typedef struct {
    TileConfig config;
    vec rows[TILE_COUNT][LANES];
} TwinTiles;

static void load_twin(TwinTiles *twin, int tile, const void *from, int64_t stride) {
    memset(twin->rows[tile], 0, sizeof twin->rows[tile]);
    for (int i = 0; i < twin->config.rows[tile]; i++)
        memcpy(&twin->rows[tile][i], (const char *)from + i * stride, twin->config.row_bytes[tile]);
}

static void store_twin(const TwinTiles *twin, int tile, void *to, int64_t stride) {
    for (int i = 0; i < twin->config.rows[tile]; i++)
        memcpy((char *)to + i * stride, &twin->rows[tile][i], twin->config.row_bytes[tile]);
}

static void multiply_twin(TwinTiles *twin, bool has_bytes, int sums, int a, int b) {
    for (int i = 0; i < twin->config.rows[sums]; i++)
        for (int k = 0; k < twin->config.rows[b]; k++) {
            const vec word = (vec)((Words){0} + ((Words)twin->rows[a][i])[k]);
            vec *sum = &twin->rows[sums][i];
            *sum =
                has_bytes ? dot_bytes_twin(*sum, word, twin->rows[b][k]) : dot_bf16_twin(*sum, word, twin->rows[b][k]);
        }
}

#ifdef __AVX512F__
#define AMX_INSTRUCTION(text, address, stride)                                                                         \
    __asm__ volatile(text : : "r"(address), "r"((int64_t)(stride)) : "memory")
#define AMX_ON_REGISTERS(text) __asm__ volatile(text : :)
#else // only the twins are built
#define AMX_INSTRUCTION(text, address, stride) (void)0
#define AMX_ON_REGISTERS(text) (void)0
#endif

static inline void configure_tiles(TwinTiles *twin, const TileConfig *config) {
    if (twin)
        twin->config = *config;
    else
        AMX_INSTRUCTION("ldtilecfg (%0)", config, 0);
}

static inline void release_tiles(TwinTiles *twin) {
    if (twin)
        twin->config = (TileConfig){0};
    else
        AMX_ON_REGISTERS("tilerelease");
}

#define ZERO_TILE(twin, tile)                                                                                          \
    do {                                                                                                               \
        if (twin)                                                                                                      \
            memset((twin)->rows[tile], 0, sizeof((twin)->rows[tile]));                                                 \
        else                                                                                                           \
            AMX_ON_REGISTERS("tilezero %%tmm" #tile);                                                                  \
    } while (0)

// Strides are in bytes.
#define LOAD_TILE(twin, tile, from, stride)                                                                            \
    do {                                                                                                               \
        if (twin)                                                                                                      \
            load_twin(twin, tile, from, stride);                                                                       \
        else                                                                                                           \
            AMX_INSTRUCTION("tileloadd (%0,%1,1), %%tmm" #tile, from, stride);                                         \
    } while (0)

#define STORE_TILE(twin, tile, to, stride)                                                                             \
    do {                                                                                                               \
        if (twin)                                                                                                      \
            store_twin(twin, tile, to, stride);                                                                        \
        else                                                                                                           \
            AMX_INSTRUCTION("tilestored %%tmm" #tile ", (%0,%1,1)", to, stride);                                       \
    } while (0)

// sums += a * b, of bf16 or of unsigned by signed bytes.
// NOLINTBEGIN(bugprone-branch-clone): the check does not read assembly
#define MULTIPLY_TILES(twin, has_bytes, sums, a, b)                                                                    \
    do {                                                                                                               \
        if (twin)                                                                                                      \
            multiply_twin(twin, has_bytes, sums, a, b);                                                                \
        else if (has_bytes)                                                                                            \
            AMX_ON_REGISTERS("tdpbusd %%tmm" #b ", %%tmm" #a ", %%tmm" #sums);                                         \
        else                                                                                                           \
            AMX_ON_REGISTERS("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums);                                       \
    } while (0)
// NOLINTEND(bugprone-branch-clone)
