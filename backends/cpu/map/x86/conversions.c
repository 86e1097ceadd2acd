#include "backends/cpu/map/x86/conversions.h"

enum {
    BF16_SHIFT = 16,
    TOP_BYTE_SHIFT = 24,
    BF16_NAN = 0x7fc00000,
    EXPONENT_BITS = 0x7f800000,
    WORDS_IN_PACK = 4
};                           // packing works within each 16 bytes
enum { NAN_FOR_NAN = 0x33 }; // a table for MICRO_FIX_UP

Ref load_as_real(Micros *micros, uint16_t span, Level level, DType dtype) {
    const Ref bits = micro_add(micros, micro_access(micros, MICRO_LOAD, span, level, dtype_size(dtype)));
    switch (dtype) {
    case BK_BF16:
        return with_immediate(micros, MICRO_SHIFT_LEFT, one(micros, MICRO_WIDEN_U16, bits), BF16_SHIFT);
    case BK_F16:
        return one(micros, MICRO_FROM_F16, bits);
    case BK_BOOL: {
        const Ref bytes = one(micros, MICRO_WIDEN_U8, bits);
        return one(micros, MICRO_FROM_INT, two(micros, MICRO_UNSIGNED_MIN, bytes, bits_constant(micros, 1)));
    }
    case BK_U8:
    case BK_I8:
        return one(micros, MICRO_FROM_INT, one(micros, dtype == BK_U8 ? MICRO_WIDEN_U8 : MICRO_WIDEN_I8, bits));
    case BK_U16:
    case BK_I16:
        return one(micros, MICRO_FROM_INT, one(micros, dtype == BK_U16 ? MICRO_WIDEN_U16 : MICRO_WIDEN_I16, bits));
    case BK_I32:
        return one(micros, MICRO_FROM_INT, bits);
    default:
        return bits;
    }
}

// The upper half of each lane is the nearest bf16. A tie carries only where the last bit that is kept is odd.
static Ref bf16_in_upper_half(Micros *micros, Ref value) {
    const Ref under_half = bits_constant(micros, 0x7fff);
    Ref bias;
    if (micros->wide) {
        const Ref is_odd = two(micros, MICRO_TEST, value, bits_constant(micros, 1 << BF16_SHIFT));
        bias = choose(micros, is_odd, bits_constant(micros, 0x8000), under_half);
    } else {
        const Ref kept = with_immediate(micros, MICRO_SHIFT_RIGHT, value, BF16_SHIFT);
        bias = two(micros, MICRO_INT_ADD, two(micros, MICRO_AND, kept, bits_constant(micros, 1)), under_half);
    }
    const Ref rounded = two(micros, MICRO_INT_ADD, value, bias);
    if (micros->wide)
        return three(micros, MICRO_FIX_UP, rounded, value, bits_constant(micros, NAN_FOR_NAN));
    const Ref nan = bits_constant(micros, BF16_NAN);
    return choose(micros, compare(micros, value, UNORDERED, value), nan, rounded);
}

Ref round_to_half(Micros *micros, Ref value, DType dtype) {
    if (dtype == BK_F16)
        return one(micros, MICRO_FROM_F16, with_immediate(micros, MICRO_TO_F16, value, 0));
    if (micros->converts_bf16) {
        const Ref halves = one(micros, MICRO_TO_BF16, value);
        return with_immediate(micros, MICRO_SHIFT_LEFT, one(micros, MICRO_WIDEN_U16, halves), BF16_SHIFT);
    }
    const Ref rounded = bf16_in_upper_half(micros, value);
    return two(micros, MICRO_AND, rounded, bits_constant(micros, UINT32_MAX << BF16_SHIFT));
}

// Adding 2^16 times a value's size pushes its low bits out.
Ref round_factor_to_bf16(Micros *micros, Ref value) {
    const Ref power = two(micros, MICRO_AND, value, bits_constant(micros, EXPONENT_BITS));
    const Ref size = two(micros, MICRO_MIN, power, real_constant(micros, 0x1p110)),
              lever = real_constant(micros, 0x1.8p16);
    return three(micros, MICRO_NEG_MUL_ADD, size, lever, three(micros, MICRO_MUL_ADD, size, lever, value));
}

