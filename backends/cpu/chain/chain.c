// What the ways of cutting a chain share, and the choice of its links.
#include "backends/cpu/chain/chain.h"

#include <stdlib.h>

#include "backends/cpu/extensions.h"
#include "backends/cpu/jobs.h"
#include "backends/cpu/map/program.h"
#include "backends/cpu/offers.h"
#include "base/hash.h"

enum { LEAST_PASSED_BYTES = 128 << 10 };
enum { MOST_LIGHT_DEPTH = 64 }; // a larger filter gains more from Winograd, which wants whole images

static bk_error *pack_portions(const Chain *chain, const Arg *args, bool constant, char *packed) {
    for (const Portion *portion = chain->portions.items; portion < chain->portions.items + chain->portions.count;
         portion++) {
        const Link *link = &chain->links[portion->link];
        if (portion->packs && link->constant_weights == constant)
            TRY(portion->kernel->pack(portion->kernel, args[link->first_arg + 1].pointer, packed + portion->packed_at));
    }
    return NULL;
}

static bk_error *pack_chain(const Kernel *kernel, const Arg *args, void *packed) {
    return pack_portions((const Chain *)kernel, args, true, packed);
}

bk_error *chain_begin(const Chain *chain, const Launch *launch) {
    return pack_portions(chain, launch->args, false, launch->workspace);
}

static Link describe_link(const Job *job, int first_arg) {
    const Map *epilogue = job->epilogue;
    Link link = {first_arg,
                 job_arg_count(job),
                 job_input_count(job),
                 job->view_count,
                 epilogue ? job->view_count + epilogue->input_count : 0,
                 job->constant_weights};
    for (int i = link.output; i < job->view_count; i++) {
        link.channel_steps[i] = dtype_size(job->views[i].dtype);
        link.row_steps[i] = job->views[i].shape[1] * link.channel_steps[i];
    }
    for (int i = 0; i < map_operand_count(epilogue); i++) {
        const Operand *operand = &epilogue->operands[i];
        const Span steps = operand_span(operand, operand->strides[0], operand->strides[1]);
        link.row_steps[job->view_count + i] = steps.row_step;
        link.channel_steps[job->view_count + i] = steps.column_step;
    }
    return link;
}

void chain_start(Chain *chain, const Job *jobs, int count) {
    chain->base.pack_chain = pack_chain;
    chain->link_count = count;
    chain->threads = MAX(jobs->modes.threads, 1);
    for (int i = 0, first_arg = 0; i < count; first_arg += chain->links[i++].arg_count)
        chain->links[i] = describe_link(&jobs[i], first_arg);
}

int64_t chain_passed_bytes(const Job *jobs, int count) {
    int64_t bytes = 0;
    for (int link = 1; link < count; link++)
        bytes += view_bytes(&jobs[link].views[0]);
    return bytes;
}

void chain_reserve_workers(Chain *chain, size_t bytes) {
    chain->worker_bytes = (size_t)round_up((int64_t)bytes, CACHE_LINE);
    chain->workers_at = reserve_bytes(&chain->base.workspace_bytes, (size_t)chain->threads * chain->worker_bytes);
}

void chain_free_portions(Chain *chain) {
    for (int i = 0; i < chain->portions.count; i++)
        release(chain->portions.items[i].kernel);
    free(chain->portions.items);
}

static void place_packed_weights(Chain *chain, Portion *portion) {
    const Kernel *kernel = portion->kernel;
    for (const Portion *other = chain->portions.items; other < portion; other++)
        if (other->packs && other->link == portion->link && other->channel == portion->channel &&
            other->kernel->packing == kernel->packing) {
            portion->packed_at = other->packed_at;
            return;
        }
    Kernel *base = &chain->base;
    portion->packs = true;
    portion->packed_at =
        reserve_bytes(chain->links[portion->link].constant_weights ? &base->packed_bytes : &base->workspace_bytes,
                      kernel->packed_bytes);
}

bk_error *chain_add_portion(Chain *chain, int link, int64_t channel, Job job, int *number) {
    Map epilogue;
    if (job.epilogue) {
        const View *output = output_view(&job);
        epilogue = *job.epilogue;
        epilogue.shape[1] = epilogue.operands[epilogue.input_count].strides[0] = output->shape[1];
        epilogue.shape[0] = shape_product(output->shape, output->rank) / output->shape[1];
        job.epilogue = &epilogue;
    }
    job.modes.threads = 1;
    job.constant_weights = job.kind == JOB_CONV;
    *number = -1;
    if (!ARRAY_RESERVE(&chain->portions, chain->portions.count + 1))
        return out_of_memory();
    Portion *portion = &chain->portions.items[chain->portions.count];
    *portion = (Portion){.link = link, .channel = channel};
    TRY(cpu_prepare(&job, &portion->kernel));
    if (!portion->kernel)
        return NULL;
    *number = chain->portions.count++;
    chain->portion_workspace_bytes = MAX(chain->portion_workspace_bytes, portion->kernel->workspace_bytes);
    if (portion->kernel->packed_bytes)
        place_packed_weights(chain, portion);
    if (portion->packs && chain->links[link].constant_weights) {
        const uint64_t facts[] = {chain->base.packing, portion->kernel->packing, (uint64_t)link, (uint64_t)channel,
                                  portion->packed_at};
        chain->base.packing = hash_bytes(&job.views[1], sizeof(View), hash_bytes(facts, sizeof facts, 0));
    }
    return NULL;
}

