// The parts of the CPU backend that do not depend on the instruction set, other than maps.
#pragma once

#include "backends/cpu/cpu.h"

bk_error *prepare_indexing(const Job *job, Kernel **kernel); // gather and scatter
bk_error *prepare_top_k(const Job *job, Kernel **kernel);

bk_error *cpu_prepare_chain(Device *device, const Job *jobs, int count, int *taken, Kernel **kernel);
bk_error *cpu_measure_peaks(Device *device, DType dtype, const JobModes *modes, Peaks *peaks);
