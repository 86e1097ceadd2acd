// Kernels made of other kernels: sequences and choices.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/kernel.h"
#include "base/array.h"

typedef struct {
    Kernel *kernel;
    Route *routes;
    int route_count;
} Stage;

typedef struct {
    Kernel kernel;
    bool parallel;
    size_t reserved; // the stages' own workspace starts here
    ARRAY(Stage) stages;
} Sequence;

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Footprint footprint;
    Kernel *candidates[MAX_CANDIDATES];
    int count;
    _Atomic(Kernel *) chosen;
} Choice;

static void sequence_destroy(void *object) {
    Sequence *self = object;
    for (int i = 0; i < self->stages.count; i++) {
        release(self->stages.items[i].kernel);
        free(self->stages.items[i].routes);
    }
    free(self->stages.items);
    free(self);
}

static void choice_destroy(void *object) {
    Choice *self = object;
    for (int i = 0; i < self->count; i++)
        release(self->candidates[i]);
    free(self);
}

static const ObjectKind sequence_kind = {"cuda sequence", sequence_destroy};
static const ObjectKind choice_kind = {"cuda choice", choice_destroy};

static const Kernel *chosen_kernel(Choice *self) {
    if (self->chosen)
        return self->chosen;
    LOCKED(&self->gpu->record_lock);
    if (!self->chosen) {
        const int best = fastest_kernel(self->gpu, &self->footprint, self->candidates, self->count);
        Kernel *chosen = retain(self->candidates[best]);
        memcpy(self->kernel.algorithm, chosen->algorithm, sizeof chosen->algorithm);
        while (self->count)
            release(self->candidates[--self->count]);
        self->chosen = self->candidates[self->count++] = chosen;
    }
    return self->chosen;
}

static bk_error *visit_kernel(const Kernel *kernel, const Launch *launch, bool joins, LeafVisitor visit, void *user) {
    if (object_is(kernel, &choice_kind))
        return visit_kernel(chosen_kernel((Choice *)kernel), launch, joins, visit, user);
    if (!object_is(kernel, &sequence_kind))
        return visit(user, kernel, launch, joins);
    const Sequence *self = (const Sequence *)kernel;
    for (int i = 0; i < self->stages.count; i++) {
        const Stage *stage = &self->stages.items[i];
        Arg args[stage->route_count];
        for (int a = 0; a < stage->route_count; a++) {
            const Route route = stage->routes[a];
            args[a] = route.from == FROM_WORKSPACE ? (Arg){.pointer = launch->workspace} : launch->args[route.from];
            args[a].integer += route.offset;
        }
        const Launch inner = {.args = args,
                              .workspace = launch->workspace ? (char *)launch->workspace + self->reserved : NULL,
                              .stream = launch->stream};
        TRY(visit_kernel(stage->kernel, &inner, i ? self->parallel : joins, visit, user));
    }
    return NULL;
}

bk_error *visit_leaves(const Kernel *kernel, const Launch *launch, LeafVisitor visit, void *user) {
    return visit_kernel(kernel, launch, false, visit, user);
}

bool kernel_is_ready(const Kernel *kernel) {
    kernel = before_warming(kernel);
    bool is_ready = !is_generated(kernel) || generated_is_ready(kernel);
    for (int i = 0; object_is(kernel, &sequence_kind) && i < ((const Sequence *)kernel)->stages.count; i++)
        is_ready &= kernel_is_ready(((const Sequence *)kernel)->stages.items[i].kernel);
    return is_ready;
}

void start_compiling(const Kernel *kernel) {
    kernel = before_warming(kernel);
    if (is_generated(kernel))
        generated_start(kernel);
    for (int i = 0; object_is(kernel, &sequence_kind) && i < ((const Sequence *)kernel)->stages.count; i++)
        start_compiling(((const Sequence *)kernel)->stages.items[i].kernel);
}

static bk_error *run_leaf(void *user, const Kernel *leaf, const Launch *launch, bool joins) {
    (void)user, (void)joins;
    return leaf->run(leaf, launch);
}

static bk_error *run_leaves(const Kernel *kernel, const Launch *launch) {
    return visit_leaves(kernel, launch, run_leaf, NULL);
}

bk_error *sequence_new(bool parallel, Kernel **sequence) {
    Sequence *self = object_new(&sequence_kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->kernel.run = run_leaves;
    self->parallel = parallel;
    *sequence = &self->kernel;
    return NULL;
}

Route sequence_reserve(Kernel *sequence, size_t bytes) {
    Sequence *self = (Sequence *)sequence;
    const Route route = {FROM_WORKSPACE, (int64_t)self->reserved};
    sequence->workspace_bytes = self->reserved += (size_t)round_up((int64_t)bytes, MEMORY_ALIGNMENT);
    return route;
}

bk_error *sequence_add(Kernel *sequence, Kernel *stage, const Route *routes, int route_count) {
    Sequence *self = (Sequence *)sequence;
    Route *copy = malloc((size_t)route_count * sizeof *copy);
    if (!copy || !ARRAY_PUSH(&self->stages, (Stage){stage, copy, route_count})) {
        free(copy);
        release(stage);
        return out_of_memory();
    }
    memcpy(copy, routes, (size_t)route_count * sizeof *copy);
    sequence->workspace_bytes = MAX(sequence->workspace_bytes, self->reserved + stage->workspace_bytes);
    const size_t used = strlen(sequence->algorithm);
    if (snprintf(sequence->algorithm + used, sizeof sequence->algorithm - used, "%s%s", used ? " + " : "",
                 stage->algorithm) < 0)
        sequence->algorithm[used] = '\0';
    return NULL;
}

bk_error *choice_new(Gpu *gpu, const Job *job, Kernel *const *candidates, int count, Kernel **choice) {
    if (count == 1) {
        *choice = candidates[0];
        return NULL;
    }
    Choice *self = object_new(&choice_kind, sizeof *self);
    if (!self) {
        while (count)
            release(candidates[--count]);
        return out_of_memory();
    }
    self->gpu = gpu;
    self->footprint = job_footprint(gpu, job);
    self->kernel.run = run_leaves;
    memcpy(self->kernel.algorithm, candidates[0]->algorithm, sizeof self->kernel.algorithm);
    for (self->count = 0; self->count < count; self->count++) {
        self->candidates[self->count] = candidates[self->count];
        self->kernel.workspace_bytes = MAX(self->kernel.workspace_bytes, candidates[self->count]->workspace_bytes);
    }
    *choice = &self->kernel;
    return NULL;
}
