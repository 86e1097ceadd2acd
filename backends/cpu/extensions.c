#include "backends/cpu/extensions.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

// These bits do not say whether the system saves the registers. The choice of instruction set has asked that.
static unsigned detect(void) {
    unsigned highest = 0, a = 0, b, c = 0, d, found = 0;
    __get_cpuid_count(7, 0, &highest, &b, &c, &d);
    found |= c & bit_AVX512VNNI ? EXTENSION_AVX512_VNNI : 0;
    found |= c & bit_AVX512VBMI ? EXTENSION_AVX512_VBMI : 0;
    if (highest >= 1)
        __get_cpuid_count(7, 1, &a, &b, &c, &d);
    found |= a & bit_AVX512BF16 ? EXTENSION_AVX512_BF16 : 0;
    // On Intel's cores it is no faster than f32. On Sapphire Rapids it is half as fast.
    found |= a & bit_AVX512BF16 && !__builtin_cpu_is("intel") ? EXTENSION_BF16_PRODUCTS : 0;
    found |= a & bit_AVXVNNI ? EXTENSION_AVX_VNNI : 0;
    found |= __builtin_cpu_is("amd") ? EXTENSION_SPARE_ADDERS : 0;
    return found;
}
#else
static unsigned detect(void) { return 0; }
#endif

static const char *setting(void) {
    const char *text = getenv("BRIKI_CPU_EXTENSIONS");
    return text ? text : "";
}

unsigned cpu_extensions(void) {
    enum { KNOWN = 1 << 30 };
    static atomic_uint remembered;
    if (!atomic_load(&remembered))
        atomic_store(&remembered, KNOWN | (!*setting() ? detect() : strcmp(setting(), "twins") ? 0 : EXTENSION_TWINS));
    return atomic_load(&remembered) & ~(unsigned)KNOWN;
}

bk_error *check_extensions_setting(void) {
    const char *text = setting();
    if (!*text || strcmp(text, "none") == 0 || strcmp(text, "twins") == 0)
        return NULL;
    return fail(BK_ERROR_DEVICE, "BRIKI_CPU_EXTENSIONS is \"%s\". Unset it, or choose from: none, twins", text);
}
