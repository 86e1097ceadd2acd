#include "backends/cpu/kernels/fusion.h"

bk_error *fusion_new(const Job *job, int offer, int64_t slots, Fusion **fusion) {
    (void)slots;
    *fusion = NULL;
    if (offer == EPILOGUE ? job->epilogue : job->prologues[offer])
        return fail(BK_ERROR_UNSUPPORTED, "the CPU backend runs no prologues or epilogues yet");
    return NULL;
}

void fusion_free(Fusion *fusion) { (void)fusion; }
size_t fusion_workspace_bytes(const Fusion *fusion) { return (void)fusion, 0; }
bool fusion_is_simple(const Fusion *fusion) { return (void)fusion, false; }
const FusionRun *fusion_begin(const Fusion *fusion, const Arg *args, void *workspace) {
    return (void)fusion, (void)args, (void)workspace, NULL;
}
void fusion_tile(const FusionRun *run, const Tile *tile) { (void)run, (void)tile; }
void fusion_rest(const FusionRun *run, const Tile *tile) { (void)run, (void)tile; }
void fusion_end(const FusionRun *run) { (void)run; }
