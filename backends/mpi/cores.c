// Each rank's share of its machine's cores.
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "backends/mpi/world.h"

// Unasked, Open MPI pins each of one or two ranks to a single core, which would leave the rest of the machine idle.
static void undo_default_binding(cpu_set_t *cores, int local_size) {
    cpu_set_t launcher;
    if (getenv("OMPI_MCA_orte_bound_at_launch") && !getenv("OMPI_MCA_hwloc_base_binding_policy") &&
        !getenv("OMPI_MCA_rmaps_base_mapping_policy") && !getenv("OMPI_MCA_hwloc_base_cpu_set") &&
        !getenv("OMPI_MCA_hwloc_base_cpu_list") && !getenv("OMPI_MCA_rmaps_rank_file_path") &&
        sched_getaffinity(getppid(), sizeof launcher, &launcher) == 0 &&
        CPU_COUNT(cores) * local_size < CPU_COUNT(&launcher) && sched_setaffinity(0, sizeof launcher, &launcher) == 0)
        *cores = launcher;
}

bk_error *share_cores(MPI_Comm machine, Membership *member) {
    cpu_set_t own;
    if (sched_getaffinity(0, sizeof own, &own) == 0)
        undo_default_binding(&own, member->local_size);
    else
        memset(&own, 0xff, sizeof own);
    cpu_set_t *all = calloc((size_t)member->local_size, sizeof *all);
    if (!all)
        return out_of_memory();
    bk_error *error = CALL_MPI(MPI_Allgather, &own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, machine);
    member->core_sharers = 0;
    for (int i = 0; i < member->local_size; i++) {
        CPU_AND(&all[i], &all[i], &own);
        member->core_sharers += CPU_COUNT(&all[i]) > 0;
    }
    free(all);
    return error;
}
