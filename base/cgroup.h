// The limit that Linux's control groups, of version 1 or 2, put on a process's CPU time.
#pragma once

// The tightest quota of the process's own group and those above it, rounded up to whole cores. LONG_MAX if there is
// none. `process` is its folder, such as "/proc/self".
long cgroup_cores(const char *process);