// An f32 past the range of i32 is a multiple of 256, as INT32_MIN is. But past that of i64, it becomes INT64_MAX.
Ref wrapping_integers(Micros *micros, Ref value) {
    const Ref integers = one(micros, MICRO_TRUNC_TO_INT, value), all_ones = bits_constant(micros, UINT32_MAX);
    return choose(micros, compare(micros, real_constant(micros, 0x1p63), LESS_OR_EQUAL, value), all_ones, integers);
}

Ref low_bytes(Micros *micros, Ref integers, DType dtype) {
    if (dtype == BK_U8)
        return two(micros, MICRO_AND, integers, bits_constant(micros, 0xff));
    return with_immediate(micros, MICRO_SHIFT_RIGHT_SIGNED,
                          with_immediate(micros, MICRO_SHIFT_LEFT, integers, TOP_BYTE_SHIFT), TOP_BYTE_SHIFT);
}

// ---- Stores ----

static void add_store(const Micros *micros, Stores *stores, uint16_t span, Ref value, int size, int vectors) {
    Micro store = micro_access(micros, MICRO_STORE, span, LEVEL_ELEMENT, size);
    store.a = value;
    store.vector = (uint8_t)(stores->count * vectors);
    store.bytes = (uint8_t)(store.bytes * vectors);
    stores->items[stores->count++] = store;
}

static Stores store_each(const Micros *micros, uint16_t span, Ref value, int size) {
    Stores stores = {0};
    for (int vector = 0; vector < micros->abreast; vector++)
        add_store(micros, &stores, span, nth(micros, value, vector), size, 1);
    return stores;
}

Stores store_reals(Micros *micros, uint16_t span, Ref value) {
    return store_each(micros, span, value, micros->vector_bytes / micros->lanes);
}

static Ref join(Micros *micros, MicroCode code, Ref a, Ref b) {
    return micro_add_one(micros, micro_of(code, 0, a, b, NO_MICRO));
}

// Packing leaves a piece of each vector in each 16 bytes. This puts each vector's pieces together.
static Ref in_order(Micros *micros, Ref packed, int size) {
    const int vector_words = micros->lanes * size / 4, piece_words = size;
    Constant order = {0};
    for (int i = 0; i < micros->lanes; i++) {
        const int vector = i / vector_words, word = i % vector_words;
        order.words[i] = (uint32_t)(word / piece_words * WORDS_IN_PACK + vector * piece_words + word % piece_words);
    }
    return join(micros, MICRO_PERMUTE, vector_constant(micros, &order), packed);
}

// The upper 16 bits of each lane of two vectors. Without AVX-512, they must have been shifted down.
static Ref upper_halves(Micros *micros, Ref first, Ref second) {
    if (!micros->wide)
        return in_order(micros, join(micros, MICRO_PACK_TO_U16, first, second), 2);
    Constant odd;
    for (uint32_t i = 0; i < WIDEST_VECTOR; i++)
        odd.words[i] = (4 * i + 3) << 16 | (4 * i + 1);
    return micro_add_one(micros, micro_of(MICRO_PICK_HALVES, 0, first, vector_constant(micros, &odd), second));
}

Stores store_halves(Micros *micros, uint16_t span, Ref value, DType dtype, bool is_exact) {
    if (dtype == BK_F16)
        return store_each(micros, span, with_immediate(micros, MICRO_TO_F16, value, 0), 2);
    if (!micros->converts_bf16 && !is_exact)
        value = bf16_in_upper_half(micros, value);
    if (!micros->wide)
        value = with_immediate(micros, MICRO_SHIFT_RIGHT, value, BF16_SHIFT);
    const int together = MIN(micros->adjacent, 2);
    Stores stores = {0};
    for (int vector = 0; vector < micros->abreast; vector += together) {
        const Ref first = nth(micros, value, vector), last = nth(micros, value, vector + together - 1);
        const Ref halves = (Ref)(micros->converts_bf16 ? join(micros, MICRO_PAIR_TO_BF16, last, first)
                                                       : upper_halves(micros, first, last));
        add_store(micros, &stores, span, halves, 2, together);
    }
    return stores;
}

