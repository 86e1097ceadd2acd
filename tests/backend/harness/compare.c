// Compares a trial with the reference backend.
#include <math.h>

#include "backends/cpu/scratch.h"
#include "base/hash.h"
#include "tests/backend/harness/buffers.h"

void run_reference(const Job *job, const Arg *args) {
    Device *device = NULL;
    Kernel *kernel = NULL;
    must(reference_backend.open(0, &device));
    must(reference_backend.prepare(device, job, &kernel));
    must(kernel->run(kernel, &(Launch){.args = args}));
    release(kernel);
}

static void run_reference_map(const Map *map, const Arg *args) {
    const Job job = map_job(map, 1);
    run_reference(&job, args);
}

static void run_unfused(const Job *job, Arg *args) {
    Job bare = *job;
    bare.prologues[0] = bare.prologues[1] = bare.epilogue = NULL;
    for (int i = 0; i < 2; i++) {
        const Map *prologue = job->prologues[i];
        if (!prologue)
            continue;
        Arg *own = args + job_offer_args(job, i);
        args[i].pointer = poisoned((size_t)shape_product(prologue->shape, prologue->rank) * sizeof(double));
        own[prologue->input_count] = args[i];
        run_reference_map(prologue, own);
    }
    const int output = job_input_count(job);
    const bool converts = job->epilogue && job->epilogue->operands[0].dtype != job->views[output].dtype;
    if (converts) {
        bare.views[output].dtype = job->epilogue->operands[0].dtype;
        args[job_offer_args(job, 2)].pointer = poisoned((size_t)view_bytes(&bare.views[output]));
    }
    const Arg stored = args[output];
    args[output] = converts ? args[job_offer_args(job, 2)] : stored;
    run_reference(&bare, args);
    if (job->epilogue)
        run_reference_map(job->epilogue, args + job_offer_args(job, 2));
    if (converts)
        free(args[output].pointer);
    args[output] = stored;
    for (int i = 0; i < 2; i++)
        if (job->prologues[i])
            free(args[i].pointer);
}

// Taken from square roots, so that a few huge values do not excuse errors in the rest.
static double typical_size(const Buffer *buffer, const void *values) {
    double sum = 0, count = 0;
    for (int64_t i = buffer->first; i < buffer->first + buffer->count; i++) {
        const double value = load_float(values, buffer->dtype, i);
        if (isfinite(value) && value != 0) {
            sum += sqrt(fabs(value));
            count++;
        }
    }
    return fmax(buffer->floor, count ? 1.5 * pow(sum / count, 2) : 0);
}

static double distance(const Buffer *buffer, const void *expected, int64_t i, double typical) {
    if (!dtype_is_float(buffer->dtype))
        return load_int(buffer->result, buffer->dtype, i) == load_int(expected, buffer->dtype, i) ? 0 : INFINITY;
    const double got = load_float(buffer->result, buffer->dtype, i), wanted = load_float(expected, buffer->dtype, i);
    if (got == wanted || (isnan(got) && isnan(wanted)))
        return 0;
    return isfinite(got) && isfinite(wanted) ? fabs(got - wanted) / (fabs(wanted) + typical) : INFINITY;
}

// The Arg that writes the memory of `arg`, or null if it is only read.
static const Buffer *writer_of(const Trial *trial, int arg) {
    for (int i = arg; i < trial->arg_count; i++)
        if (trial->buffers[i].is_output && (i == arg || trial->buffers[i].same_as == arg))
            return &trial->buffers[i];
    return NULL;
}