void chain_run_portion(const Chain *chain, int number, const Launch *launch, const Place *place, void *workspace) {
    const Portion *portion = &chain->portions.items[number];
    const Link *link = &chain->links[portion->link];
    Arg args[MAX_LINK_ARGS];
    for (int i = 0; i < link->arg_count; i++)
        args[i].integer =
            (int64_t)((uint64_t)launch->args[link->first_arg + i].integer +
                      (uint64_t)(place->row * link->row_steps[i] + place->channel * link->channel_steps[i]));
    args[0].pointer = place->input;
    if (place->output)
        args[link->output].pointer = place->output;
    if (link->epilogue_output)
        args[link->epilogue_output] = args[link->epilogue_input] = args[link->output];
    const char *packed = link->constant_weights ? launch->packed : launch->workspace;
    const Launch own = {args, workspace, portion->kernel->packed_bytes ? packed + portion->packed_at : NULL};
    release(portion->kernel->run(portion->kernel, &own)); // none of these jobs has an index to check
}

// ---- Choosing ----

static bool has_one_channel_each(const Job *job) { return job->views[1].shape[1] == 1; }

static bool has_plain_offers(const Job *job, bool is_last) {
    if (job_has_prologue(job) || spread_stride(job))
        return false;
    for (int i = 1; job->epilogue && i < job->epilogue->output_count; i++)
        if (!is_last || job->epilogue->operands[job->epilogue->input_count + i].reduce)
            return false;
    return true;
}

// Jobs that do little arithmetic for their memory, and as well on a small portion as on the whole.
static bool can_link(const Job *job, bool is_last) {
    const View *weights = &job->views[1];
    if (!has_plain_offers(job, is_last))
        return false;
    if (job->kind == JOB_MAX_POOL)
        return job->view_count == 2 || is_last;
    if (job->kind != JOB_CONV)
        return false;
    const int64_t taps = shape_product(weights->shape + 2, weights->rank - 2);
    return taps == 1 || (weights->shape[1] <= FEW_CHANNELS && weights->shape[1] * taps <= MOST_LIGHT_DEPTH);
}

static bool narrows(const Job *job) {
    return job->kind == JOB_MAX_POOL ||
           (!has_one_channel_each(job) && view_bytes(output_view(job)) < view_bytes(&job->views[0]));
}

// Pooling, small depthwise windows and types without a dot product compute in f32. Taps stay those of the rounded
// values.
static bool would_widen(const InstructionSet *set, const Job *job) {
    enum { MOST_TAPS = 9 };
    enum { VECTOR_PRODUCTS = EXTENSION_BF16_PRODUCTS | EXTENSION_TWINS }; // AMX takes no depthwise layers
    const View *weights = &job->views[1];
    if (job->views[0].dtype != BK_BF16 && job->views[0].dtype != BK_F16)
        return false;
    if (job->kind == JOB_MAX_POOL)
        return job->view_count == 2;
    if (job->window.groups > 1 && has_one_channel_each(job) &&
        (view_elements(weights) / weights->shape[0] <= MOST_TAPS || !(cpu_extensions() & VECTOR_PRODUCTS)))
        return true;
    return !set->f32->dot_product(job->views[0].dtype);
}

// Halves pass to such a link as f32, which saves converting them twice.
static void pass_wide(const InstructionSet *set, Job *links, Map *epilogues, int count) {
    for (int i = count - 1; i > 0; i--) {
        Job *maker = &links[i - 1];
        const bool casts = maker->views[0].dtype != links[i].views[0].dtype; // an explicit cast must round
        if (casts || !would_widen(set, &links[i]))
            continue;
        links[i].views[0].dtype = maker->views[job_input_count(maker)].dtype = BK_F32;
        if (!maker->epilogue)
            continue;
        epilogues[i - 1] = *maker->epilogue;
        epilogues[i - 1].operands[maker->epilogue->input_count].dtype = BK_F32;
        maker->epilogue = &epilogues[i - 1];
    }
}

bk_error *cpu_prepare_chain(Device *device, const Job *jobs, int count, int *taken, Kernel **kernel) {
    (void)device;
    *kernel = NULL;
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    if (count > 1 && has_plain_offers(&jobs[0], false) && has_plain_offers(&jobs[1], true))
        TRY(set->f32->prepare_pooled(jobs, kernel));
    if (*kernel) {
        *taken = 2;
        return NULL;
    }
    // A chain ends where the data gets small, which is where it costs least to hand over through memory.
    int length = 1;
    while (length < count && can_link(&jobs[length - 1], false) && !narrows(&jobs[length - 1]) &&
           can_link(&jobs[length], true))
        length++;
    *taken = length;
    Job links[MAX_CHAIN];
    Map epilogues[MAX_CHAIN];
    memcpy(links, jobs, (size_t)length * sizeof *links);
    pass_wide(set, links, epilogues, length);
    if (chain_passed_bytes(links, length) < LEAST_PASSED_BYTES)
        return NULL;
    TRY(prepare_bands(links, length, kernel));
    return *kernel ? NULL : prepare_slices(links, length, kernel);
}
