// What every kernel starts with: types, conversions, vectors and the launch's words. It includes no header, since
// CUDA's take longer to compile than most kernels do.
typedef float f32;
typedef double f64;
typedef long long i64;
typedef int i32;
typedef short i16;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long wide;
enum class bf16 : unsigned short {};
enum class f16 : unsigned short {};
enum class boolean : u8 {};

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

// ---- The launch ----

enum { WORKSPACE = ARG_COUNT, COUNTERS, FAULT, TABLE, SIZES };
struct Words {
    i64 at[SIZES + SIZE_COUNT];
};
#if ARCHITECTURE < 70
#define IN_PLACE
#else
#define IN_PLACE __grid_constant__ // never copied, even if its address is taken
#endif
#define KERNEL(blocks_per_processor)                                                                                   \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_processor)                                        \
        NAME(const IN_PLACE Words words)
struct alignas(64) Boxes {
    wide opaque[16];
};
#define KERNEL_WITH_BOXES(blocks_per_processor, first, second)                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_processor) NAME(                                  \
        const __grid_constant__ Words words, const __grid_constant__ Boxes first, const __grid_constant__ Boxes second)
extern __shared__ __align__(128) u8 shared_memory[];

// A plain cast: with __cvta_global_to_generic, NVRTC 13.0 never finishes compiling some copies of structs.
template <class T> INLINE T *address(i64 word) { return (T *)word; }

// A kernel may start before those it follows have finished, so it calls this before it touches their memory.
INLINE void await_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Single elements ----

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, bf16> || same<T, f16>;
template <class T> constexpr bool is_float = is_half<T> || same<T, f32> || same<T, f64>;
template <bool first, class A, class B> struct Either {
    typedef A Type;
};
template <class A, class B> struct Either<false, A, B> {
    typedef B Type;
};
template <class T>
using Lane = typename Either<same<T, f64>, f64, typename Either<is_float<T>, f32, i64>::Type>::Type;

template <class T> INLINE u32 pack_halves(f32 low, f32 high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    if constexpr (same<T, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    const auto round = [](f32 value) -> u32 {
        const u32 bits = __float_as_uint(value);
        unsigned short half = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        if constexpr (same<T, f16>)
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
        return half;
    };
    pair = round(low) | round(high) << 16;
#endif
    return pair;
}

template <class T> INLINE f32 unpack_half(u32 pair, int high) {
    f32 value = __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
    if constexpr (same<T, f16>)
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(high ? pair >> 16 : pair)));
    return value;
}

template <class To, class From> INLINE To convert(From value) {
    if constexpr (same<To, From>)
        return value;
    else if constexpr (is_half<From>)
        return convert<To>(unpack_half<From>(u32(value), 0));
    else if constexpr (same<From, boolean>)
        return convert<To>(i32(u8(value) != 0));
    else if constexpr (is_half<To>)
        return To{(unsigned short)pack_halves<To>(f32(value), 0)};
    else if constexpr (same<To, boolean>)
        return To{u8(value != 0)};
    else if constexpr (is_float<From> && !is_float<To>)
        return To(value == value ? i64(value) : 0); // the GPU's own conversion saturates
    else
        return To(value);
}

// `value` as it would be after a store as T, in the lane L.
template <class L, class T, class From> INLINE L rounded(From value) {
    if constexpr (same<T, bf16>)
        return convert<L>(__uint_as_float(pack_halves<T>(0, f32(value))));
    else
        return convert<L>(convert<T>(value));
}

INLINE i64 int_power(i64 base, i64 exponent) {
    if (exponent < 0)
        return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    wide result = 1;
    for (wide factor = base; exponent; exponent >>= 1, factor *= factor)
        result *= exponent & 1 ? factor : 1;
    return result;
}

