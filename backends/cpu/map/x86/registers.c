// Emits a body, and gives its values registers on the way. When they run out, the value that is needed last leaves.
//
// What is in memory already is loaded only when an instruction needs it, and not at all if that can read it there.
#include "backends/cpu/map/x86/emitter.h"

enum { ARGUMENTS = 3 };

static const Opcode vmovups_load = {MAP_0F, NO_PREFIX, 0x10}, vmovups_store = {MAP_0F, NO_PREFIX, 0x11};

static Ref argument_of(const Micro *micro, int number) {
    return (Ref)(number == 0 ? micro->a : number == 1 ? micro->b : micro->c);
}

#define FOR_READS(name, micro)                                                                                         \
    for (int number = 0, name; number < ARGUMENTS && (name = argument_of(micro, number)) != NO_MICRO; number++)

static bool reads(const Micro *micro, int value) { return micro->a == value || micro->b == value || micro->c == value; }

static RegisterFile file_of(const Micros *micros, int value) {
    return micros->wide && micros->items[value].code >= MICRO_COMPARE ? MASKS : VECTORS;
}

static void find_readers(Emitter *emitter, Body body) {
    for (int i = 0; i < body.end; i++) {
        Home *home = &emitter->homes[i];
        *home = (Home){(int8_t)(home->pinned ? home->reg : NO_REGISTER), NO_SLOT, home->pinned, 0, NO_MICRO};
    }
    for (int i = body.first; i < body.end; i++)
        FOR_READS(read, &emitter->micros->items[i]) {
            emitter->homes[read].reads = (uint8_t)MIN(emitter->homes[read].reads + 1, UINT8_MAX);
            emitter->homes[read].last_read = (Ref)i;
        }
}

// A store may overwrite what was loaded, so a load that a store reads cannot wait.
static bool can_wait(const Emitter *emitter, int value) {
    const Micro *items = emitter->micros->items;
    const Home *home = &emitter->homes[value];
    return is_invariant(&items[value]) || items[value].code == MICRO_TOTAL || home->pinned ||
           (items[value].code == MICRO_LOAD && home->reads == 1 && items[home->last_read].code != MICRO_STORE);
}

void measure_pressure(Emitter *emitter, Body body, int most[FILE_COUNT]) {
    const Micros *micros = emitter->micros;
    find_readers(emitter, body);
    int live[FILE_COUNT] = {0};
    most[VECTORS] = most[MASKS] = 0;
    for (int i = body.first; i < body.end; i++) {
        const Micro *micro = &micros->items[i];
        FOR_READS(read, micro) {
            const bool is_repeat = (number > 0 && read == micro->a) || (number > 1 && read == micro->b);
            live[file_of(micros, read)] -=
                emitter->homes[read].last_read == i && !can_wait(emitter, read) && !is_repeat;
        }
        const RegisterFile file = file_of(micros, i);
        live[file] += emitter->homes[i].reads && !can_wait(emitter, i);
        most[file] = MAX(most[file], live[file]);
    }
}

// ---- The stack ----

static Place slot_of(const Emitter *emitter, int value) {
    return at_address(RSP, emitter->homes[value].slot * SLOT_BYTES);
}

static void emit_stack_move(Emitter *emitter, int value, bool stores) {
    const int reg = (int)emitter->homes[value].reg;
    if (file_of(emitter->micros, value) == VECTORS)
        emit_vector(emitter, stores ? vmovups_store : vmovups_load, reg, 0, slot_of(emitter, value), 0);
    else
        emit_vex(
            emitter->code,
            (VectorInstruction){{MAP_0F, NO_PREFIX, 0x90 + stores, 1}, 16, reg, 0, slot_of(emitter, value)}); // kmovq
}

static void release_register(Emitter *emitter, int value) {
    Home *home = &emitter->homes[value];
    if (home->reg != NO_REGISTER)
        emitter->free_registers[file_of(emitter->micros, value)] |= 1U << home->reg;
    home->reg = NO_REGISTER;
}

static int next_read(const Emitter *emitter, int value, int position) {
    while (position < emitter->homes[value].last_read && !reads(&emitter->micros->items[position], value))
        position++;
    return position;
}

static void evict(Emitter *emitter, RegisterFile file, int position) {
    int victim = 0, latest = -1;
    for (int i = 0; i < position; i++) {
        const Home *home = &emitter->homes[i];
        if (home->reg == NO_REGISTER || home->pinned || file_of(emitter->micros, i) != file)
            continue;
        const int next = next_read(emitter, i, position);
        const bool leaves_freely = next > position && is_invariant(&emitter->micros->items[i]);
        if (next + (leaves_freely ? MAX_MICROS : 0) > latest) {
            latest = next + (leaves_freely ? MAX_MICROS : 0);
            victim = i;
        }
    }
    Home *home = &emitter->homes[victim];
    if (home->slot == NO_SLOT && !is_invariant(&emitter->micros->items[victim])) {
        emitter->out_of_slots |= !emitter->free_slots;
        home->slot = (int8_t)(emitter->free_slots ? __builtin_ctzll(emitter->free_slots) : 0);
        emitter->free_slots &= emitter->free_slots - 1;
        emit_stack_move(emitter, victim, true);
    }
    release_register(emitter, victim);
}

