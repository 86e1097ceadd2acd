// Each rank's share of its machine's cores.
#include <stdlib.h>
#include <unistd.h>

#include "backends/mpi/world.h"
#include "base/platform.h"

static int count_common(const CoreSet *a, const CoreSet *b) {
    int count = 0;
    for (int i = 0; i < COUNT_OF(a->bits); i++)
        count += __builtin_popcountll(a->bits[i] & b->bits[i]);
    return count;
}

// Unasked, Open MPI pins each of one or two ranks to a single core, which would leave the rest of the machine idle.
static void undo_default_binding(CoreSet *cores, int local_size) {
    CoreSet launcher;
    if (getenv("OMPI_MCA_orte_bound_at_launch") && !getenv("OMPI_MCA_hwloc_base_binding_policy") &&
        !getenv("OMPI_MCA_rmaps_base_mapping_policy") && !getenv("OMPI_MCA_hwloc_base_cpu_set") &&
        !getenv("OMPI_MCA_hwloc_base_cpu_list") && !getenv("OMPI_MCA_rmaps_rank_file_path") &&
        affinity_get(getppid(), &launcher) &&
        count_common(cores, cores) * local_size < count_common(&launcher, &launcher) && affinity_set(&launcher))
        *cores = launcher;
}

bk_error *share_cores(MPI_Comm machine, Membership *member) {
    CoreSet own;
    if (affinity_get(0, &own))
        undo_default_binding(&own, member->local_size);
    else
        memset(&own, 0xff, sizeof own);
    CoreSet *all = calloc((size_t)member->local_size, sizeof *all);
    if (!all)
        return out_of_memory();
    bk_error *error = CALL_MPI(MPI_Allgather, &own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, machine);
    member->core_sharers = 0;
    for (int i = 0; i < member->local_size; i++)
        member->core_sharers += count_common(&all[i], &own) > 0;
    free(all);
    return error;
}
