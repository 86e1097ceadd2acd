// Cuts a chain into bands: a few rows of one image, or a few whole images where those are small.
//
// A task makes one band of the last link, and asks the link before for the rows that it lacks. Each worker keeps the
// latest rows of each link, so it computes a band twice only where it starts a run of tasks. A band's values come
// from the same kernel whoever asks for them.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/chain/chain.h"
#include "backends/cpu/offers.h"
#include "base/platform.h"

enum { BANDS_PER_THREAD = 7 }; // enough to even out threads of unequal speed
enum { LEAST_BANDS_PER_THREAD = 3, LEAST_BAND_PIXELS = 24 };
enum { LEAST_NARROW_BAND_PIXELS = 48 }; // which are multiplied sooner, and so repay less overhead

// What one link does for one band, in rows: steps along the axis that is cut.
typedef struct {
    int64_t first, end;               // of its output
    int64_t first_source, end_source; // of its input, without padding
    int64_t padding;
    int portion;
} Band;

typedef struct {
    int64_t rows, row_bytes; // of the link's output, in one plane
    int64_t pixels;          // in a row
    int64_t capacity;        // the rows that a worker has room for
    size_t kept_at;
} Level;

typedef struct {
    Chain chain;
    int axis;              // 0 for images, 2 for rows
    int64_t planes, count; // the images that are cut one by one, and the bands in each
    int64_t input_plane_bytes, input_row_bytes;
    Level levels[MAX_CHAIN];
    Band (*bands)[MAX_CHAIN];
    size_t portion_workspace_at;
} Bands;

// The rows that a worker holds of one link's output. It has one for each link at the start of its memory.
typedef struct {
    int64_t plane, first, end;
    int64_t next_band;
} Kept;

typedef struct {
    const Bands *bands;
    const Launch *launch;
    Scratch scratch;
    char *memory; // a worker's
    int64_t plane;
} Call;

// ---- Running ----

static char *kept_row(const Call *call, int link, int64_t row) {
    const Level *level = &call->bands->levels[link];
    return call->memory + level->kept_at + (row - ((const Kept *)call->memory)[link].first) * level->row_bytes;
}

static void run_band(const Call *call, int link, int64_t number, void *output);

// Makes the worker hold the input of a band of the next link.
// NOLINTNEXTLINE(misc-no-recursion): once for each link
static void supply(const Call *call, int link, int64_t number) {
    const Bands *self = call->bands;
    const Level *level = &self->levels[link];
    const Band *asker = &self->bands[number][link + 1];
    Kept *kept = (Kept *)call->memory + link;
    if (kept->plane != call->plane || kept->first > asker->first_source || kept->end < asker->first_source) {
        while (self->bands[number][link].first > asker->first_source)
            number--;
        *kept = (Kept){call->plane, self->bands[number][link].first, self->bands[number][link].first, number};
    }
    for (; kept->end < asker->end_source; kept->next_band++) {
        const Band *band = &self->bands[kept->next_band][link];
        if (band->end - kept->first > level->capacity) {
            memmove(kept_row(call, link, kept->first), kept_row(call, link, asker->first_source),
                    (size_t)((kept->end - asker->first_source) * level->row_bytes));
            kept->first = asker->first_source;
        }
        if (band->end > band->first)
            run_band(call, link, kept->next_band, kept_row(call, link, band->first));
        kept->end = band->end;
    }
}

// NOLINTNEXTLINE(misc-no-recursion)
static void run_band(const Call *call, int link, int64_t number, void *output) {
    const Bands *self = call->bands;
    const Band *band = &self->bands[number][link];
    const Level *level = &self->levels[link];
    Place place = {NULL, output, (call->plane * level->rows + band->first) * level->pixels};
    if (link) {
        supply(call, link - 1, number);
        place.input = kept_row(call, link - 1, band->first_source);
    } else {
        place.input = (char *)call->launch->args[0].pointer + call->plane * self->input_plane_bytes +
                      band->first_source * self->input_row_bytes;
    }
    chain_run_portion(&self->chain, band->portion, call->launch, &place, call->memory + self->portion_workspace_at);
}

