#include "base/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

// 0 if it is missing, or a word such as "max".
static long read_number(const char *folder, const char *name, int position) {
    char line[64] = "", *rest = line;
    FILE *file = open_in(folder, name);
    if (!file)
        return 0;
    if (!fgets(line, sizeof line, file))
        line[0] = '\0';
    fclose(file);
    long number = 0;
    for (int i = 0; i <= position; i++)
        number = strtol(rest, &rest, 10);
    return number;
}

static long group_cores(const char *folder, bool version_2) {
    const long quota = read_number(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    if (quota <= 0)
        return LONG_MAX;
    const long period = version_2 ? read_number(folder, "cpu.max", 1) : read_number(folder, "cpu.cfs_period_us", 0);
    return period > 0 ? divide_up(quota, period) : LONG_MAX;
}

// Takes a list such as "cpu,cpuacct" apart.
static bool lists_cpu(char *list) {
    while (list)
        if (strcmp(strsep(&list, ","), "cpu") == 0)
            return true;
    return false;
}

// From lines of the form "number:controllers:path", where version 2 lists no controllers. "" if none fits.
static void find_group(const char *process, bool version_2, char group[PATH_MAX]) {
    FILE *file = open_in(process, "cgroup");
    group[0] = '\0';
    for (char line[PATH_MAX]; file && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest && (version_2 ? !*controllers : lists_cpu(controllers)))
            snprintf(group, PATH_MAX, "%s", strsep(&rest, "\n"));
    }
    if (file)
        fclose(file);
}

// The kernel writes spaces and backslashes in mountinfo's paths as "\040" and "\134".
static char *unescape(char *path) {
    char *to = path;
    for (const char *from = path; *from; to++) {
        const bool escaped = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = (char)(escaped ? (from[1] - '0') * 64 + (from[2] - '0') * 8 + (from[3] - '0') : *from);
        from += escaped ? 4 : 1;
    }
    *to = '\0';
    return path;
}

// A mount shows the groups from `root` down. A container often sees only its own part of the tree.
static long mount_cores(const char *process, const char *root, const char *mount_point, bool version_2) {
    char group[PATH_MAX], folder[2 * PATH_MAX];
    find_group(process, version_2, group);
    const size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (*group != '/' || strncmp(group, root, hidden) != 0 || (group[hidden] && group[hidden] != '/') ||
        strstr(group + hidden, "/../"))
        return LONG_MAX;
    snprintf(folder, sizeof folder, "%s%s/", mount_point, group + hidden);
    long cores = LONG_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(mount_point), '/'));) {
        *slash = '\0';
        const long own = group_cores(folder, version_2);
        cores = MIN(cores, own);
    }
    return cores;
}

// The line is "id parent device root mount-point options... - type source options".
static long line_cores(const char *process, char *line) {
    char *tail = strstr(line, " - "), *fields[5];
    if (!tail)
        return LONG_MAX;
    *tail = '\0';
    tail += strlen(" - ");
    for (int i = 0; i < COUNT_OF(fields); i++)
        fields[i] = strsep(&line, " ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    const bool version_2 = strcmp(type, "cgroup2") == 0;
    if (!fields[4] || !(version_2 || (strcmp(type, "cgroup") == 0 && lists_cpu(strsep(&tail, "\n")))))
        return LONG_MAX;
    return mount_cores(process, unescape(fields[3]), unescape(fields[4]), version_2);
}

long cgroup_cores(const char *process) {
    FILE *mounts = open_in(process, "mountinfo");
    if (!mounts)
        return LONG_MAX;
    long cores = LONG_MAX;
    for (char line[PATH_MAX]; fgets(line, sizeof line, mounts);) {
        const long own = line_cores(process, line);
        cores = MIN(cores, own);
    }
    fclose(mounts);
    return cores;
}