static int take_register(Emitter *emitter, RegisterFile file, int position) {
    if (!emitter->free_registers[file])
        evict(emitter, file, position);
    const int reg = __builtin_ctz(emitter->free_registers[file]);
    emitter->free_registers[file] &= ~(1U << reg);
    return reg;
}

// ---- Operations ----

static void fetch(Emitter *emitter, int value, int position) {
    Home *home = &emitter->homes[value];
    if (home->reg != NO_REGISTER)
        return;
    home->reg = (int8_t)take_register(emitter, file_of(emitter->micros, value), position);
    if (home->slot != NO_SLOT)
        emit_stack_move(emitter, value, false);
    else
        emit_access(emitter, &emitter->micros->items[value], home->reg);
}

static bool dies_at(const Emitter *emitter, int value, int position) {
    return !emitter->homes[value].pinned && emitter->homes[value].last_read == position;
}

static void release_dead_registers(Emitter *emitter, int position) {
    FOR_READS(read, &emitter->micros->items[position]) {
        if (dies_at(emitter, read, position))
            release_register(emitter, read);
    }
}

static void release_dead_slots(Emitter *emitter, int position) {
    FOR_READS(read, &emitter->micros->items[position]) {
        if (dies_at(emitter, read, position) && emitter->homes[read].slot != NO_SLOT)
            emitter->free_slots |= 1ULL << emitter->homes[read].slot;
    }
}

// The number of the argument to read from memory, or -1.
static int choose_memory_argument(const Emitter *emitter, const Micro *micro) {
    int chosen = -1;
    FOR_READS(read, micro) {
        const Home *home = &emitter->homes[read];
        const bool is_repeated = (micro->a == read) + (micro->b == read) + (micro->c == read) > 1;
        if (home->reg == NO_REGISTER && memory_arguments(micro) >> number & 1 && !is_repeated &&
            (home->slot != NO_SLOT || is_whole_operand(emitter, &emitter->micros->items[read])))
            chosen = number;
    }
    return chosen;
}

// Gives the register of an argument that dies here, or else of a copy of one, which then stands for it.
static int register_to_overwrite(Emitter *emitter, int position, Place arguments[ARGUMENTS]) {
    const Micro *micro = &emitter->micros->items[position];
    FOR_READS(read, micro) {
        if (overwritten_arguments(micro) >> number & 1 && !arguments[number].in_memory &&
            dies_at(emitter, read, position)) {
            emitter->homes[read].reg = NO_REGISTER;
            return arguments[number].base;
        }
    }
    Place *copied = &arguments[arguments[0].in_memory];
    const int reg = take_register(emitter, VECTORS, position);
    emit_vector(emitter, vmovups_load, reg, 0, *copied, 0);
    *copied = in_register(reg);
    return reg;
}

static int register_of_total(const Emitter *emitter, const Micro *micro) {
    FOR_READS(read, micro) {
        if (emitter->micros->items[read].code == MICRO_TOTAL)
            return emitter->homes[read].reg;
    }
    return NO_REGISTER;
}

static void emit_micro(Emitter *emitter, int position) {
    const Micro *micro = &emitter->micros->items[position];
    const int in_memory = choose_memory_argument(emitter, micro);
    Place arguments[ARGUMENTS] = {0};
    FOR_READS(read, micro) {
        if (number != in_memory)
            fetch(emitter, read, position);
        arguments[number] = (Place){number == in_memory, (int)emitter->homes[read].reg};
    }
    if (micro->code == MICRO_STORE) {
        emit_access(emitter, micro, arguments[0].base);
        release_dead_registers(emitter, position);
        return;
    }
    const int total = register_of_total(emitter, micro);
    int result = total == NO_REGISTER && overwritten_arguments(micro)
                     ? register_to_overwrite(emitter, position, arguments)
                     : total;
    release_dead_registers(emitter, position);
    if (result == NO_REGISTER)
        result = take_register(emitter, file_of(emitter->micros, position), position);
    if (in_memory >= 0) {
        const Ref read = argument_of(micro, in_memory);
        arguments[in_memory] = emitter->homes[read].slot != NO_SLOT ? slot_of(emitter, read)
                                                                    : locate(emitter, &emitter->micros->items[read]);
    }
    emit_operation(emitter, micro, result, arguments);
    if (total == NO_REGISTER)
        emitter->homes[position].reg = (int8_t)result;
}

void emit_body(Emitter *emitter, Body body) {
    find_readers(emitter, body);
    emitter->free_slots = (1ULL << STACK_SLOTS) - 1;
    for (int i = body.first; i < body.end; i++) {
        const int code = emitter->micros->items[i].code;
        if (code >= MICRO_STORE)
            emit_micro(emitter, i);
        else if (emitter->homes[i].reads && !can_wait(emitter, i))
            fetch(emitter, i, i);
        release_dead_slots(emitter, i);
    }
}
