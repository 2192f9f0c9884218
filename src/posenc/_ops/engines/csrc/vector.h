/* Vectors of LANES `real`s, and how each dtype is widened into one and rounded out of it. */
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define VECTOR_OF(type) __attribute__((vector_size(LANES * sizeof(type))))

typedef real vec VECTOR_OF(real);
typedef uint16_t u16 VECTOR_OF(uint16_t);
typedef uint32_t u32 VECTOR_OF(uint32_t);
typedef int32_t i32 VECTOR_OF(int32_t);
typedef uint64_t u64 VECTOR_OF(uint64_t);
#ifdef DOUBLE
typedef u64 bits;
#define REAL FLOAT64
#else
typedef u32 bits;
#define REAL FLOAT32
#endif

#ifdef __clang__
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (bits){order})
#endif

#if LANES == 16
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define SWAP_PAIRS 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14
#define EVENS_TWICE 0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14
#define ODDS_TWICE 1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 13, 13, 15, 15
#elif LANES == 8
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#define SWAP_PAIRS 1, 0, 3, 2, 5, 4, 7, 6
#define EVENS_TWICE 0, 0, 2, 2, 4, 4, 6, 6
#define ODDS_TWICE 1, 1, 3, 3, 5, 5, 7, 7
#else
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#define SWAP_PAIRS 1, 0, 3, 2
#define EVENS_TWICE 0, 0, 2, 2
#define ODDS_TWICE 1, 1, 3, 3
#endif

INLINE int size_of(enum dtype dtype) { return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2; }

INLINE vec splat(real value) { return value - (vec){0}; }

INLINE bits choose(bits condition, bits yes, bits no) { return (condition & yes) | (~condition & no); }

INLINE vec negate_evens(vec v) {
    const vec sign = splat(-0.0), none = {0}, zipped = SHUFFLE(sign, none, ZIP_LOW);
    return (vec)((bits)v ^ (bits)zipped);
}

/* Not memcpy, which GCC would split into 16-byte moves. */
typedef vec unaligned __attribute__((aligned(1), may_alias));
INLINE vec read_reals(const void *from) { return *(const unaligned *)from; }
INLINE void write_reals(void *to, vec v) { *(unaligned *)to = v; }

/* a * b + c. Saying which product is fused keeps the bits the same in every copy of a loop. */
INLINE vec fused(vec a, vec b, vec c) {
#if defined(AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(AVX2)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE vec clamp_to_unit(vec v) {
    /* As integers, to leave the multipliers free: a signed minimum caps positive floats, an unsigned one negative. */
#if defined(AVX512)
    return (vec)_mm512_min_epu32(_mm512_min_epi32((__m512i)v, (__m512i)splat(1)), (__m512i)splat(-1));
#elif defined(AVX2)
    return (vec)_mm256_min_epu32(_mm256_min_epi32((__m256i)v, (__m256i)splat(1)), (__m256i)splat(-1));
#else
    v = (vec)choose((bits)(v > 1), (bits)splat(1), (bits)v);
    return (vec)choose((bits)(v < -1), (bits)splat(-1), (bits)v);
#endif
}

#ifndef DOUBLE
/* Round to nearest, ties to even. A NaN stays one provided that its low 16 bits are zero, which holds for those that
 * came in as bfloat16, those that arithmetic makes, and those that read_tables lets through. */
INLINE u32 round_to_bfloat16(vec v) { return ((u32)v + 0x7fff + ((u32)v >> 16 & 1)) >> 16; }
#endif

#if defined(DOUBLE)
INLINE vec widen(enum dtype dtype, const char *from) { return (void)dtype, read_reals(from); }

INLINE void narrow(enum dtype dtype, char *to_a, vec a, char *to_b, vec b) {
    (void)dtype, write_reals(to_a, a), write_reals(to_b, b);
}

#elif defined(AVX512)
INLINE vec widen(enum dtype dtype, const char *from) {
    if (dtype == FLOAT32) return read_reals(from);
    __m256i halves = _mm256_loadu_si256((const __m256i *)from);
    return dtype == FLOAT16 ? (vec)_mm512_cvtph_ps(halves) : (vec)((u32)_mm512_cvtepu16_epi32(halves) << 16);
}

INLINE void narrow(enum dtype dtype, char *to_a, vec a, char *to_b, vec b) {
    if (dtype == FLOAT32) return write_reals(to_a, a), write_reals(to_b, b);
    __m256i low, high;
    if (dtype == FLOAT16) {
        low = _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT), high = _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT);
    } else {
        /* The instruction rounds as torch does, except that it takes a subnormal number for zero. */
        __m512i both = (__m512i)_mm512_cvtne2ps_pbh(b, a);
        if (__builtin_expect(_mm512_testn_epi16_mask(both, _mm512_set1_epi16(0x7fff)) != 0, 0)) {
            both = _mm512_castsi256_si512(_mm512_cvtepi32_epi16((__m512i)round_to_bfloat16(a)));
            both = _mm512_inserti64x4(both, _mm512_cvtepi32_epi16((__m512i)round_to_bfloat16(b)), 1);
        }
        if (to_b == to_a + sizeof low) return _mm512_storeu_si512(to_a, both);
        low = _mm512_castsi512_si256(both), high = _mm512_extracti64x4_epi64(both, 1);
    }
    _mm256_storeu_si256((__m256i *)to_a, low), _mm256_storeu_si256((__m256i *)to_b, high);
}

