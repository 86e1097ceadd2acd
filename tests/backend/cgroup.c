// CPU quotas, read from a made-up /proc/self and tree of control groups.
#include "base/cgroup.h"

#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/tap.h"

static void put(const char *path, const char *text) {
    char folder[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, 0700);
    }
    FILE *file = fopen(path, "we");
    if (!file || fputs(text, file) < 0 || fclose(file) != 0)
        tap_abandon("a file is written");
}

static long cores(const char *groups, const char *mounts) {
    put("self/cgroup", groups);
    put("self/mountinfo", mounts);
    return cgroup_cores("self");
}

#define V2(root, point)                                                                                                \
    "22 1 0:5 / /proc rw - proc proc rw\n30 22 0:26 " root " " point " rw shared:4 - cgroup2 none rw\n"
#define V1(root, point, controllers) "31 22 0:27 " root " " point " rw - cgroup cgroup rw," controllers "\n"

static void check_version_2(void) {
    put("two/slice/cpu.max", "250000 100000\n");
    put("two/slice/free/cpu.max", "max 100000\n");
    put("two/slice/loose/cpu.max", "800000 100000\n");
    put("two/slice/a:b/cpu.max", "5000 10000\n");
    put("with space/cpu.max", "400000 100000\n");
    tap_ok(cores("0::/\n", V2("/", "two")) == LONG_MAX, "no quota");
    tap_ok(cores("0::/slice\n", V2("/", "two")) == 3, "a quota is rounded up");
    tap_ok(cores("0::/slice/free\n", V2("/", "two")) == 3, "a parent's quota holds");
    tap_ok(cores("0::/slice/loose\n", V2("/", "two")) == 3, "also over a looser one");
    tap_ok(cores("0::/slice/a:b\n", V2("/", "two")) == 1, "a tighter one holds");
    tap_ok(cores("0::/\n", V2("/", "with\\040space")) == 4, "a container with a namespace of its own");
    tap_ok(cores("0::/../other\n", V2("/", "two/slice")) == LONG_MAX, "a group outside the namespace");
}

static void check_version_1(void) {
    put("one/cpu.cfs_quota_us", "-1\n");
    put("one/cpu.cfs_period_us", "100000\n");
    put("one/pod/cpu.cfs_quota_us", "300000\n");
    put("one/pod/cpu.cfs_period_us", "50000\n");
    put("one/pod/job/cpu.cfs_quota_us", "200000\n");
    put("one/pod/job/cpu.cfs_period_us", "100000\n");
    tap_ok(cores("3:cpuset:/pod\n2:cpu,cpuacct:/\n", V1("/", "one", "cpu,cpuacct")) == LONG_MAX, "no quota");
    tap_ok(cores("2:cpuacct,cpu:/pod/idle\n0::/\n", V2("/", "two") V1("/", "one", "cpuacct,cpu")) == 6,
           "both versions at once");
    tap_ok(cores("2:cpu:/pod\n", V1("/", "one", "cpuset")) == LONG_MAX, "another controller's mount");
    tap_ok(cores("2:cpu:/pod\n", V1("/pod", "one/pod", "cpu")) == 6, "a container that sees only its part");
    tap_ok(cores("2:cpu:/pod/job\n", V1("/pod", "one/pod", "cpu")) == 2, "and a group inside that");
    tap_ok(cores("2:cpu:/pod2\n", V1("/pod", "one/pod", "cpu")) == LONG_MAX, "another container's part");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int main(void) {
    char folder[] = "/tmp/briki-cgroup-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0)
        tap_abandon("a folder is made");
    tap_ok(cgroup_cores("self") == LONG_MAX, "a system without control groups");
    tap_ok(cores("nonsense\n\n", "1 - cgroup2\n - \n" V2("/", "two")) == LONG_MAX, "lines of another form");
    check_version_2();
    check_version_1();
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return tap_done();
}
