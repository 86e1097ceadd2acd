// Cuts a chain that widens and narrows again into slices of the wide channels. That suits small images with large
// weights: no rows are computed twice, and each thread reads only its own weights.
//
// Each slice gives a share of the last convolution's sums. A map adds the shares in order, and applies the epilogue.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/chain/chain.h"
#include "backends/cpu/map/kernel.h"
#include "backends/cpu/offers.h"
#include "base/platform.h"

enum { MAX_SLICES = 8, CHANNEL_STEP = 16, LEAST_CHANNELS = 48 };

typedef struct {
    Chain chain; // its portions go by slice, then by link
    Kernel *finish;
    int count;
    int64_t channels;
    size_t filter_bytes[MAX_CHAIN]; // the weights for one wide channel; in the last link, for one of its filters too
    int64_t last_filters;
    size_t gathered_at; // in the packed weights: room for one slice of the last link's
    size_t shares_at, share_bytes, outputs_at[MAX_CHAIN];
} Slices;

typedef struct {
    const Slices *slices;
    const Launch *launch;
    Scratch scratch;
} Call;

static int64_t slice_start(const Slices *self, int64_t slice) {
    return MIN(part_start(divide_up(self->channels, CHANNEL_STEP), self->count, slice) * CHANNEL_STEP, self->channels);
}

static char *share_of(const Slices *self, const Launch *launch, int64_t slice) {
    return (char *)launch->workspace + self->shares_at + (size_t)slice * self->share_bytes;
}