#elif defined(AVX2)
INLINE vec widen(enum dtype dtype, const char *from) {
    if (dtype == FLOAT32) return read_reals(from);
    __m128i halves = _mm_loadu_si128((const __m128i *)from);
    return dtype == FLOAT16 ? (vec)_mm256_cvtph_ps(halves) : (vec)((u32)_mm256_cvtepu16_epi32(halves) << 16);
}

/* Two vectors at a time, because one instruction packs both. */
INLINE void narrow(enum dtype dtype, char *to_a, vec a, char *to_b, vec b) {
    if (dtype == FLOAT32) {
        write_reals(to_a, a), write_reals(to_b, b);
    } else if (dtype == FLOAT16) {
        _mm_storeu_si128((__m128i *)to_a, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128((__m128i *)to_b, _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT));
    } else {
        __m256i packed = _mm256_packus_epi32((__m256i)round_to_bfloat16(a), (__m256i)round_to_bfloat16(b));
        packed = _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
        _mm_storeu_si128((__m128i *)to_a, _mm256_castsi256_si128(packed));
        _mm_storeu_si128((__m128i *)to_b, _mm256_extracti128_si256(packed, 1));
    }
}

#else
/* float16 has 13 mantissa bits fewer than float32, and an exponent bias that is 112 lower. */
INLINE vec from_float16(u32 half) {
    u32 size = half & 0x7fff;
    u32 normal = (size << 13) + (112u << 23), special = size << 13 | 0x7f800000;
    u32 subnormal = (u32)(__builtin_convertvector((i32)size, vec) * 0x1p-24f);
    return (vec)(choose((u32)(size < 0x400), subnormal, choose((u32)(size >= 0x7c00), special, normal)) |
                 (half & 0x8000) << 16);
}

INLINE u32 round_to_float16(vec v) {
    u32 size = (u32)v & 0x7fffffff;
    u32 half = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* The last bit of 0.5f is worth 2^-24, float16's least step, so this addition does the rounding. */
    u32 subnormal = (u32)((vec)size + 0.5f) - (u32)splat(0.5f);
    half = choose((u32)((vec)size < 0x1p-14f), subnormal, half);
    half = choose((u32)(size >= (u32)splat(65520)), (u32){0} + 0x7c00, half); /* rounds to infinity */
    return half | ((u32)(size > 0x7f800000) & 0x200) | ((u32)v >> 16 & 0x8000);
}

INLINE vec widen(enum dtype dtype, const char *from) {
    if (dtype == FLOAT32) return read_reals(from);
    u16 halves;
    memcpy(&halves, from, sizeof halves);
    u32 words = __builtin_convertvector(halves, u32);
    return dtype == FLOAT16 ? from_float16(words) : (vec)(words << 16);
}

INLINE void narrow_one(enum dtype dtype, char *to, vec v) {
    if (dtype == FLOAT32) return write_reals(to, v);
    u16 halves = __builtin_convertvector(dtype == FLOAT16 ? round_to_float16(v) : round_to_bfloat16(v), u16);
    memcpy(to, &halves, sizeof halves);
}

INLINE void narrow(enum dtype dtype, char *to_a, vec a, char *to_b, vec b) {
    narrow_one(dtype, to_a, a), narrow_one(dtype, to_b, b);
}
#endif

/* Some channels of a row: `count` of them, at most LANES, from channel `first` on. */
struct span {
    int64_t first, count;
};

INLINE vec load(enum dtype dtype, const char *row, struct span span) {
    const char *from = row + span.first * size_of(dtype);
    if (span.count == LANES) return widen(dtype, from);
    char padded[sizeof(vec)] = {0};
    memcpy(padded, from, span.count * size_of(dtype));
    return widen(dtype, padded);
}

INLINE void store(enum dtype dtype, char *row, struct span span_a, vec a, struct span span_b, vec b) {
    char *to_a = row + span_a.first * size_of(dtype), *to_b = row + span_b.first * size_of(dtype);
    if (span_a.count == LANES && span_b.count == LANES) return narrow(dtype, to_a, a, to_b, b);
    char padded_a[sizeof(vec)], padded_b[sizeof(vec)];
    narrow(dtype, padded_a, a, padded_b, b);
    memcpy(to_a, padded_a, span_a.count * size_of(dtype));
    memcpy(to_b, padded_b, span_b.count * size_of(dtype));
}