INLINE f32 quick_exp2(f32 x) { // within 2 ulps, and 0 for what would be subnormal
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The heart of GELU, in half the instructions of 1 + erf(x) and as close: within 2e-7. The polynomial is a minimax fit
// of log2(erfc(t)) / t, weighted for the absolute error of erfc, and falls without bound.
INLINE f32 one_plus_erf(f32 x) {
    constexpr f32 terms[] = {-3.04055447e-05f, 0.000334793847f, -0.00116895733f, -0.00123765075f,
                             0.028606791f,     -0.148619533f,   -0.918392003f,   -1.62791002f};
    f32 sum = terms[0];
    EACH(i, 7) sum = fmaf(sum, fabsf(x), terms[i + 1]);
    const f32 tail = quick_exp2(sum * fabsf(x));
    return x < 0 ? tail : 2 - tail;
}

// As in backends/common/scalar.h.
template <class L> INLINE L uniform(i64 key, i64 counter) {
    wide z = wide(key) + wide(counter) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
    z ^= z >> 31;
    return same<L, f32> ? L(i32(z >> 40)) * L(0x1p-24) : L(i64(z >> 11)) * L(0x1p-53);
}

// ---- Vectors: N neighbouring elements, moved in accesses of up to 16 bytes ----

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
    // Narrow elements stay packed in registers.
    static constexpr int PER_CELL = sizeof(T) < 4 && sizeof(T) * N >= 4 ? 4 / sizeof(T) : 1, BITS = 8 * sizeof(T);
    typedef typename Either<(PER_CELL > 1), u32, T>::Type Cell;
    typedef typename Either<sizeof(T) == 1, u8, u16>::Type Bits; // of a packed element
    Cell cells[N / PER_CELL];

    INLINE T at(int i) const {
        if constexpr (PER_CELL == 1)
            return cells[i];
        else
            return T(Bits(cells[i / PER_CELL] >> i % PER_CELL * BITS));
    }
    // Elements are put in order, from the first.
    INLINE void put(int i, T value) {
        if constexpr (PER_CELL == 1) {
            cells[i] = value;
        } else {
            const u32 bits = Bits(value);
            cells[i / PER_CELL] = i % PER_CELL ? cells[i / PER_CELL] | bits << i % PER_CELL * BITS : bits;
        }
    }
    template <class L = Lane<T>> INLINE L get(int i) const {
        if constexpr (is_half<T> && PER_CELL == 2)
            return convert<L>(unpack_half<T>(cells[i / 2], i % 2));
        else
            return convert<L>(at(i));
    }
    template <class L> INLINE void set(const L (&values)[N]) {
        if constexpr (is_half<T> && PER_CELL == 2) {
            EACH(i, N / 2) cells[i] = pack_halves<T>(f32(values[2 * i]), f32(values[2 * i + 1]));
        } else {
            EACH(i, N) put(i, convert<T>(values[i]));
        }
    }

    INLINE void load(const T *from) { *this = *(const Vec *)from; }
    INLINE void store(T *to) const { *(Vec *)to = *this; }
    template <class I> INLINE void gather(const T *from, I stride, int count) {
        EACH(i, N) put(i, i < count ? from[i * stride] : T{});
    }
    template <class I> INLINE void scatter(T *to, I stride, int count) const {
        EACH(i, N) if (i < count) to[i * stride] = at(i);
    }
};

// `index`, or 0 and a fault that the host finds at its next wait.
INLINE i64 checked(i64 index, i64 limit, i64 fault) {
    if (index >= 0 && index < limit)
        return index;
    Vec<i64, 2>{{index, (limit < 0 ? 0 : limit) + 1}}.store(address<i64>(fault));
    return 0;
}

// Takes the fastest coordinate off `rest`. For 32 bits, `magic` is the extent's reciprocal, as the host made it.
INLINE i32 peel(i32 &rest, i32 extent, i64 magic) {
    const i32 whole = rest;
    rest = (__umulhi(whole, u32(magic)) + whole) >> i32(magic >> 32);
    return whole - rest * extent;
}
INLINE i32 peel(i32 &rest, i32 extent) {
    const u32 whole = rest;
    rest = whole / u32(extent);
    return whole - rest * extent;
}
INLINE i64 peel(i64 &rest, i64 extent, i64 = 0) {
    const i64 whole = rest;
    rest = wide(whole) / wide(extent);
    return whole - rest * extent;
}
