// Every call that differs between operating systems.
#pragma once

#include "base/error.h"

double seconds_now(void); // monotonic

// The cores that this process may use, by affinity and cgroup quota. At least 1.
int allowed_cores(void);
int current_core(void); // -1 if the system does not say
// Moves the calling thread to another of its allowed cores, if it has one. It stays free to come back.
void leave_core(int core);

typedef struct {
    uint64_t bits[16];
} CoreSet;
// The cores that a process, or for 0 this thread, may run on. Both give false where the system has no such sets.
bool affinity_get(int process, CoreSet *cores);
bool affinity_set(const CoreSet *cores);
bool is_one_physical_core(const CoreSet *cores); // perhaps with several hardware threads

// The process that started this one's process group: its launcher, whatever scripts stand between the two.
int process_group_parent(void);

// The size of the first core's second-level cache, or 1 MiB if the system does not tell.
int64_t core_cache_bytes(void);

// Whether memory and swap together are that large. A system that overcommits grants more, and kills whoever fills it.
bool machine_could_hold(size_t bytes);

// Page-aligned memory straight from the system, on huge pages where it is large. Null when there is none.
void *pages_map(size_t bytes);
// A copy of machine code that can be run and not written. Null where the system forbids that.
void *pages_map_code(const void *code, size_t bytes);
void pages_unmap(void *pages, size_t bytes);

// The folder of the shared library or the program that holds this code. False if it is unknown or does not fit.
bool library_folder(char *path, size_t capacity);

// The folder that dlopen found `library` in, with room for PATH_MAX bytes. False if it is unknown.
bool opened_library_folder(void *library, char *path);

// The program's path as it was given to exec, with its links unresolved. "" if it is unknown.
const char *program_path(void);

// For variables that choose code to load. "" if it is unset, or if the program has more privileges than its user.
const char *trusted_variable(const char *name);

// Opens the plug-in "libbriki_<name>" in the library_folder, and finds `symbol` in it.
bk_error *plugin_open(const char *name, const char *symbol, void **address);

// Where exit handlers are not told the status, a failing exit calls it too. False if there is no memory.
bool at_successful_exit(void (*handler)(void));

// A file to write that has no name in the open `folder` until it is linked. -1 where there are no such files.
int unnamed_file_open(int folder);
// These two set errno when they fail.
bool unnamed_file_link(int descriptor, int folder, const char *name);
bool sync_to_disk(int descriptor);

// strtod, whatever the process's locale.
double parse_double(const char *text, char **end);
