/* FP8 weights times many inputs, on the bfloat16 dot products that some AVX-512 processors add. All else is as in avx512.c.
 *
 * bfloat16 holds every FP8 value, so while scales stay outside the sums, nothing is rounded that the scheme does not round.
 */
#include "problem.h"
#ifdef HFQ_X86
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "x86.h"

/* Intel's dot product does no more in a cycle than its float32 FMA. AMD's does twice as much. */
static int supported(void) {
    uint32_t a, b, c, d;
    return hfq_avx512_vnni.supported() && x86_is_amd() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVX512BF16;
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bf16,avx512bw,avx512vl,avx512dq,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512bf16,avx512bw,avx512vl,avx512dq,fma,f16c")
#endif

#include "scalar.h"

enum { VALUES = 32 }; /* in a vector */
enum { ROWS = 4, INPUTS = 6, TILE_ROWS = 32, FEWEST_TOKENS = 4 };

static inline int in_bfloat(const Problem *p) {
    return is_fp8(p) && p->group >= p->k && p->tokens >= FEWEST_TOKENS && (p->rounds || p->dtype == BF16);
}

static void round_input(const Problem *p, const void *x, float static_scale, Input input) {
    if (!in_bfloat(p)) {
        hfq_avx512_vnni.round_input(p, x, static_scale, input);
        return;
    }
    float scale = input.scales[0] = p->rounds ? scheme_scale(p, x, 0, p->k, static_scale) : 1;
    for (int64_t start = 0; start < p->k; start += BLOCK) {
        float values[BLOCK];
        read_floats(x, p->dtype, start, BLOCK, values);
        for (int i = 0; p->rounds && i < BLOCK; i++) values[i] = nearest_fp8(values[i] / scale);
        write_floats(values, BLOCK, input.values, BF16, start);
    }
}

/* Each value over FP8_AS_HALF. */
static inline void decode_row(const uint8_t *codes, int64_t count, uint16_t *to) {
    for (int64_t i = 0; i < count; i += VALUES) {
        __m512i halves =
            _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)(codes + i))), 7) & _mm512_set1_epi16(~0x4000);
        __m512 low = _mm512_cvtph_ps(_mm512_castsi512_si256(halves)), high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
        _mm512_storeu_si512(to + i, (__m512i)_mm512_cvtne2ps_pbh(high, low));
        __builtin_prefetch(past_by(codes, ROWS * count + i));
    }
}

/* ROWS decoded rows times `count` inputs, into columns [first, first + ROWS) of `totals`. */
ALWAYS_INLINE void products(int64_t k, const uint16_t *dense, const RowTask *pairs, int count, float (*totals)[TILE_ROWS], int64_t first) {
    __m512 sums[INPUTS][ROWS];
    UNROLL for (int m = 0; m < count; m++) UNROLL for (int r = 0; r < ROWS; r++) sums[m][r] = _mm512_setzero_ps();
    for (int64_t i = 0; i < k; i += VALUES) {
        __m512i weights[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) weights[r] = _mm512_loadu_si512(dense + r * k + i);
        UNROLL for (int m = 0; m < count; m++) {
            __m512i x = _mm512_loadu_si512(pairs[m].input.values + 2 * i);
            __asm__("" : "+v"(x)); /* or it is loaded for each row */
            UNROLL for (int r = 0; r < ROWS; r++) sums[m][r] = _mm512_dpbf16_ps(sums[m][r], (__m512bh)weights[r], (__m512bh)x);
        }
    }
    UNROLL for (int m = 0; m < count; m++) UNROLL for (int r = 0; r < ROWS; r++) totals[m][first + r] = _mm512_reduce_add_ps(sums[m][r]);
}

static void multiply_tile(const Problem *p, Tile tile, const RowTask *pairs, int64_t count, uint16_t *dense) {
    enum { RESIDENT = 8 * INPUTS }; /* inputs that stay in the second-level cache while the tile's rows pass */
    float scales[TILE_ROWS], totals[RESIDENT][TILE_ROWS];
    read_floats(tile.scales, p->scale_dtype, tile.first, tile.rows, scales);
    for (; count > 0; count -= RESIDENT, pairs += RESIDENT) {
        int64_t inputs = smaller(count, RESIDENT);
        for (int64_t first = 0; first < tile.rows; first += ROWS) {
            for (int64_t r = 0; r < ROWS; r++) /* a short tile repeats its last row */
                decode_row(tile.codes + (tile.first + smaller(first + r, tile.rows - 1)) * p->k, p->k, dense + r * p->k);
            int64_t done = 0;
            for (; done + INPUTS <= inputs; done += INPUTS) products(p->k, dense, pairs + done, INPUTS, totals + done, first);
            for (; done + 2 <= inputs; done += 2) products(p->k, dense, pairs + done, 2, totals + done, first);
            if (done < inputs) products(p->k, dense, pairs + done, 1, totals + done, first);
        }
        for (int64_t m = 0; m < inputs; m++) {
            for (int64_t r = 0; r < tile.rows; r++) totals[m][r] *= scales[r] * FP8_AS_HALF * pairs[m].input.scales[0];
            finish(p, tile, totals[m], pairs[m].out);
        }
    }
}

/* The scratch memory for rows in float32 is more than enough. */
static void multiply(const Problem *p, Tile all, const RowTask *pairs, int64_t count, void *scratch) {
    if (!in_bfloat(p))
        hfq_avx512_vnni.multiply(p, all, pairs, count, scratch);
    else
        for (int64_t start = 0; start < all.rows; start += TILE_ROWS)
            multiply_tile(p, part_of(all, start, TILE_ROWS), pairs, count, scratch);
}

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

/* Every processor runs this. */
const Isa *hfq_avx512_bf16(void) {
    static Isa isa;
    isa = hfq_avx512_vnni;
    isa.name = "avx512-bf16", isa.supported = supported, isa.round_input = round_input, isa.multiply = multiply;
    return &isa;
}
#endif
