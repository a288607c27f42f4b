/* Vector primitives for Arm NEON with the dot-product instructions. */
#include "problem.h"
#ifdef HFQ_ARM
#include <arm_neon.h>
#include <math.h>
#include <string.h>
#ifdef __linux__
#include <sys/auxv.h>
static int supported(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#else
static int supported(void) { return 1; } /* every Apple processor that runs macOS has them */
#endif

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define KEEP_IN_REGISTER(v) __asm__("" : "+w"(v))
enum { LANES = 4, GEMM_FROM = 5, GEMM_INPUTS = 6, WHOLE_INPUTS = 8, FP8_INPUTS = 4 };
enum { GEMV_INPUTS = 1, MOST_SHARING = 1, FETCH_AHEAD = 2048, TWO_STREAMS_FROM = 2048 };
typedef int32x4_t vi;
typedef float32x4_t vf;

static inline vi splat_i(int32_t value) { return vdupq_n_s32(value); }
static inline vf splat_f(float value) { return vdupq_n_f32(value); }
static inline vi lane_numbers(void) { return (vi){0, 1, 2, 3}; }
static inline vi load_i(const void *from) { return (vi)vld1q_u8(from); }
static inline vi load_first(const void *from, int words) {
    int32_t some[LANES] = {0};
    memcpy(some, from, 4 * (size_t)words);
    return vld1q_s32(some);
}
static inline vf load_f(const float *from) { return vld1q_f32(from); }
static inline void store_i(void *to, vi v) { vst1q_u8(to, (uint8x16_t)v); }
static inline void store_f(float *to, vf v) { vst1q_f32(to, v); }
static inline vi shift_right(vi v, int by) { return (vi)((uint32x4_t)v >> by); }
static inline vi shift_left(vi v, int by) { return (vi)((uint32x4_t)v << by); }
static inline vf to_float(vi v) { return vcvtq_f32_s32(v); }
static inline vf fmadd(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
static inline vi repeat_four(int32_t a, int32_t b, int32_t c, int32_t d) { return (vi){a, b, c, d}; }
static inline vi shuffle_bytes(vi v, vi places) { return (vi)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)places); }
static inline vf pick(const float *four, vi lanes) { return (vf)shuffle_bytes((vi)load_f(four), lanes * 0x04040404 + 0x03020100); }
static inline vf load_twice(const float *from) { return vzip1q_f32(load_f(from), load_f(from)); }
static inline vi load_widened(const void *from) { return (vi)vmovl_u8(vld1_u8(from)); }
static inline vi load_triples(const uint8_t *from) {
    return shuffle_bytes((vi)vcombine_u8(vld1_u8(from), vld1_u8(from + 4)), repeat_four(0x020100, 0x050403, 0x0c0706, 0x0f0e0d));
}
static inline float sum_lanes(vf v) { return vaddvq_f32(v); }
static inline void sum_four(const vf *v, float *to) { vst1q_f32(to, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]))); }
static inline void zip(vi a, vi b, vi *first, vi *second) { *first = vzip1q_s32(a, b), *second = vzip2q_s32(a, b); }

/* Halves the run of codes again and again, moving each upper half to its place. `places` repeats every 4 or 8 bits. */
static inline uint64_t deposit_bits(uint64_t bits, uint64_t places) {
    int width = __builtin_ctzll(~places), slot = width <= 4 ? 4 : 8;
    uint64_t starts = 1;
    for (int span = 32; span >= slot; starts |= starts << span, span /= 2) {
        int used = span / slot * width;
        uint64_t low = starts * ((1ull << used) - 1);
        bits = (bits & low) | (bits >> used & low) << span;
    }
    return bits;
}

/* fp8_as_half() on each code: widening copies the sign upward, and the mask drops its spare copy. */
static inline vf load_fp8(const void *from) {
    uint32_t four;
    memcpy(&four, from, 4);
    int16x4_t wide = vget_low_s16(vshll_n_s8((int8x8_t)vdup_n_u32(four), 7));
    return vcvt_f32_f16((float16x4_t)(wide & vdup_n_s16(~0x4000)));
}

static inline vi add_nibbles(vi sum, vi codes, vi x) { return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)x); }
static inline vi nibble_total(vi sum) { return sum; }

/* The instruction takes signed bytes, so the codes are lowered by 128 and that much is added back. */
static inline vi add_bytes(vi sum, vi codes, vi x) {
    vi lowest = (vi)vdupq_n_s8(-128);
    return add_nibbles(sum, codes ^ lowest, x) - add_nibbles(splat_i(0), lowest, x);
}

/* On 16-bit lanes, for the trellis. */
static inline vi high_product(vi a, vi b) {
    uint32x4_t low = vmull_u16(vget_low_u16((uint16x8_t)a), vget_low_u16((uint16x8_t)b));
    return (vi)vuzp2q_u16((uint16x8_t)low, (uint16x8_t)vmull_high_u16((uint16x8_t)a, (uint16x8_t)b));
}
static inline vi sum_bytes(vi v) { return (vi)vpaddlq_u8((uint8x16_t)v); }
static inline vi add_products(vi sum, vi a, vi b) {
    return vmlal_high_s16(vmlal_s16(sum, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)), (int16x8_t)a, (int16x8_t)b);
}
static inline vi saturated_difference(vi a, vi b) { return (vi)vqsubq_s16((int16x8_t)a, (int16x8_t)b); }
static inline vi rounded_square(vi v) { return (vi)vqrdmulhq_s16((int16x8_t)v, (int16x8_t)v); }
static inline vi lesser(vi a, vi b) { return (vi)vminq_u16((uint16x8_t)a, (uint16x8_t)b); }
static inline vi pick_bytes(const void *sixteen, vi places) { return shuffle_bytes(load_i(sixteen), places); }

#include "vector.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Isa hfq_neon_dot = {"neon-dot", supported, TILE_ROWS, round_input, scratch_bytes, prepare, multiply, &steps, &rotated};
#endif
