/* Vector primitives for AVX2. Only this file's functions use it, so one build runs on any x86-64. */
#include "problem.h"
#ifdef HFQ_X86
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "x86.h"

static int supported(void) { return x86_has(YMM_STATE, 0, 0); }

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,bmi2"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,bmi2")
#endif

#define HAS_F16C
/* Stops the compiler from reordering a chain of sums into a tree, which spills. */
#define KEEP_IN_REGISTER(v) __asm__("" : "+x"(v))
enum { LANES = 8, GEMM_FROM = 4, GEMM_INPUTS = 4, WHOLE_INPUTS = 4, FP8_INPUTS = 2 };
enum { GEMV_INPUTS = 1, MOST_SHARING = 1, FETCH_AHEAD = 2048, TWO_STREAMS_FROM = 2048 };
typedef __m256i vi;
typedef __m256 vf;

static inline vi splat_i(int32_t value) { return _mm256_set1_epi32(value); }
static inline vf splat_f(float value) { return _mm256_set1_ps(value); }
static inline vi lane_numbers(void) { return _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7); }
static inline vi load_i(const void *from) { return _mm256_loadu_si256(from); }
static inline vi load_first(const void *from, int words) {
    return _mm256_maskload_epi32(from, _mm256_cmpgt_epi32(splat_i(words), lane_numbers()));
}
static inline vf load_f(const float *from) { return _mm256_loadu_ps(from); }
static inline void store_i(void *to, vi v) { _mm256_storeu_si256(to, v); }
static inline void store_f(float *to, vf v) { _mm256_storeu_ps(to, v); }
static inline vi shift_right(vi v, int by) { return _mm256_srli_epi32(v, by); }
static inline vi shift_left(vi v, int by) { return _mm256_slli_epi32(v, by); }
static inline vf to_float(vi v) { return _mm256_cvtepi32_ps(v); }
static inline vf fmadd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
static inline vf pick(const float *four, vi lanes) { return _mm256_permutevar_ps(_mm256_broadcast_ps((const void *)four), lanes); }
/* Half a vector of floats, each in two neighbouring lanes. */
static inline vf load_twice(const float *from) {
    return _mm256_permutevar_ps(_mm256_broadcast_ps((const void *)from), _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
}
static inline vi load_widened(const void *from) { return _mm256_cvtepu8_epi16(_mm_loadu_si128(from)); }
/* These two work within each 16 bytes. */
static inline vi repeat_four(int32_t a, int32_t b, int32_t c, int32_t d) { return _mm256_setr_epi32(a, b, c, d, a, b, c, d); }
static inline vi shuffle_bytes(vi v, vi places) { return _mm256_shuffle_epi8(v, places); }
/* Each lane starts with three bytes of its own. */
static inline vi load_triples(const uint8_t *from) {
    vi places = _mm256_setr_epi32(0x020100, 0x050403, 0x080706, 0x0b0a09, 0x060504, 0x090807, 0x0c0b0a, 0x0f0e0d);
    return shuffle_bytes(_mm256_loadu2_m128i((const void *)(from + 8), (const void *)from), places);
}
static inline uint64_t deposit_bits(uint64_t bits, uint64_t places) { return _pdep_u64(bits, places); }

/* fp8_as_half() on each code: widening copies the sign upward, and the mask drops its spare copy. */
static inline vf load_fp8(const void *from) {
    __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    return _mm256_cvtph_ps(wide & _mm_set1_epi16(~0x4000));
}

static inline float sum_lanes(vf v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return _mm_cvtss_f32(half + _mm_movehdup_ps(half));
}

static inline void sum_four(const vf *v, float *to) {
    vf sums = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    _mm_storeu_ps(to, _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1));
}

/* Crossing the halves of a vector is slow, so that is done once, after each half's four words are transposed. */
#define HAS_TRANSPOSE
static inline void transpose(vi *m) {
    vi fours[LANES];
    UNROLL for (int r = 0; r < LANES; r += 4) {
        vi a = _mm256_unpacklo_epi32(m[r], m[r + 1]), b = _mm256_unpacklo_epi32(m[r + 2], m[r + 3]);
        vi c = _mm256_unpackhi_epi32(m[r], m[r + 1]), d = _mm256_unpackhi_epi32(m[r + 2], m[r + 3]);
        fours[r] = _mm256_unpacklo_epi64(a, b), fours[r + 1] = _mm256_unpackhi_epi64(a, b);
        fours[r + 2] = _mm256_unpacklo_epi64(c, d), fours[r + 3] = _mm256_unpackhi_epi64(c, d);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        m[i] = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
        m[i + 4] = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
    }
}

/* Nibble products add up in 16 bits: a block's eight steps reach at most 8 * 2 * 15 * 127 = 30480. */
static inline vi add_nibbles(vi sum, vi codes, vi x) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, x)); }
static inline vi nibble_total(vi sum) { return _mm256_madd_epi16(sum, _mm256_set1_epi16(1)); }

/* maddubs would saturate on whole bytes, so the even and the odd ones are each widened. */
static inline vi add_bytes(vi sum, vi codes, vi x) {
    vi even = _mm256_madd_epi16(codes & _mm256_set1_epi16(0xff), _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8));
    vi odd = _mm256_madd_epi16(_mm256_srli_epi16(codes, 8), _mm256_srai_epi16(x, 8));
    return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
}

/* On 16-bit lanes, for the trellis. */
static inline vi high_product(vi a, vi b) { return _mm256_mulhi_epu16(a, b); }
static inline vi sum_bytes(vi v) { return _mm256_maddubs_epi16(v, _mm256_set1_epi8(1)); }
static inline vi add_products(vi sum, vi a, vi b) { return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)); }
static inline vi saturated_difference(vi a, vi b) { return _mm256_subs_epi16(a, b); }
static inline vi rounded_square(vi v) { return _mm256_mulhrs_epi16(v, v); }
static inline vi lesser(vi a, vi b) { return _mm256_min_epu16(a, b); }
static inline vi pick_bytes(const void *sixteen, vi places) {
    return shuffle_bytes(_mm256_broadcastsi128_si256(_mm_loadu_si128(sixteen)), places);
}

#include "vector.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Isa hfq_avx2 = {"avx2", supported, TILE_ROWS, round_input, scratch_bytes, prepare, multiply, &steps, &rotated};
#endif
