// Prologues and epilogues inside generated kernels. A kernel always reads its inputs through a prologue and stores
// through an epilogue: where the job offers none, it is a plain copy.
#pragma once

#include "backends/cuda/emit/emit.h"

static inline const View *job_output(const Job *job) { return &job->views[job_input_count(job)]; }

// The extent of the axis that is last in memory.
static inline int64_t view_channels(const Job *job, const View *view) {
    return view->shape[job_record(job)->channel_axis];
}

// Starts a recipe that has the job's Args, and defines `offset` for it.
Recipe job_recipe(const Job *job, const char *name, const char *template, unsigned threads);

static inline void add_sizes(Recipe *recipe, const int64_t *values, int count) {
    for (int i = 0; i < count; i++)
        add_size(&recipe->sizes, values[i]);
}
#define ADD_SIZES(recipe, ...) add_sizes(recipe, (const int64_t[]){__VA_ARGS__}, COUNT_OF(((int64_t[]){__VA_ARGS__})))

// The largest power of two, up to 16 bytes' worth, that divides `channels`.
int channel_lanes(int64_t channels, DType dtype);
// The same for a kernel that reads and writes all of the job's views in vectors of channels.
int job_lanes(const Job *job);

// How many of an offer's inputs change from row to row, and so are streamed from memory. At least 1.
int loaded_streams(const Map *offer);
bool epilogue_is_usable(const Job *job);
void emit_prologue(Recipe *recipe, const Job *job, int input, const char *name, int lanes);
// Defines Link, for the epilogue of a job that hands its result to the next in a chain, and moves on to that job's
// Args.
void emit_link(Recipe *recipe, const Job *job, int lanes);
// Defines Epilogue. A group of `splits` blocks shares `columns` vectors of channels.
void emit_epilogue(Recipe *recipe, const Job *job, int lanes, int64_t columns, int64_t groups, int64_t splits);

// Defines `name`(axis) as a constant function that gives these values.
void emit_axes(Text *text, const char *name, const int64_t *values, int count);
// Defines SPATIAL and the window's functions, with `wide` and `narrow` for the extents before and after it.
void emit_window(Text *text, const Window *window, const View *wide, const View *narrow);
