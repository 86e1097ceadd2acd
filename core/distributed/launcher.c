#include "core/distributed/launcher.h"

#include <stdlib.h>

typedef struct {
    const char *name;
    const char *rank, *size; // variables. Some launchers give no size
    bool hides_outer;        // the launchers after it started only its helpers, one on each machine
} Launcher;

// A launcher may run inside those after it.
static const Launcher launchers[] = {
    {"torchrun or the like", "RANK", "WORLD_SIZE"},
    {"Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
    {"MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", true},
    {"a PMI launcher, such as MPICH's mpiexec", "PMI_RANK", "PMI_SIZE", true},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    {"a PMIx launcher", "PMIX_RANK"},
    {"Cray's mpiexec", "PALS_RANKID"},
    {"aprun", "ALPS_APP_PE"},
};

bool started_by_mpi(void) {
    // The children of torchrun inherit its own place in an MPI job, and would all claim it.
    return !getenv("TORCHELASTIC_RUN_ID") &&
           (getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMI_SIZE") || getenv("PMIX_RANK"));
}

bk_error *check_all_joined(int joined) {
    for (const Launcher *launcher = launchers; launcher < launchers + COUNT_OF(launchers); launcher++) {
        const char *variable = launcher->size ? launcher->size : launcher->rank, *value = getenv(variable);
        if (!value || !getenv(launcher->rank))
            continue;
        if (strtol(value, NULL, 10) > (launcher->size ? joined : joined - 1))
            return fail(BK_ERROR_UNSUPPORTED,
                        "this process is one of several started by %s (%s=%.20s), but Briki cannot reach the others. "
                        "Start the job with the mpirun of the MPI that Briki was built with, or `srun --mpi=pmix`. If "
                        "each process is meant to work alone, unset %s",
                        launcher->name, variable, value, variable);
        if (launcher->hides_outer)
            break;
    }
    return NULL;
}
