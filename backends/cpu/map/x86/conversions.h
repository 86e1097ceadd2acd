// Micros that convert between the f32 lane and other types.
#pragma once

#include "backends/cpu/map/x86/micro.h"

Ref load_as_real(Micros *micros, uint16_t span, Level level, DType dtype);

// To bf16 or f16, and back.
Ref round_to_half(Micros *micros, Ref value, DType dtype);
// In half as many operations. Zero loses its sign, and subnormal numbers and those above 2^111 keep more bits.
Ref round_factor_to_bf16(Micros *micros, Ref value);

// Integers whose low bytes are those that a store of any value would write.
Ref wrapping_integers(Micros *micros, Ref value);
Ref low_bytes(Micros *micros, Ref integers, DType dtype); // extended as u8 or i8

// Stores that are ready to be added, once nothing more is to be loaded.
typedef struct {
    Micro items[MAX_ABREAST];
    int count;
} Stores;

Stores store_reals(Micros *micros, uint16_t span, Ref value);
Stores store_halves(Micros *micros, uint16_t span, Ref value, DType dtype, bool is_exact);

// The bytes of a body, with those of adjacent vectors packed into one.
typedef struct {
    Ref groups[MAX_ABREAST];
} Bytes;

Bytes load_bytes(Micros *micros, uint16_t span);
Bytes saturated_bytes(Micros *micros, Ref integers); // as u8
Stores store_packed_bytes(const Micros *micros, uint16_t span, Bytes bytes);

// These need AVX512-VBMI.
Bytes look_up_bytes(Micros *micros, uint16_t table, Bytes keys);
Ref unpack_bytes(Micros *micros, Bytes bytes, DType dtype); // to the lane