// ---- Packed bytes ----

#define FOR_GROUPS(group, micros) for (int group = 0; (group) < (micros)->abreast / (micros)->adjacent; (group)++)

Bytes load_bytes(Micros *micros, uint16_t span) {
    Micro load = micro_access(micros, MICRO_LOAD, span, LEVEL_ELEMENT, 1);
    load.bytes = (uint8_t)(load.bytes * micros->adjacent);
    Bytes bytes = {0};
    FOR_GROUPS(group, micros) {
        load.vector = (uint8_t)(group * micros->adjacent);
        bytes.groups[group] = micro_add_one(micros, load);
    }
    return bytes;
}

Bytes saturated_bytes(Micros *micros, Ref integers) {
    const int count = micros->adjacent;
    Bytes bytes = {0};
    FOR_GROUPS(group, micros) {
        Ref parts[MAX_ABREAST];
        for (int i = 0; i < MAX_ABREAST; i++)
            parts[i] = nth(micros, integers, group * count + i % count);
        const Ref first = join(micros, MICRO_PACK_TO_I16, parts[0], parts[1]);
        const Ref second = (Ref)(count > 2 ? join(micros, MICRO_PACK_TO_I16, parts[2], parts[3]) : first);
        bytes.groups[group] = in_order(micros, join(micros, MICRO_PACK_TO_U8, first, second), 1);
    }
    return bytes;
}

Stores store_packed_bytes(const Micros *micros, uint16_t span, Bytes bytes) {
    Stores stores = {0};
    FOR_GROUPS(group, micros) add_store(micros, &stores, span, bytes.groups[group], 1, micros->adjacent);
    return stores;
}

Bytes look_up_bytes(Micros *micros, uint16_t table, Bytes keys) {
    Ref quarters[4];
    for (int i = 0; i < COUNT_OF(quarters); i++) {
        Micro load = micro_access(micros, MICRO_LOAD, table, LEVEL_UNIFORM, 1);
        load.bytes = (uint8_t)micros->vector_bytes;
        load.vector = (uint8_t)i;
        quarters[i] = micro_add(micros, load);
    }
    Bytes bytes = {0};
    FOR_GROUPS(group, micros) {
        const Ref key = keys.groups[group], is_upper = one(micros, MICRO_BYTE_SIGNS, key);
        const Ref lower = three(micros, MICRO_LOOK_UP, key, quarters[0], quarters[1]);
        const Ref upper = three(micros, MICRO_LOOK_UP, key, quarters[2], quarters[3]);
        bytes.groups[group] = three(micros, MICRO_BYTE_BLEND, lower, upper, is_upper);
    }
    return bytes;
}

// Each byte goes to the top of its lane, from where a shift extends it.
Ref unpack_bytes(Micros *micros, Bytes bytes, DType dtype) {
    Ref places[MAX_ABREAST], first = 0;
    for (int vector = 0; vector < micros->abreast; vector++) {
        Constant numbers;
        for (int i = 0; i < WIDEST_VECTOR; i++)
            numbers.words[i] = (uint32_t)(vector % micros->adjacent * WIDEST_VECTOR + i) << TOP_BYTE_SHIFT;
        places[vector] = vector_constant(micros, &numbers);
    }
    for (int vector = 0; vector < micros->abreast; vector++) {
        Micro spread =
            micro_of(MICRO_BYTE_PERMUTE, 0, places[vector], bytes.groups[vector / micros->adjacent], NO_MICRO);
        spread.varies = true;
        const Ref added = micro_add_one(micros, spread);
        first = (Ref)(vector ? first : added);
    }
    const MicroCode shift = dtype == BK_U8 ? MICRO_SHIFT_RIGHT : MICRO_SHIFT_RIGHT_SIGNED;
    return one(micros, MICRO_FROM_INT, with_immediate(micros, shift, first, TOP_BYTE_SHIFT));
}