static bool buffer_matches(Trial *trial, int arg, const void *expected) {
    const Buffer *buffer = &trial->buffers[arg], *writer = writer_of(trial, arg);
    if (!memcmp(buffer_start(buffer, buffer->result), buffer_start(buffer, (void *)expected), buffer_bytes(buffer)))
        return true;
    const double tolerance = !writer ? 0 : trial->tolerance ? trial->tolerance : writer->tolerance;
    const double typical = typical_size(buffer, expected);
    int64_t wrong = 0;
    for (int64_t i = buffer->first; i < buffer->first + buffer->count; i++) {
        const double error = distance(buffer, expected, i, typical);
        trial->error = fmax(trial->error, error);
        if (!(error <= tolerance) && wrong++ < 4)
            TAP_NOTE("argument %d, offset %" PRId64 ": got %.10g, expected %.10g", arg, i,
                     load_float(buffer->result, buffer->dtype, i), load_float(expected, buffer->dtype, i));
    }
    if (wrong)
        TAP_NOTE("%" PRId64 " of %" PRId64 " are wrong: error %.3g, tolerance %.3g, algorithm %s", wrong, buffer->count,
                 trial->error, tolerance, trial->kernel->algorithm);
    return !wrong;
}

// Only the sum of a row's two statistics is fixed.
static void add_up_statistics(const Buffer *buffer, void *values) {
    for (int64_t i = 0; i < buffer->count; i += 2) {
        const double sum = load_float(values, buffer->dtype, i) + load_float(values, buffer->dtype, i + 1);
        store_float(values, buffer->dtype, i, sum);
        store_float(values, buffer->dtype, i + 1, sum);
    }
}

static bool results_match(Trial *trial) {
    Arg *expected = poisoned((size_t)trial->arg_count * sizeof *expected);
    for (int i = 0; i < trial->arg_count; i++) {
        const Buffer *buffer = &trial->buffers[i];
        expected[i] = buffer->dtype && buffer->same_as >= 0 ? expected[buffer->same_as] : trial->args[i];
        if (owns_memory(buffer))
            expected[i].pointer =
                buffer_origin(buffer, memcpy(poisoned(buffer_bytes(buffer)), buffer_start(buffer, buffer->values),
                                             buffer_bytes(buffer)));
    }
    run_unfused(&trial->job, expected);
    if (trial->job.kind == JOB_ATTENTION && trial->arg_count > ATTENTION_STATISTICS) {
        const Buffer *statistics = &trial->buffers[ATTENTION_STATISTICS];
        add_up_statistics(statistics, statistics->result);
        add_up_statistics(statistics, expected[ATTENTION_STATISTICS].pointer);
    }
    bool matches = true;
    trial->error = 0;
    for (int i = 0; i < trial->arg_count; i++)
        if (owns_memory(&trial->buffers[i])) {
            matches &= buffer_matches(trial, i, expected[i].pointer);
            free(buffer_start(&trial->buffers[i], expected[i].pointer));
        }
    free(expected);
    return matches;
}

static bool runs(Trial *trial, uint64_t *hash) {
    bk_error *error = trial_run(trial);
    if (error)
        TAP_NOTE("%s", error->message);
    release(error);
    for (const Buffer *buffer = trial->buffers; buffer < trial->buffers + trial->arg_count; buffer++)
        if (owns_memory(buffer))
            *hash = hash_bytes(buffer_start(buffer, buffer->result), buffer_bytes(buffer), *hash);
    return !error;
}

bool trial_matches(Trial *trial) {
    uint64_t first = 0, second = 0;
    // While the CPU's own scratch memory is lent, kernels use the workspace, which has guards around it.
    const Scratch held = scratch_borrow(1, 1, NULL);
    const bool has_run = runs(trial, &first);
    scratch_return(held);
    if (!has_run || !results_match(trial))
        return false;
    if (!test_device()->backend->host_memory && !trial->job.modes.deterministic)
        return true;
    if (runs(trial, &second) && first == second)
        return true;
    TAP_NOTE("a second run of %s gave other bits", trial->kernel->algorithm);
    return false;
}

static bool report(Trial *trial, const char *name, va_list arguments) {
    const bool matches = tap_report(trial_matches(trial), name, arguments);
    trial_free(trial); // only now, since the name may quote its algorithm
    return matches;
}

bool trial_check(Trial *trial, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    const bool matches = report(trial, name, arguments);
    va_end(arguments);
    return matches;
}

bool check_job(const Job *job, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    const bool matches = report(trial_new(job), name, arguments);
    va_end(arguments);
    return matches;
}
