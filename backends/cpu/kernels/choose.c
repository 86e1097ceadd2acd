// Asks each algorithm for a job's kind in turn, until one takes the job.
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/map/map.h"
#include "backends/cpu/variant.h"

#define KIND(kind) (1U << (kind))
#define CONVOLUTIONS (KIND(JOB_CONV) | KIND(JOB_CONV_DATA_GRAD) | KIND(JOB_CONV_WEIGHT_GRAD))

static const struct {
    unsigned kinds;
    Prepare prepare;
} algorithms[] = {
    {CONVOLUTIONS, prepare_conv},
    {KIND(JOB_MATMUL), prepare_matmul},
};

static bk_error *prepare(const Job *job, Kernel **kernel) {
    for (int i = 0; i < COUNT_OF(algorithms) && !*kernel; i++)
        if (algorithms[i].kinds & KIND(job->kind))
            TRY(algorithms[i].prepare(job, kernel));
    return NULL;
}

const Variant VARIANT(variant) = {
    .prepare = prepare,
    .reals = {&real_arithmetic, &real_reductions, move_reals},
#if REAL_BITS == 64
    .integers = {&integer_arithmetic, &integer_reductions, move_reals},
    .positions = write_positions,
    .move_bytes = move_1_byte,
    .move_pairs = move_2_bytes,
#endif
};
