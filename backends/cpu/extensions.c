#include "backends/cpu/extensions.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

// In EDX of CPUID's leaf 7. Compilers disagree about their names.
enum { HAS_AMX_BF16 = 1 << 22, HAS_AMX_TILE = 1 << 24, HAS_AMX_INT8 = 1 << 25 };

enum { ZEN_5 = 0x1a }; // earlier families have spare adders too, but no gain has been measured there

static unsigned family(void) {
    unsigned a = 0, b, c, d;
    __get_cpuid(1, &a, &b, &c, &d);
    return (a >> 8 & 0xf) + (a >> 20 & 0xff);
}

// These bits do not say whether the system saves the registers. The choice of instruction set has asked that.
static unsigned detect(void) {
    unsigned highest = 0, a = 0, b, c = 0, d = 0, found = 0;
    __get_cpuid_count(7, 0, &highest, &b, &c, &d);
    found |= c & bit_AVX512VNNI ? EXTENSION_AVX512_VNNI : 0;
    found |= c & bit_AVX512VBMI ? EXTENSION_AVX512_VBMI : 0;
    found |= d & HAS_AMX_TILE && d & HAS_AMX_BF16 ? EXTENSION_AMX_BF16 : 0;
    found |= d & HAS_AMX_TILE && d & HAS_AMX_INT8 ? EXTENSION_AMX_INT8 : 0;
    if (highest >= 1)
        __get_cpuid_count(7, 1, &a, &b, &c, &d);
    found |= a & bit_AVX512BF16 ? EXTENSION_AVX512_BF16 : 0;
    // On Intel's cores it is no faster than f32. On Sapphire Rapids it is half as fast.
    found |= a & bit_AVX512BF16 && !__builtin_cpu_is("intel") ? EXTENSION_BF16_PRODUCTS : 0;
    found |= a & bit_AVXVNNI ? EXTENSION_AVX_VNNI : 0;
    found |= __builtin_cpu_is("amd") && family() >= ZEN_5 ? EXTENSION_SPARE_ADDERS : 0;
    return found;
}
#else
static unsigned detect(void) { return 0; }
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// See Linux's Documentation/arch/x86/xstate.rst. It refuses before 5.16, and if a thread's signal stack is too small.
static bool request_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_CONFIG = 17, TILE_DATA = 18 };
    const unsigned both = 1U << TILE_CONFIG | 1U << TILE_DATA;
    unsigned enabled, upper_half;
    __asm__ volatile("xgetbv" : "=a"(enabled), "=d"(upper_half) : "c"(0));
    return (enabled & both) == both && syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#else
static bool request_amx(void) { return false; }
#endif

bool may_use_amx(void) {
    enum { NOT_ASKED, GRANTED, REFUSED };
    static atomic_int answer;
    int expected = NOT_ASKED;
    if (atomic_load(&answer) == NOT_ASKED)
        atomic_compare_exchange_strong(&answer, &expected, request_amx() ? GRANTED : REFUSED);
    return atomic_load(&answer) == GRANTED;
}

// What each value of BRIKI_CPU_EXTENSIONS keeps of the processor's own extensions, and what it adds.
typedef struct {
    const char *name;
    unsigned kept, added;
} Setting;

enum { ALL_BUT_AMX = ~(EXTENSION_AMX_BF16 | EXTENSION_AMX_INT8) };
static const Setting settings[] = {{"", ~0U, 0},
                                   {"no-amx", ALL_BUT_AMX, 0},
                                   {"none", 0, 0},
                                   {"twins", 0, EXTENSION_TWINS},
                                   {"amx-twins", ALL_BUT_AMX, EXTENSION_AMX_TWINS}};

static const char *setting_text(void) {
    const char *text = getenv("BRIKI_CPU_EXTENSIONS");
    return text ? text : "";
}

static const Setting *find_setting(void) {
    for (int i = 0; i < COUNT_OF(settings); i++)
        if (strcmp(setting_text(), settings[i].name) == 0)
            return &settings[i];
    return NULL;
}

unsigned cpu_extensions(void) {
    enum { KNOWN = 1 << 30 };
    static atomic_uint remembered;
    if (!atomic_load(&remembered)) {
        const Setting *setting = find_setting();
        atomic_store(&remembered, KNOWN | (setting ? (detect() & setting->kept) | setting->added : 0));
    }
    return atomic_load(&remembered) & ~(unsigned)KNOWN;
}

bk_error *check_extensions_setting(void) {
    if (find_setting())
        return NULL;
    return fail(BK_ERROR_DEVICE,
                "BRIKI_CPU_EXTENSIONS is \"%s\". Unset it, or choose from: no-amx, none, twins, amx-twins",
                setting_text());
}
