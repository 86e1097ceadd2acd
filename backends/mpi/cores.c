// Each rank's share of its machine's cores.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/mpi/world.h"
#include "base/platform.h"

static int count_common(const CoreSet *a, const CoreSet *b) {
    int count = 0;
    for (int i = 0; i < COUNT_OF(a->bits); i++)
        count += __builtin_popcountll(a->bits[i] & b->bits[i]);
    return count;
}

static bool open_mpi_4_chose_binding(void) {
    return getenv("OMPI_MCA_orte_bound_at_launch") && !getenv("OMPI_MCA_hwloc_base_binding_policy") &&
           !getenv("OMPI_MCA_rmaps_base_mapping_policy") && !getenv("OMPI_MCA_hwloc_base_cpu_set") &&
           !getenv("OMPI_MCA_hwloc_base_cpu_list") && !getenv("OMPI_MCA_rmaps_rank_file_path");
}

// From the PMIx standard. Open MPI loads that library, but need not come with its headers.
enum { PMIX_STRING = 3 };
#define PMIX_RANK_WILDCARD (UINT32_MAX - 1)
typedef struct {
    char job[256];
    uint32_t rank;
} PmixProcess;
typedef struct {
    uint16_t type;
    char *string;
} PmixValue;
typedef int PmixGet(const PmixProcess *process, const char *key, const void *info, size_t count, PmixValue **value);

static bool job_setting_holds(const char *key, const char *word) {
    PmixGet *get = (PmixGet *)dlsym(RTLD_DEFAULT, "PMIx_Get");
    PmixProcess whole_job = {.rank = PMIX_RANK_WILDCARD};
    snprintf(whole_job.job, sizeof whole_job.job, "%s", trusted_variable("PMIX_NAMESPACE"));
    PmixValue *value = NULL;
    if (!get || get(&whole_job, key, NULL, 0, &value) != 0 || value->type != PMIX_STRING)
        return false;
    const bool holds = value->string && strstr(value->string, word);
    free(value->string);
    free(value);
    return holds;
}

// Version 5 keeps its options out of the environment. It marks a binding of its own choice as "if supported", but
// also those from --cpu-set and from PE=n, which show in the mapping or in the number of cores.
static bool open_mpi_5_chose_binding(const CoreSet *cores) {
    return getenv("PRTE_LAUNCHED") && job_setting_holds("pmix.bindto", "IF-SUPPORTED") && is_one_physical_core(cores) &&
           (job_setting_holds("pmix.mapby", "BYCORE") || job_setting_holds("pmix.mapby", "BYHWTHREAD") ||
            job_setting_holds("pmix.mapby", "BYNODE"));
}

// Unasked, Open MPI pins each of a few ranks to a single core, which would leave the rest of the machine idle.
static void undo_default_binding(CoreSet *cores, int local_size) {
    CoreSet launcher;
    if ((open_mpi_4_chose_binding() || open_mpi_5_chose_binding(cores)) &&
        affinity_get(process_group_parent(), &launcher) &&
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
