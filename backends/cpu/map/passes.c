#include "backends/cpu/map/passes.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/map/kernel.h"
#include "base/array.h"

typedef struct {
    Kernel *kernel;
    int operand_count;
    Route routes[MAP_MAX_OPERANDS];
} Pass;

struct Passes {
    Kernel base;
    JobModes modes;
    size_t reserved_bytes; // each pass's own workspace follows them
    ARRAY(Pass) all;
};

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Passes *self = (const Passes *)kernel;
    const Arg workspace = {launch->workspace};
    for (int number = 0; number < self->all.count; number++) {
        const Pass *pass = &self->all.items[number];
        Arg args[MAP_MAX_OPERANDS];
        for (int i = 0; i < pass->operand_count; i++) {
            const Route *route = &pass->routes[i];
            const Arg origin = route->operand == IN_WORKSPACE ? workspace : launch->args[route->operand];
            args[i].integer = (int64_t)((uint64_t)origin.integer + (uint64_t)route->offset);
        }
        void *own = pass->kernel->workspace_bytes ? (char *)launch->workspace + self->reserved_bytes : NULL;
        TRY(pass->kernel->run(pass->kernel, &(Launch){args, own}));
    }
    return NULL;
}

static void merge_axes(Map *map) {
    int last = 0;
    for (int axis = 1; axis < map->rank; axis++) {
        if (map->shape[axis] == 1)
            continue;
        if (map->shape[last] == 1 || axes_merge(map, last, axis))
            map->shape[last] *= map->shape[axis];
        else
            map->shape[++last] = map->shape[axis];
        for (int i = 0; i < map_operand_count(map); i++)
            map->operands[i].strides[last] = map->operands[i].strides[axis];
    }
    map->rank = last + 1;
}

bk_error *passes_add(Passes *passes, const Map *map, const Route *routes) {
    if (!ARRAY_RESERVE(&passes->all, passes->all.count + 1))
        return out_of_memory();
    Map merged = *map;
    merge_axes(&merged);
    Pass *pass = &passes->all.items[passes->all.count];
    pass->operand_count = map_operand_count(map);
    memcpy(pass->routes, routes, (size_t)pass->operand_count * sizeof *routes);
    TRY(prepare_maps(&(Job){.kind = JOB_MAP, .modes = passes->modes, .map_count = 1, .maps = &merged}, &pass->kernel));
    passes->all.count++;
    passes->base.workspace_bytes = MAX(passes->base.workspace_bytes, pass->kernel->workspace_bytes);
    return NULL;
}

Route passes_reserve(Passes *passes, size_t bytes) {
    return (Route){IN_WORKSPACE, (int64_t)reserve_bytes(&passes->reserved_bytes, bytes)};
}

static void destroy(void *object) {
    Passes *self = object;
    for (int i = 0; i < self->all.count; i++)
        release(self->all.items[i].kernel);
    free(self->all.items);
    free(self);
}

bk_error *prepare_passes(const Job *job, const char *algorithm, AddPasses add, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Passes *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->base.run = run;
    self->modes = job->modes;
    snprintf(self->base.algorithm, sizeof self->base.algorithm, "%s", algorithm);
    bk_error *error = add(job->maps, self);
    self->base.workspace_bytes += self->reserved_bytes;
    return deliver(&self->base, error, kernel);
}
