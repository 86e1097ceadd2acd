#include "base/platform.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <locale.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "base/cgroup.h"

#ifdef __APPLE__
#include <mach-o/dyld.h>
#include <xlocale.h>
#define LIBRARY_SUFFIX ".dylib"
#else
#include <sys/auxv.h>
#include <sys/sysinfo.h>
#define LIBRARY_SUFFIX ".so"
#endif

enum { HUGE_PAGE_BYTES = 2 << 20 };

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#ifdef __linux__
// Leaves `line` empty if the file cannot be read.
static char *read_line(const char *path, char *line, int capacity) {
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, capacity, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    return line;
}

// The number that a file starts with, or 0.
static long read_number(const char *path) {
    char line[64];
    return strtol(read_line(path, line, sizeof line), NULL, 10);
}
#endif

int allowed_cores(void) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        cores = CPU_COUNT(&allowed);
    const long quota = cgroup_cores("/proc/self");
    cores = MIN(cores, quota);
#endif
    return (int)MAX(cores, 1);
}

int current_core(void) {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

void leave_core(int core) {
    (void)core;
#ifdef __linux__
    cpu_set_t allowed, others;
    if (core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

#ifdef __linux__
bool affinity_get(int process, CoreSet *cores) {
    return sched_getaffinity(process, sizeof *cores, (cpu_set_t *)cores) == 0;
}
bool affinity_set(const CoreSet *cores) { return sched_setaffinity(0, sizeof *cores, (const cpu_set_t *)cores) == 0; }

bool is_one_physical_core(const CoreSet *cores) {
    long first = -1;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, (const cpu_set_t *)cores))
            continue;
        char path[80];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", core);
        const long sibling = read_number(path);
        if (first >= 0 && sibling != first)
            return false;
        first = sibling;
    }
    return true;
}

int process_group_parent(void) {
    char path[40], line[256];
    snprintf(path, sizeof path, "/proc/%d/stat", (int)getpgrp());
    const char *name_end = strrchr(read_line(path, line, sizeof line), ')'); // the line is "pid (name) state parent"
    return name_end ? (int)strtol(name_end + strlen(") S"), NULL, 10) : getppid();
}
#else
bool is_one_physical_core(const CoreSet *cores) { return (void)cores, false; }
int process_group_parent(void) { return getppid(); }
bool affinity_get(int process, CoreSet *cores) { return (void)process, (void)cores, false; }
bool affinity_set(const CoreSet *cores) { return (void)cores, false; }
#endif

int64_t core_cache_bytes(void) {
    static atomic_long known;
    long kibibytes = atomic_load(&known);
#ifdef __linux__
    // Not sysconf, whose answer depends on the calling core where cores differ.
    if (!kibibytes)
        kibibytes = read_number("/sys/devices/system/cpu/cpu0/cache/index2/size");
#endif
    kibibytes = kibibytes > 0 ? kibibytes : 1024;
    atomic_store(&known, kibibytes);
    return (int64_t)kibibytes << 10;
}

bool machine_could_hold(size_t bytes) {
#ifdef __linux__
    struct sysinfo machine;
    if (bytes >> 30 && sysinfo(&machine) == 0) // smaller blocks are not worth a system call
        return bytes / machine.mem_unit <= machine.totalram + machine.totalswap;
#endif
    return bytes <= SIZE_MAX / 2;
}

void *pages_map(size_t bytes) {
    // A huge page needs an aligned address, so map one more and cut the ends off.
    const size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    if (!machine_could_hold(bytes))
        return NULL;
    bytes = (size_t)round_up((int64_t)bytes, sysconf(_SC_PAGESIZE));
    char *mapped = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    if (!slack)
        return mapped;
    const size_t head = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    if (head)
        munmap(mapped, head);
    munmap(mapped + head + bytes, slack - head);
#ifdef MADV_HUGEPAGE
    madvise(mapped + head, bytes, MADV_HUGEPAGE);
#endif
    return mapped + head;
}

void *pages_map_code(const void *code, size_t bytes) {
    void *pages = pages_map(bytes);
    if (!pages || mprotect(memcpy(pages, code, bytes), bytes, PROT_READ | PROT_EXEC) == 0)
        return pages;
    pages_unmap(pages, bytes);
    return NULL;
}

void pages_unmap(void *pages, size_t bytes) { munmap(pages, bytes); }

