// The fastest that the cores multiply and add, and copy memory that fits in no cache.
#include "backends/cpu/jobs.h"
#include "backends/cpu/variant.h"
#include "base/platform.h"

enum { LAPS = 5, ROUNDS = 200000, COPIED_BYTES = 96 << 20, PIECE_BYTES = 1 << 20 };

typedef struct {
    const Variant *variant;
    char *memory;
    DType narrow;         // if it has a dot product
    _Atomic double flops; // of one task
} Probe;

static void spin(void *context, int64_t task, int worker) {
    (void)task, (void)worker;
    Probe *probe = context;
    probe->flops =
        probe->narrow ? probe->variant->spin_narrow(probe->narrow, ROUNDS) : probe->variant->spin_arithmetic(ROUNDS);
}

static void touch(void *context, int64_t task, int worker) {
    (void)worker;
    memset(((const Probe *)context)->memory + task * PIECE_BYTES, 1, PIECE_BYTES);
}

// Goes through the maps' own loop, in short rows: the C library's copy would bypass the caches, as no kernel does.
static void copy(void *context, int64_t task, int worker) {
    (void)worker;
    const Probe *probe = context;
    const int64_t size = sizeof(float), row_bytes = 1024;
    char *from = probe->memory + task * PIECE_BYTES;
    for (char *end = from + PIECE_BYTES; from < end; from += row_bytes)
        probe->variant->reals.move((Span){{from + COPIED_BYTES}, 0, size}, (Span){{from}, 0, size}, 1,
                                   row_bytes / size);
}

static double best_seconds(int threads, int64_t count, Task task, Probe *probe) {
    double best = 0;
    for (int lap = 0; lap < LAPS; lap++) {
        const double start = seconds_now();
        parallel_for(threads, count, task, probe);
        const double seconds = seconds_now() - start;
        best = lap == 0 || seconds < best ? seconds : best;
    }
    return best;
}

bk_error *cpu_measure_peaks(Device *device, DType dtype, const JobModes *modes, Peaks *peaks) {
    (void)device;
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    const int threads = MAX(modes->threads, 1);
    Probe probe = {set->f32, pages_map(2 * (size_t)COPIED_BYTES)};
    if (!probe.memory)
        return out_of_memory();
    parallel_for(threads, COPIED_BYTES / PIECE_BYTES, touch, &probe);
    peaks->bytes_per_second = 2.0 * COPIED_BYTES / best_seconds(threads, COPIED_BYTES / PIECE_BYTES, copy, &probe);
    pages_unmap(probe.memory, 2 * (size_t)COPIED_BYTES);

    probe.variant = dtype == BK_F64 ? set->f64 : set->f32;
    probe.narrow = set->f32->dot_product(dtype) ? dtype : 0;
    const double seconds = best_seconds(threads, 4 * (int64_t)threads, spin, &probe);
    peaks->flops_per_second = 4 * threads * probe.flops / seconds;
    return NULL;
}
