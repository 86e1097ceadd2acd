// Runs a map as two: first its reductions, and then its stores, which may overwrite the inputs.
#include "backends/cpu/map/halves.h"

#include <stdlib.h>

#include "backends/cpu/map/kernel.h"

enum { REDUCING, STORING, HALF_COUNT };

typedef struct {
    Kernel base;
    Kernel *halves[HALF_COUNT];
    int operand_counts[HALF_COUNT];
    uint8_t operands[HALF_COUNT][MAP_MAX_OPERANDS]; // their numbers in the whole map
} Halves;

static bk_error *run(const Kernel *base, const Launch *launch) {
    const Halves *kernel = (const Halves *)base;
    for (int half = 0; half < HALF_COUNT; half++) {
        Arg args[MAP_MAX_OPERANDS];
        for (int i = 0; i < kernel->operand_counts[half]; i++)
            args[i] = launch->args[kernel->operands[half][i]];
        Launch own = *launch;
        own.args = args;
        TRY(kernel->halves[half]->run(kernel->halves[half], &own));
    }
    return NULL;
}

static void destroy(void *object) {
    Halves *kernel = object;
    for (int half = 0; half < HALF_COUNT; half++)
        release(kernel->halves[half]);
    free(kernel);
}

static bk_error *prepare_half(const Job *job, int half, Halves *kernel) {
    const Map *whole = job->maps;
    Map map = *whole;
    int count = 0;
    for (int i = 0; i < map_operand_count(whole); i++)
        if (i < whole->input_count || half == (whole->operands[i].reduce ? REDUCING : STORING)) {
            kernel->operands[half][count] = (uint8_t)i;
            map.operands[count++] = whole->operands[i];
        }
    kernel->operand_counts[half] = count;
    map.output_count = count - map.input_count;
    Job own = *job;
    own.maps = &map;
    TRY(prepare_maps(&own, &kernel->halves[half]));
    kernel->base.workspace_bytes = MAX(kernel->base.workspace_bytes, kernel->halves[half]->workspace_bytes);
    return NULL;
}

bk_error *prepare_halves(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Halves *made = object_new(&kind, sizeof *made);
    if (!made)
        return out_of_memory();
    made->base.run = run;
    strcpy(made->base.algorithm, "map, in two passes");
    bk_error *error = prepare_half(job, REDUCING, made);
    return deliver(&made->base, error ? error : prepare_half(job, STORING, made), kernel);
}
