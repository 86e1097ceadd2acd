// The parts of the CPU backend that do not depend on the instruction set.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/map/kernel.h"

bk_error *prepare_row_map(const Job *job, Kernel **kernel);
bk_error *prepare_indexing(const Job *job, Kernel **kernel); // gather and scatter
bk_error *prepare_nonzero(const Job *job, Kernel **kernel);
bk_error *prepare_fft(const Job *job, Kernel **kernel);
bk_error *prepare_top_k(const Job *job, Kernel **kernel);

// These serve every type, and take no offers. Other kinds go to the table in kernels/variant.c, and what that lacks to
// the reference backend's loops.
static inline Prepare plain_preparer(JobKind kind) {
    static const Prepare by_kind[JOB_KIND_COUNT] = {
        [JOB_MAP] = prepare_maps,         [JOB_NONZERO] = prepare_nonzero, [JOB_GATHER] = prepare_indexing,
        [JOB_SCATTER] = prepare_indexing, [JOB_FFT] = prepare_fft,         [JOB_TOP_K] = prepare_top_k,
        [JOB_ROW_MAP] = prepare_row_map,
    };
    return by_kind[kind];
}

bk_error *cpu_prepare_chain(Device *device, const Job *jobs, int count, int *taken, Kernel **kernel);
bk_error *cpu_measure_peaks(Device *device, DType dtype, const JobModes *modes, Peaks *peaks);
