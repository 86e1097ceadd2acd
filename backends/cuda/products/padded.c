// Convolutions whose channels do not fill 16 bytes, run on copies in which zeros fill each group's channels up.
#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

// A view as a stack of matrices, each of which is padded below and to the right.
typedef struct {
    int64_t count, rows, columns, padded_rows, padded_columns;
} Stack;

static bool is_padded(const Stack *s) { return s->rows != s->padded_rows || s->columns != s->padded_columns; }

// Makes `view` that of the padded copy.
static Stack pad_view(View *view, int64_t groups, bool is_weights) {
    const int64_t lanes = 16 / dtype_size(view->dtype), taps = shape_product(view->shape + 2, view->rank - 2);
    const int64_t columns = view->shape[1] / (is_weights ? 1 : groups), outputs = view->shape[0] / groups;
    const Stack stack =
        is_weights ? (Stack){groups, outputs * taps, columns, round_up(outputs, lanes) * taps, round_up(columns, lanes)}
                   : (Stack){view_elements(view) / columns, 1, columns, 1, round_up(columns, lanes)};
    view->shape[0] = is_weights ? groups * round_up(outputs, lanes) : view->shape[0];
    view->shape[1] = (is_weights ? 1 : groups) * stack.padded_columns;
    if (is_padded(&stack))
        view->alignment = 16;
    *view = as_channels_last(*view);
    return stack;
}

static bk_error *add_padding(Gpu *gpu, const Job *inner, int input, const Stack *s, Route to, Kernel *sequence) {
    enum { THREADS = 256, EACH_TAKES = 2 };
    const View *padded = &inner->views[input];
    const Job copy = {.kind = JOB_RESAMPLE, .view_count = 2, .modes = inner->modes, .views = {*padded, *padded}};
    Recipe recipe = job_recipe(&copy, "pad", source_pad, THREADS);
    text_add(&recipe.definitions,
             "constexpr offset ROWS = %" PRId64 ", COLUMNS = %" PRId64 ", PADDED_ROWS = %" PRId64 ", VECTORS = %" PRId64
             ", EACH_TAKES = %d;\n",
             s->rows, s->columns, s->padded_rows, s->padded_columns * dtype_size(padded->dtype) / 16, EACH_TAKES);
    add_size(&recipe.sizes, view_bytes(padded) / 16);
    recipe.grid[0] = (unsigned)divide_up(view_bytes(padded) / 16, (int64_t)THREADS * EACH_TAKES);
    Kernel *kernel;
    TRY(generated_new(gpu, &recipe, &kernel));
    return sequence_add(sequence, kernel, (Route[]){{input}, to}, 2);
}

// With one group, the epilogue reads the padded result as it is.
static bk_error *add_cropping(Gpu *gpu, const Job *job, const Stack *s, Route padded, Kernel *sequence) {
    if (job->epilogue) {
        Map map = *job->epilogue;
        Route routes[MAP_MAX_OPERANDS] = {padded};
        for (int i = 1; i < map_operand_count(&map); i++)
            routes[i] = (Route){job_offer_args(job, 2) + i};
        map.operands[0].strides[0] = s->padded_columns;
        map.operands[0].alignment = 16;
        return sequence_add_map(gpu, job, sequence, &map, routes);
    }
    const View *result = &job->views[2];
    const View from = {result->dtype, 16, 3, .strides = {s->padded_rows * s->padded_columns, s->padded_columns, 1}};
    const View to = {result->dtype, result->alignment, 3, .strides = {s->rows * s->columns, s->columns, 1}};
    return sequence_add_copy(gpu, job, sequence, (int64_t[]){s->count, s->rows, s->columns}, &from, &to, false,
                             (Route[]){padded, {2}});
}

static bk_error *add_stages(Gpu *gpu, const Job *job, Kernel *sequence) {
    Job inner;
    memcpy(&inner, job, sizeof inner);
    Route routes[MAX_JOB_ARGS];
    for (int i = 0; i < COUNT_OF(routes); i++)
        routes[i] = (Route){i};
    Stack stacks[3];
    for (int i = 0; i < 3; i++) {
        stacks[i] = pad_view(&inner.views[i], job->window.groups, i == conv_views(job).w_arg);
        if (is_padded(&stacks[i]))
            routes[i] = sequence_reserve(sequence, (size_t)view_bytes(&inner.views[i]));
    }
    for (int i = 0; i < 2; i++)
        if (is_padded(&stacks[i]))
            TRY(add_padding(gpu, &inner, i, &stacks[i], routes[i], sequence));
    if (is_padded(&stacks[2]))
        inner.epilogue = NULL;
    Kernel *kernel = NULL;
    TRY(gpu_prepare_product(gpu, &inner, &kernel));
    TRY(sequence_add(sequence, kernel, routes, job_arg_count(&inner)));
    return is_padded(&stacks[2]) ? add_cropping(gpu, job, &stacks[2], routes[2], sequence) : NULL;
}

bk_error *gpu_prepare_padded(Gpu *gpu, const Job *job, Kernel **kernel) {
    const bool is_grouped = job->window.groups > 1;
    Job fused;
    memcpy(&fused, job, sizeof fused);
    fused.epilogue = is_grouped ? NULL : job->epilogue;
    Kernel *sequence;
    TRY(sequence_new(false, &sequence));
    TRY(keep_unless(add_stages(gpu, &fused, sequence), &sequence));
    if (is_grouped)
        return append_epilogue(gpu, job, sequence, kernel);
    *kernel = sequence;
    return NULL;
}
