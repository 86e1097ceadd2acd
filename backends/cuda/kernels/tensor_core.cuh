// The instructions behind a matrix product on tensor cores, for compute capability 8.0 and later, and in f16 for 7.5.

INLINE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy to shared memory, or of zeros unless `present`. With `reread` it goes through the first-level cache.
// The bytes after the first `read` are zeros too.
template <int bytes, bool reread> INLINE void copy_async(void *to, const void *from, bool present, int read = bytes) {
    if constexpr (ARCHITECTURE < 80) {
        Vec<u16, bytes / 2> values = {};
        if (present && read == bytes)
            values.load((const u16 *)from);
        else if (present)
            values.gather((const u16 *)from, 1, read / 2);
        values.store((u16 *)to);
    } else if constexpr (bytes == 16 && !reread)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                     "r"(present ? read : 0)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(bytes),
                     "r"(present ? read : 0)
                     : "memory");
}
INLINE void commit_copies() {
    if constexpr (ARCHITECTURE >= 80)
        asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int unfinished> INLINE void await_copies() {
    if constexpr (ARCHITECTURE >= 80)
        asm volatile("cp.async.wait_group %0;" ::"n"(unfinished) : "memory");
}

// Four blocks of 8 rows of 16 bytes. Each lane names one row.
template <bool transposed> INLINE void load_blocks(u32 (&r)[4], const void *row) {
    if constexpr (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(row)));
}

// A warp's sums as halves, 16 by 16 at a time and `step` apart, on compute capability 9.0. Each lane names one row.
template <bool transposed, class Half, int N> INLINE void store_sums(Half *row, int step, const f32 (&sums)[N]) {
    EACH(j, N / 8) {
        u32 r[4];
        EACH(i, 4) r[i] = pack_halves<Half>(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
#define STORE(form)                                                                                                    \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4};"                            \
                 ::"r"(shared_address(row + j * step)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory")
        if constexpr (transposed)
            STORE(".trans");
        else
            STORE("");
#undef STORE
    }
}

// The hardware would truncate, which shrinks every product a little.
INLINE u32 round_to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    return bits;
}

// c (16 by 8) += a (16 by 32 bytes) b (32 bytes by 8)
template <class T> INLINE void multiply_add(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(shape, type)                                                                                               \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
        "{%0, %1, %2, %3};"                                                                                            \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (ARCHITECTURE < 80)
        EACH(half, 2)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    else if constexpr (same<T, bf16>)
        MMA("m16n8k16", "bf16");
    else if constexpr (same<T, f16>)
        MMA("m16n8k16", "f16");
    else
        MMA("m16n8k8", "tf32");
}

// The same with the precision of f32. The hardware reads a factor's top 19 bits, so two more products add what the
// rest contribute. It also truncates its sums, so those start afresh and are added outside.
INLINE void multiply_add_in_parts(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto finite = [](u32 x) { return fabsf(__uint_as_float(x)) < __uint_as_float(0x7f800000) ? x : 0; };
    const auto rest = [&](u32 x) {
        return round_to_tf32(__float_as_uint(__uint_as_float(finite(x)) - __uint_as_float(finite(x) & 0xffffe000)));
    };
    f32 sum[4] = {};
    multiply_add<f32>(sum, {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])}, finite(b0), finite(b1));
    multiply_add<f32>(sum, {finite(a[0]), finite(a[1]), finite(a[2]), finite(a[3])}, rest(b0), rest(b1));
    multiply_add<f32>(sum, a, b0, b1);
    EACH(i, 4) c[i] += sum[i];
}