static void run_task(void *context, int64_t index, int worker) {
    Call call = *(const Call *)context;
    call.memory = scratch_of_worker(call.scratch, worker);
    call.plane = index / call.bands->count;
    run_band(&call, call.bands->chain.link_count - 1, index % call.bands->count, NULL);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Bands *self = (const Bands *)kernel;
    TRY(chain_begin(&self->chain, launch));
    const Scratch scratch = chain_borrow_scratch(&self->chain, launch);
    for (int worker = 0; worker < self->chain.threads; worker++)
        for (int link = 0; link < self->chain.link_count - 1; link++)
            ((Kept *)scratch_of_worker(scratch, worker))[link].plane = -1;
    parallel_for(self->chain.threads, self->planes * self->count, run_task, &(Call){self, launch, scratch});
    scratch_return(scratch);
    return NULL;
}

// ---- Planning ----

static int64_t band_room(void) { return MIN(core_cache_bytes() * 3 / 8, 384 << 10); }

typedef struct {
    int64_t span, stride, padding;
} Reach;

static Reach reach_of(const Job *job, int axis) {
    const Window *window = &job->window;
    return axis ? (Reach){(window->size[0] - 1) * window->dilation[0] + 1, window->stride[0], window->pad_before[0]}
                : (Reach){1, 1, 0};
}

// False if some band would read nothing but padding.
static bool cut_bands(Bands *self, const Job *jobs, int64_t height) {
    const int last = self->chain.link_count - 1;
    for (int64_t number = 0; number < self->count; number++) {
        int64_t end = MIN((number + 1) * height, self->levels[last].rows);
        for (int link = last; link >= 0; link--) {
            const Reach reach = reach_of(&jobs[link], self->axis);
            const int64_t first = number ? self->bands[number - 1][link].end : 0;
            const int64_t start = first * reach.stride - reach.padding;
            const int64_t end_source =
                MIN((end - 1) * reach.stride - reach.padding + reach.span, jobs[link].views[0].shape[self->axis]);
            self->bands[number][link] = (Band){first, end, MAX(start, 0), end_source, MAX(-start, 0)};
            if (end > first && end_source <= MAX(start, 0))
                return false;
            if (link && end > first) {
                const int64_t new_rows = end_source - (number ? self->bands[number - 1][link - 1].end : 0);
                int64_t *capacity = &self->levels[link - 1].capacity;
                *capacity = MAX(*capacity, MAX(end_source - MAX(start, 0), new_rows));
            }
            end = end_source;
        }
    }
    return true;
}

static bool are_alike(const Band *a, const Band *b) {
    return a->end - a->first == b->end - b->first && a->padding == b->padding &&
           a->end_source - a->first_source == b->end_source - b->first_source;
}

static bk_error *find_portion(Bands *self, const Job *whole, int link, int64_t number) {
    Band *band = &self->bands[number][link];
    if (number && are_alike(band, &self->bands[number - 1][link])) {
        band->portion = self->bands[number - 1][link].portion;
        return NULL;
    }
    Job job = *whole;
    for (int i = 0; i < job.view_count; i++) {
        if (i && i < job_input_count(&job))
            continue;
        job.views[i].shape[0] = 1;
        job.views[i].shape[self->axis] = i ? band->end - band->first : band->end_source - band->first_source;
    }
    if (self->axis)
        job.window.pad_before[0] = band->padding;
    return chain_add_portion(&self->chain, link, 0, job, &band->portion);
}

