/* Vector primitives for AVX-512 with VNNI. */
#include "problem.h"
#ifdef HFQ_X86
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "x86.h"

static int supported(void) { return x86_has(ZMM_STATE, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ, bit_AVX512VNNI); }

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512vnni,avx512bw,avx512vl,avx512dq,fma,f16c,bmi2"))), apply_to = function)
#else
#pragma GCC target("avx512vnni,avx512bw,avx512vl,avx512dq,fma,f16c,bmi2")
#endif

#define HAS_F16C
#define KEEP_IN_REGISTER(v) __asm__("" : "+v"(v))
enum { LANES = 16, GEMM_FROM = 5, GEMM_INPUTS = 6, WHOLE_INPUTS = 8, FP8_INPUTS = 4 };
enum { GEMV_INPUTS = 4, MOST_SHARING = 8, FETCH_AHEAD = 4096, TWO_STREAMS_FROM = INT32_MAX /* one is faster on Zen 5 */ };
typedef __m512i vi;
typedef __m512 vf;

static inline vi splat_i(int32_t value) { return _mm512_set1_epi32(value); }
static inline vf splat_f(float value) { return _mm512_set1_ps(value); }
static inline vi lane_numbers(void) { return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15); }
static inline vi load_i(const void *from) { return _mm512_loadu_si512(from); }
static inline vi load_first(const void *from, int words) { return _mm512_maskz_loadu_epi32((__mmask16)((1u << words) - 1), from); }
static inline vf load_f(const float *from) { return _mm512_loadu_ps(from); }
static inline void store_i(void *to, vi v) { _mm512_storeu_si512(to, v); }
static inline void store_f(float *to, vf v) { _mm512_storeu_ps(to, v); }
static inline vi shift_right(vi v, int by) { return _mm512_srli_epi32(v, (unsigned)by); }
static inline vi shift_left(vi v, int by) { return _mm512_slli_epi32(v, (unsigned)by); }
static inline vf to_float(vi v) { return _mm512_cvtepi32_ps(v); }
static inline vf fmadd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
static inline vf pick(const float *four, vi lanes) { return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(four)), lanes); }
static inline vf load_twice(const float *from) {
    return _mm512_permutexvar_ps(shift_right(lane_numbers(), 1), _mm512_castps256_ps512(_mm256_loadu_ps(from)));
}
static inline vi load_widened(const void *from) { return _mm512_cvtepu8_epi16(_mm256_loadu_si256(from)); }
static inline vi repeat_four(int32_t a, int32_t b, int32_t c, int32_t d) { return _mm512_set4_epi32(d, c, b, a); }
static inline vi shuffle_bytes(vi v, vi places) { return _mm512_shuffle_epi8(v, places); }
static inline vi load_triples(const uint8_t *from) {
    vi spaced = _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0), load_first(from, 12));
    return shuffle_bytes(spaced, repeat_four(0x020100, 0x050403, 0x080706, 0x0b0a09));
}
static inline uint64_t deposit_bits(uint64_t bits, uint64_t places) { return _pdep_u64(bits, places); }
static inline float sum_lanes(vf v) { return _mm512_reduce_add_ps(v); }

static inline void sum_four(const vf *v, float *to) {
    __m256 half[4];
    for (int i = 0; i < 4; i++) half[i] = _mm512_castps512_ps256(v[i]) + _mm512_extractf32x8_ps(v[i], 1);
    __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(half[0], half[1]), _mm256_hadd_ps(half[2], half[3]));
    _mm_storeu_ps(to, _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1));
}

/* fp8_as_half() on each code: widening copies the sign upward, and the mask drops its spare copy. */
static inline vf load_fp8(const void *from) {
    __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(wide & _mm256_set1_epi16(~0x4000));
}

static inline void zip(vi a, vi b, vi *first, vi *second) {
    vi lanes = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    *first = _mm512_permutex2var_epi32(a, lanes, b);
    *second = _mm512_permutex2var_epi32(a, _mm512_add_epi32(lanes, splat_i(8)), b);
}

static inline vi add_bytes(vi sum, vi codes, vi x) { return _mm512_dpbusd_epi32(sum, codes, x); }
static inline vi add_nibbles(vi sum, vi codes, vi x) { return add_bytes(sum, codes, x); }
static inline vi nibble_total(vi sum) { return sum; }

/* On 16-bit lanes, for the trellis. */
static inline vi high_product(vi a, vi b) { return _mm512_mulhi_epu16(a, b); }
static inline vi sum_bytes(vi v) { return _mm512_maddubs_epi16(v, _mm512_set1_epi8(1)); }
static inline vi add_products(vi sum, vi a, vi b) { return _mm512_dpwssd_epi32(sum, a, b); }
static inline vi saturated_difference(vi a, vi b) { return _mm512_subs_epi16(a, b); }
static inline vi rounded_square(vi v) { return _mm512_mulhrs_epi16(v, v); }
static inline vi lesser(vi a, vi b) { return _mm512_min_epu16(a, b); }
static inline vi pick_bytes(const void *sixteen, vi places) {
    return shuffle_bytes(_mm512_broadcast_i32x4(_mm_loadu_si128(sixteen)), places);
}

#include "vector.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Isa hfq_avx512_vnni = {"avx512-vnni", supported, TILE_ROWS, round_input, scratch_bytes, prepare, multiply, &steps, &rotated};
#endif
