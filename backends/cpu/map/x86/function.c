// Chooses how many vectors a function takes abreast, and what it keeps in registers.
#include "backends/cpu/map/x86/function.h"

#include "backends/cpu/extensions.h"

enum { LONGEST_BODY = 256 };          // in micros. A longer one has work enough without more vectors abreast
enum { UNCACHED_ELEMENTS = 3 << 19 }; // in a smaller map, prefetching mostly takes lines away from other threads
enum { MASK_REGISTERS = 0xff & ~((2U << SPARE_MASK_K) - 1) };

static uint32_t vector_registers(const Micros *micros) { return micros->wide ? UINT32_MAX : (1U << TAIL_MASK_YMM) - 1; }

// False if it is too long, or would not stay in registers.
static bool make_body(Function *function, const Run *run, int abreast, int adjacent, Body *body) {
    Micros *micros = &function->micros;
    micros->abreast = abreast;
    micros->adjacent = adjacent;
    *body = (Body){.first = micros->count, .abreast = abreast};
    lower(run, micros);
    body->end = micros->count;
    if (micros->overflowed)
        return false;
    int most[FILE_COUNT];
    measure_pressure(&function->emitter, *body, most);
    body->pressure = most[VECTORS];
    for (int i = body->first; i < body->end; i++)
        most[VECTORS] += micros->items[i].code == MICRO_TOTAL;
    function->pressure = MAX(function->pressure, most[VECTORS]);
    const bool is_crowded = most[VECTORS] + LOADING_REGISTERS > __builtin_popcount(vector_registers(micros)) ||
                            most[MASKS] > __builtin_popcount(MASK_REGISTERS);
    return abreast == 1 || (!is_crowded && body->end - body->first <= LONGEST_BODY);
}

static bool make_bodies(Function *function, const Run *run, int widest) {
    Micros *micros = &function->micros;
    micros->count = micros->constant_count = function->body_count = function->pressure = function->ending.abreast = 0;
    micros->overflowed = false;
    for (int abreast = widest; abreast > 0; abreast /= 2)
        if (!make_body(function, run, abreast, abreast, &function->bodies[function->body_count++]))
            return false;
    return widest == 1 || function->by_strips || make_body(function, run, 2, 1, &function->ending);
}

// Invariants keep the registers that are left. Constants come last, since most instructions can read them in memory.
static void pin_invariants(Function *function) {
    Emitter *emitter = &function->emitter;
    const Micros *micros = &function->micros;
    for (int code = MICRO_LOAD; code <= MICRO_CONSTANT; code++)
        for (int i = 0; i < micros->count; i++)
            if (micros->items[i].code == code && is_invariant(&micros->items[i]) &&
                has_spare_register(emitter, function->pressure))
                pin(emitter, i);
}

static bool outgrows_cache(const Run *run) {
    return shape_product(run->map->shape, run->map->rank) >= UNCACHED_ELEMENTS;
}

// Sums need strips. On tiles, they also serve prefetching, and the short loops that requantise.
static bool walks_by_strips(const Run *run) {
    bool by_strips = run->access->in_tiles && outgrows_cache(run);
    for (const Sink *sink = run->sinks; sink < run->sinks + run->sink_count; sink++)
        by_strips |= sink->sums || (run->access->in_tiles && is_byte(sink->dtype));
    return by_strips;
}

static bool make_function(Function *function, const Run *run, size_t *entry) {
    Emitter *emitter = &function->emitter;
    for (int abreast = MAX_ABREAST; !make_bodies(function, run, abreast); abreast /= 2)
        if (abreast == 1)
            return false;
    emitter->free_registers[VECTORS] = vector_registers(&function->micros);
    emitter->free_registers[MASKS] = MASK_REGISTERS;
    pin_invariants(function);
    *entry = emit_function(function);
    return !emitter->out_of_slots;
}

bool can_look_up(int vector_bytes) { return vector_bytes == 64 && cpu_extensions() & EXTENSION_AVX512_VBMI; }

bool generate(const Run *run, int vector_bytes, Text *machine_code, size_t *entry) {
    Function *function = calloc(1, sizeof *function);
    machine_code->failed |= !function;
    if (!function)
        return false;
    Micros *micros = &function->micros;
    micros->vector_bytes = vector_bytes;
    micros->lanes = vector_bytes / dtype_size(run->lane);
    micros->wide = vector_bytes == 64;
    micros->doubles = run->lane == BK_F64;
    micros->converts_bf16 = micros->wide && run->access->flushes_subnormals && cpu_extensions() & EXTENSION_AVX512_BF16;
    function->by_strips = walks_by_strips(run);
    function->prefetched_spans = outgrows_cache(run) ? run->map->input_count : 0;
    function->emitter.code = machine_code;
    function->emitter.micros = micros;
    const bool made = make_function(function, run, entry);
    free(function);
    return made;
}