static void lay_out(Bands *self, const Job *jobs) {
    size_t bytes = MAX_CHAIN * sizeof(Kept);
    self->portion_workspace_at = reserve_bytes(&bytes, self->chain.portion_workspace_bytes);
    for (int link = 0; link < self->chain.link_count - 1; link++) {
        Level *level = &self->levels[link];
        const Reach reach = reach_of(&jobs[link + 1], self->axis);
        if (reach.span > reach.stride) // more room means fewer moves of the rows that two bands share
            level->capacity = MAX(level->capacity, MIN(band_room() / level->row_bytes, level->rows));
        level->kept_at = reserve_bytes(&bytes, (size_t)(level->capacity * level->row_bytes));
    }
    chain_reserve_workers(&self->chain, bytes);
}

static void describe_levels(Bands *self, const Job *jobs, int axis) {
    const View *input = &jobs->views[0];
    self->axis = axis;
    self->planes = axis ? input->shape[0] : 1;
    self->input_plane_bytes = input->strides[0] * dtype_size(input->dtype);
    self->input_row_bytes = input->strides[axis] * dtype_size(input->dtype);
    for (int link = 0; link < self->chain.link_count; link++) {
        const View *output = output_view(&jobs[link]);
        const int64_t rows = output->shape[axis], row_bytes = view_bytes(output) / self->planes / rows;
        self->levels[link] = (Level){rows, row_bytes, row_bytes / dtype_size(output->dtype) / output->shape[1]};
    }
}

// In rows of the last link, or 0 if bands would not pay.
static int64_t choose_height(Bands *self, const Job *jobs) {
    const int count = self->chain.link_count;
    const int64_t threads = self->chain.threads, images = jobs->views[0].shape[0];
    const int64_t passed = chain_passed_bytes(jobs, count);
    describe_levels(self, jobs, passed / images <= band_room() && images >= LEAST_BANDS_PER_THREAD * threads ? 0 : 2);
    const Level *last = &self->levels[count - 1];
    const int64_t least_pixels = has_narrow_inputs(jobs) ? LEAST_NARROW_BAND_PIXELS : LEAST_BAND_PIXELS;
    const int64_t rows = self->planes * last->rows, least = divide_up(least_pixels, last->pixels);
    const int64_t height = MAX(MIN(band_room() / divide_up(passed, rows), rows / (BANDS_PER_THREAD * threads)), least);
    int64_t weights = 0; // which each band reads again
    for (const Job *job = jobs; job < jobs + count; job++)
        weights += job->kind == JOB_CONV ? view_bytes(&job->views[1]) : 0;
    const bool pays = weights <= band_room() / 2 && rows / height >= LEAST_BANDS_PER_THREAD * threads;
    return pays ? MIN(height, last->rows) : 0;
}

static bk_error *plan(Bands *self, const Job *jobs, bool *pays) {
    const int last = self->chain.link_count - 1;
    const int64_t height = choose_height(self, jobs), rows = self->levels[last].rows;
    if (!height)
        return NULL;
    self->count = divide_up(rows, height);
    if (!(self->bands = calloc((size_t)self->count, sizeof *self->bands)))
        return out_of_memory();
    if (!cut_bands(self, jobs, height))
        return NULL;
    for (int link = 0; link <= last; link++)
        for (int64_t number = 0; number < self->count; number++) {
            const Band *band = &self->bands[number][link];
            if (band->end > band->first)
                TRY(find_portion(self, &jobs[link], link, number));
            if (band->portion < 0)
                return NULL;
        }
    lay_out(self, jobs);
    self->chain.base.run = run;
    snprintf(self->chain.base.algorithm, sizeof self->chain.base.algorithm,
             "chain, %" PRId64 " bands of %" PRId64 " %s", self->planes * self->count, height,
             self->axis ? "rows" : "images");
    *pays = true;
    return NULL;
}

static void destroy(void *object) {
    Bands *self = object;
    chain_free_portions(&self->chain);
    free(self->bands);
    free(self);
}

bk_error *prepare_bands(const Job *jobs, int count, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Bands *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    chain_start(&self->chain, jobs, count);
    bool pays = false;
    bk_error *error = plan(self, jobs, &pays);
    if (pays)
        *kernel = &self->chain.base;
    else
        release(self);
    return error;
}
