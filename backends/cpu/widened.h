// Runs a job of a narrow type on the f32 kernels. Those convert images tile by tile. What they cannot is converted
// whole: weights, matrices, and images that are not channels-last.
#pragma once

#include "backends/cpu/cpu.h"

bk_error *prepare_widened(const Job *job, Kernel **kernel);

// For a job whose inputs `inner` reads as they are, and whose result it leaves in f32.
bk_error *prepare_with_wide_result(const Job *job, Prepare inner, Kernel **kernel);

// For an `inner` that reads or makes a convolution's weights as they are, and for the converse: only they are
// converted.
bk_error *prepare_with_wide_images(const Job *job, Prepare inner, Kernel **kernel);
bk_error *prepare_with_wide_weights(const Job *job, Prepare inner, Kernel **kernel);

// What the f32 kernels are given, and what the conversions around them cost.
Job widened_job(const Job *job);
Job job_with_wide_images(const Job *job);
double copying_cycles(const Job *job, int view); // on each run