// The shared library or the program that holds this code. Null in a program that was linked with -static.
static const char *own_file(void) {
    static const char anchor;
    Dl_info own;
    if (!dladdr(&anchor, &own))
        return NULL;
#ifdef __linux__
    Dl_info program; // whose name is only argv[0]
    if (dladdr((const void *)getauxval(AT_PHDR), &program) && program.dli_fbase == own.dli_fbase)
        return "/proc/self/exe";
#endif
    return own.dli_fname;
}

#ifdef __APPLE__
// Threads, and the handlers for fork and exit, outlive any dlclose. Elsewhere a flag of the linker sees to that.
__attribute__((constructor)) static void stay_loaded(void) {
    dlopen(own_file(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}
#endif

bool library_folder(char *path, size_t capacity) {
    const char *file = own_file();
    char resolved[PATH_MAX];
    if (!file || !realpath(file, resolved))
        return false;
    const int length = (int)(strrchr(resolved, '/') - resolved);
    return snprintf(path, capacity, "%.*s", length, resolved) < (int)capacity;
}

bool opened_library_folder(void *library, char *path) {
#ifdef __APPLE__
    for (uint32_t image = 0; image < _dyld_image_count(); image++) {
        const char *name = _dyld_get_image_name(image), *slash = name ? strrchr(name, '/') : NULL;
        void *opened = slash ? dlopen(name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (opened && dlclose(opened) == 0 && opened == library)
            return snprintf(path, PATH_MAX, "%.*s", (int)(slash - name), name) < PATH_MAX;
    }
    return false;
#else
    return dlinfo(library, RTLD_DI_ORIGIN, path) == 0;
#endif
}

const char *program_path(void) {
#ifdef __APPLE__
    const char *path = _dyld_get_image_name(0);
#else
    const char *path = (const char *)getauxval(AT_EXECFN); // NOLINT(performance-no-int-to-ptr)
#endif
    return path ? path : "";
}

const char *trusted_variable(const char *name) {
#ifdef __APPLE__
    const char *value = issetugid() ? NULL : getenv(name);
#else
    const char *value = secure_getenv(name);
#endif
    return value ? value : "";
}

bk_error *plugin_open(const char *name, const char *symbol, void **address) {
    char folder[PATH_MAX], path[PATH_MAX + 64];
    if (!own_file())
        return fail(BK_ERROR_DEVICE, "a program that is linked with -static cannot load the %s plug-in", name);
    if (!library_folder(folder, sizeof folder))
        return fail(BK_ERROR_DEVICE, "cannot tell which folder libbriki is in, where its plug-ins are");
    snprintf(path, sizeof path, "%s/libbriki_%s" LIBRARY_SUFFIX, folder, name);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *found = library ? dlsym(library, symbol) : NULL;
    if (!found)
        return fail(BK_ERROR_DEVICE,
                    "the %s plug-in, which belongs beside libbriki or the program that holds it, did not load (%s)",
                    name, dlerror());
    *address = found;
    return NULL;
}

#ifdef __GLIBC__
static void call_if_successful(int status, void *handler) {
    if (status == 0)
        ((void (*)(void))handler)();
}
bool at_successful_exit(void (*handler)(void)) { return on_exit(call_if_successful, (void *)handler) == 0; }
#else
bool at_successful_exit(void (*handler)(void)) { return atexit(handler) == 0; }
#endif

int unnamed_file_open(int folder) {
#ifdef O_TMPFILE
    if (access("/proc/self/fd", X_OK) == 0) // linking needs it
        return openat(folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
#endif
    (void)folder;
    return -1;
}

bool unnamed_file_link(int descriptor, int folder, const char *name) {
    char path[40];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return linkat(AT_FDCWD, path, folder, name, AT_SYMLINK_FOLLOW) == 0;
}

bool sync_to_disk(int descriptor) {
#ifdef __APPLE__
    if (fcntl(descriptor, F_FULLFSYNC) == 0) // there, fsync stops at the drive's cache
        return true;
#endif
    while (fsync(descriptor) != 0)
        if (errno != EINTR)
            return errno == EINVAL || errno == ENOTSUP; // the file system has nothing to sync with
    return true;
}

static locale_t c_locale;
static void make_c_locale(void) { c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0); }

double parse_double(const char *text, char **end) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_c_locale);
    return c_locale ? strtod_l(text, end, c_locale) : strtod(text, end);
}
