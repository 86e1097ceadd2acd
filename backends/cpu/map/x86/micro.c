#include "backends/cpu/map/x86/micro.h"

Ref micro_add_one(Micros *micros, Micro micro) {
    micros->overflowed |= micros->count == MAX_MICROS;
    if (micros->overflowed)
        return 0;
    micros->items[micros->count] = micro;
    return (Ref)micros->count++;
}

static Ref add_invariant(Micros *micros, Micro micro) {
    for (int i = 0; i < micros->count; i++)
        if (micros->items[i].code == micro.code && micros->items[i].span == micro.span &&
            micros->items[i].vector == micro.vector)
            return (Ref)i;
    return micro_add_one(micros, micro);
}

static bool varies(const Micros *micros, Ref value) { return value != NO_MICRO && micros->items[value].varies; }

Ref micro_add(Micros *micros, Micro micro) {
    if (micros->overflowed)
        return 0;
    if (is_invariant(&micro))
        return add_invariant(micros, micro);
    micro.varies =
        micro.code <= MICRO_STORE || varies(micros, micro.a) || varies(micros, micro.b) || varies(micros, micro.c);
    const Ref first = micro_add_one(micros, micro);
    for (int vector = 1; micro.varies && vector < micros->abreast; vector++) {
        Micro copy = micro;
        copy.vector = (uint8_t)vector;
        copy.a = nth(micros, micro.a, vector);
        copy.b = nth(micros, micro.b, vector);
        copy.c = nth(micros, micro.c, vector);
        micro_add_one(micros, copy);
    }
    return first;
}

Micro micro_access(const Micros *micros, MicroCode code, uint16_t span, Level level, int size) {
    Micro micro = micro_of(code, 0, NO_MICRO, NO_MICRO, NO_MICRO);
    micro.span = span;
    micro.level = level;
    micro.size = (uint8_t)size;
    micro.bytes = (uint8_t)(size * micros->lanes);
    return micro;
}

Ref vector_constant(Micros *micros, const Constant *constant) {
    int number = 0;
    while (number < micros->constant_count && memcmp(&micros->constants[number], constant, sizeof *constant) != 0)
        number++;
    micros->overflowed |= number == MAX_CONSTANTS;
    if (micros->overflowed)
        return 0;
    micros->constants[number] = *constant;
    micros->constant_count = MAX(micros->constant_count, number + 1);
    const int size = micros->vector_bytes / micros->lanes;
    return micro_add(micros, micro_access(micros, MICRO_CONSTANT, (uint16_t)number, LEVEL_UNIFORM, size));
}

static Ref repeated(Micros *micros, const void *element, size_t size) {
    Constant constant;
    for (size_t at = 0; at < sizeof constant; at += size)
        memcpy((char *)&constant + at, element, size);
    return vector_constant(micros, &constant);
}

Ref bits_constant(Micros *micros, uint32_t bits) { return repeated(micros, &bits, sizeof bits); }

Ref real_constant(Micros *micros, double value) {
    const float single = (float)value;
    return micros->doubles ? repeated(micros, &value, sizeof value) : repeated(micros, &single, sizeof single);
}
