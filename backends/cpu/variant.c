#include "backends/cpu/variant.h"

#include <stdlib.h>

#define VARIANTS_OF(isa) &variant_##isa##_f32, &variant_##isa##_f64
extern const Variant variant_avx512_f32, variant_avx512_f64, variant_avx2_f32, variant_avx2_f64;
extern const Variant variant_neon_f32, variant_neon_f64, variant_portable_f32, variant_portable_f64;

#if defined(HAVE_AVX2) || defined(HAVE_AVX512)
// Every processor with AVX2 and FMA also has F16C.
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#endif

#ifdef HAVE_AVX512
static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
#endif

// The best first.
static const InstructionSet instruction_sets[] = {
#ifdef HAVE_AVX512
    {"avx512", has_avx512, VARIANTS_OF(avx512), 64},
#endif
#ifdef HAVE_AVX2
    {"avx2", has_avx2, VARIANTS_OF(avx2), 32},
#endif
#ifdef HAVE_NEON
    {"neon", NULL, VARIANTS_OF(neon)},
#endif
#ifdef HAVE_PORTABLE
    {"portable", NULL, VARIANTS_OF(portable)},
#endif
};

static bool runs_here(const InstructionSet *set) { return !set->is_supported || set->is_supported(); }

static bk_error *refuse(const char *asked, bool is_built) {
    Text usable = {0};
    for (int i = 0; i < COUNT_OF(instruction_sets); i++)
        if (runs_here(&instruction_sets[i]))
            text_add(&usable, "%s%s", usable.length ? ", " : "", instruction_sets[i].name);
    bk_error *error;
    if (!asked)
        error = fail(BK_ERROR_DEVICE, "this build of Briki has no CPU kernels that this processor can run");
    else
        error = fail(BK_ERROR_DEVICE, "BRIKI_CPU_ISA is \"%s\", %s. Unset it, or choose from: %s", asked,
                     is_built ? "which this processor cannot run" : "for which this build has no kernels",
                     text_chars(&usable));
    text_free(&usable);
    return error;
}

bk_error *choose_instruction_set(const InstructionSet **chosen) {
    static const InstructionSet *_Atomic remembered;
    if ((*chosen = atomic_load(&remembered)))
        return NULL;
    const char *asked = getenv("BRIKI_CPU_ISA");
    asked = asked && *asked ? asked : NULL;
    bool is_built = false;
    for (const InstructionSet *set = instruction_sets; set < instruction_sets + COUNT_OF(instruction_sets); set++) {
        if (asked && strcmp(asked, set->name) != 0)
            continue;
        is_built = true;
        if (runs_here(set)) {
            atomic_store(&remembered, *chosen = set);
            return NULL;
        }
    }
    return refuse(asked, is_built);
}