static void run_task(void *context, int64_t slice, int worker) {
    const Call *call = context;
    const Slices *self = call->slices;
    const int links = self->chain.link_count;
    char *memory = scratch_of_worker(call->scratch, worker);
    Place place = {.output = call->launch->args[0].pointer, .channel = slice_start(self, slice)};
    for (int link = 0; link < links; link++) {
        place.input = place.output;
        place.output = link < links - 1 ? memory + self->outputs_at[link] : share_of(self, call->launch, slice);
        chain_run_portion(&self->chain, (int)slice * links + link, call->launch, &place, memory);
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Slices *self = (const Slices *)kernel;
    const Scratch scratch = chain_borrow_scratch(&self->chain, launch);
    parallel_for(self->chain.threads, self->count, run_task, &(Call){self, launch, scratch});
    scratch_return(scratch);
    const Link *last = &self->chain.links[self->chain.link_count - 1];
    const Arg *own = launch->args + last->first_arg + last->output;
    Arg args[MAP_MAX_OPERANDS];
    for (int slice = 0; slice < self->count; slice++)
        args[slice].pointer = share_of(self, launch, slice);
    const int skipped = last->epilogue_output ? 2 : 0; // the bare output, as a view and as the epilogue's input
    memcpy(args + self->count, own + skipped, (size_t)(last->arg_count - last->output - skipped) * sizeof *args);
    return self->finish->run(self->finish, &(Launch){.args = args});
}

static bk_error *pack(const Kernel *kernel, const Arg *args, void *packed) {
    const Slices *self = (const Slices *)kernel;
    const Chain *chain = &self->chain;
    char *gathered = (char *)packed + self->gathered_at;
    for (int i = 0; i < chain->portions.count; i++) {
        const Portion *portion = &chain->portions.items[i];
        const size_t step = self->filter_bytes[portion->link];
        const char *weights = (char *)args[chain->links[portion->link].first_arg + 1].pointer;
        weights += (size_t)portion->channel * step;
        if (portion->link == chain->link_count - 1) {
            const size_t length = (size_t)(slice_start(self, i / chain->link_count + 1) - portion->channel) * step;
            for (size_t filter = 0; filter < (size_t)self->last_filters; filter++)
                memcpy(gathered + filter * length, weights + filter * (size_t)self->channels * step, length);
            weights = gathered;
        }
        TRY(portion->kernel->pack(portion->kernel, weights, (char *)packed + portion->packed_at));
    }
    return NULL;
}

// ---- Planning ----

static void set_channels(View *view, int64_t channels) {
    for (int axis = 0; axis < view->rank; axis++)
        view->strides[axis] = axis == 1 ? 1 : view->strides[axis] / view->shape[1] * channels;
    view->shape[1] = channels;
}

// What the shares are kept in.
static DType sums_type(const Job *job) {
    return dtype_is_float(job->views[0].dtype) ? dtype_lane(job->views[0].dtype) : BK_I32;
}

static int64_t share_bytes(const Job *last) {
    return shape_product(last->views[2].shape, last->views[2].rank) * dtype_size(sums_type(last));
}

static Job slice_of(Job job, bool is_first, bool is_last, int64_t channels) {
    if (!is_first)
        set_channels(&job.views[0], channels);
    if (is_last) {
        set_channels(&job.views[1], channels);
        job.views[2].dtype = (int16_t)sums_type(&job);
        job.epilogue = NULL;
    } else {
        job.views[1].shape[0] = channels;
        set_channels(&job.views[2], channels);
        job.window.groups = is_first ? 1 : channels;
    }
    return job;
}

// Integer sums that only go on as floats can be added as floats.
static uint8_t lane_of_bare_result(const Map *epilogue) {
    uint8_t lane = BK_F32;
    for (const Instruction *load = epilogue->code; load < epilogue->code + epilogue->length; load++)
        if (load->code == CODE_LOAD && load->a == 0 && load->lane != BK_F32)
            lane = (uint8_t)dtype_lane(epilogue->operands[0].dtype);
    return lane;
}

// The last link's epilogue, with the sum of the shares for its input 0. False if that is too large.
static bool make_finish(const Job *last, int shares, Map *map) {
    const View *output = output_view(last);
    const Map epilogue_of_sums = offer_for_tiles(last, EPILOGUE, sums_type(last)), *epilogue = &epilogue_of_sums;
    const int64_t channels = output->shape[1], rows = shape_product(output->shape, output->rank) / channels;
    const Operand dense = {.dtype = (uint8_t)sums_type(last), .strides = {channels, 1}};
    const uint8_t dtype = lane_of_bare_result(epilogue);
    const int added = 2 * shares - 1;
    if (map_operand_count(epilogue) + shares - 1 > MAP_MAX_OPERANDS || epilogue->length + added > MAP_MAX_CODE)
        return false;
    *map = (Map){2, epilogue->input_count + shares - 1, epilogue->output_count, 0, {rows, channels}};
    for (int i = 0; i < shares; i++) {
        map->operands[i] = dense;
        map->code[map->length++] = (Instruction){CODE_LOAD, dtype, (uint16_t)i};
        if (i)
            map->code[map->length++] = (Instruction){CODE_ADD, dtype, (uint16_t)(2 * i - 2), (uint16_t)(2 * i - 1)};
    }
    for (int i = 1; i < map_operand_count(epilogue); i++) {
        map->operands[shares - 1 + i] = epilogue->operands[i];
        map->operands[shares - 1 + i].value += i < epilogue->input_count ? 0 : added;
    }
    for (const Instruction *old = epilogue->code; old < epilogue->code + epilogue->length; old++) {
        Instruction *made = memcpy(&map->code[map->length++], old, sizeof *old);
        uint16_t *arguments[] = {&made->a, &made->b, &made->c};
        for (int i = 0; i < code_arity(old->code); i++)
            *arguments[i] += added;
        if (old->code == CODE_LOAD && old->a)
            made->a += shares - 1;
        else if (old->code == CODE_LOAD)
            *made = (Instruction){CODE_CAST, old->lane, (uint16_t)(added - 1), dtype};
    }
    return true;
}

static void lay_out(Slices *self, const Job *jobs) {
    const int last = self->chain.link_count - 1;
    const int64_t widest = divide_up(divide_up(self->channels, CHANNEL_STEP), self->count) * CHANNEL_STEP;
    Kernel *base = &self->chain.base;
    size_t own_bytes = self->chain.portion_workspace_bytes;
    for (int link = 0; link < last; link++) {
        self->filter_bytes[link] = (size_t)(view_bytes(&jobs[link].views[1]) / self->channels);
        self->outputs_at[link] =
            reserve_bytes(&own_bytes, (size_t)(view_bytes(&jobs[link].views[2]) / self->channels * widest));
    }
    self->filter_bytes[last] = (size_t)dtype_size(jobs[last].views[1].dtype);
    self->last_filters = jobs[last].views[1].shape[0];
    self->gathered_at =
        reserve_bytes(&base->packed_bytes, (size_t)(self->last_filters * widest) * self->filter_bytes[last]);
    reserve_bytes(&self->share_bytes, (size_t)share_bytes(&jobs[last]));
    chain_reserve_workers(&self->chain, own_bytes);
    self->shares_at = reserve_bytes(&base->workspace_bytes, (size_t)self->count * self->share_bytes);
}

static bk_error *plan(Slices *self, const Job *jobs, bool *pays) {
    const int last = self->chain.link_count - 1;
    Map finish;
    if (!make_finish(&jobs[last], self->count, &finish))
        return NULL;
    for (int slice = 0; slice < self->count; slice++)
        for (int link = 0; link <= last; link++) {
            const int64_t first = slice_start(self, slice), channels = slice_start(self, slice + 1) - first;
            int number;
            TRY(chain_add_portion(&self->chain, link, first, slice_of(jobs[link], link == 0, link == last, channels),
                                  &number));
            if (number < 0 || !self->chain.portions.items[number].packs)
                return NULL;
        }
    TRY(prepare_maps(&(Job){.kind = JOB_MAP, .modes = jobs->modes, .map_count = 1, .maps = &finish}, &self->finish));
    lay_out(self, jobs);
    Kernel *base = &self->chain.base;
    base->run = run;
    base->pack_chain = pack;
    snprintf(base->algorithm, sizeof base->algorithm, "chain, %d slices", self->count);
    *pays = true;
    return NULL;
}

static void destroy(void *object) {
    Slices *self = object;
    chain_free_portions(&self->chain);
    release(self->finish);
    free(self);
}

static bool can_slice(const Job *jobs, int count) {
    for (int link = 0; link < count; link++) {
        const Job *job = &jobs[link];
        const bool is_end = link == 0 || link == count - 1;
        if (job->kind != JOB_CONV || !job->constant_weights ||
            job->window.groups != (is_end ? 1 : job->views[2].shape[1]))
            return false;
        if (!is_end && job->views[0].shape[1] != job->window.groups)
            return false;
    }
    const View *weights = &jobs[count - 1].views[1];
    return shape_product(weights->shape + 2, weights->rank - 2) == 1;
}

// 0 if slices would not pay.
static int choose_count(const Job *jobs, int links) {
    const int64_t threads = jobs->modes.threads, passed = chain_passed_bytes(jobs, links);
    if (threads < 2 || !can_slice(jobs, links))
        return 0;
    const int64_t count = threads * divide_up(passed, threads * core_cache_bytes());
    const bool pays = count <= MAX_SLICES && count * LEAST_CHANNELS <= jobs->views[2].shape[1] &&
                      2 * count * share_bytes(&jobs[links - 1]) <= passed;
    return pays ? (int)count : 0;
}

bk_error *prepare_slices(const Job *jobs, int count, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    const int slices = choose_count(jobs, count);
    if (!slices)
        return NULL;
    Slices *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    chain_start(&self->chain, jobs, count);
    self->channels = jobs->views[2].shape[1];
    self->count = slices;
    bool pays = false;
    bk_error *error = plan(self, jobs, &pays);
    if (pays)
        *kernel = &self->chain.base;
    else
        release(self);
    return error;
}
