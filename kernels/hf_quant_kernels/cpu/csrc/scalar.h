/* Conversions and rounding in plain C. Each instruction set compiles its own copy, so the loops vectorize. */
#include <math.h>
#include <string.h>

#include "problem.h"

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline float from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400) return float_of(sign | bits_of((float)rest * 0x1p-24f));
    return float_of(sign | ((rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23)));
}

static inline uint16_t to_half(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & 0x7fffffff;
    if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (rest >= 0x477ff000) return (uint16_t)(sign | 0x7c00);
    /* Beside 0.5, a float's last bit is worth one subnormal half, so the addition does the rounding. */
    if (rest < 113u << 23) return (uint16_t)(sign | (bits_of(float_of(rest) + 0.5f) - bits_of(0.5f)));
    return (uint16_t)(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

static inline uint16_t to_bfloat(float value) {
    uint32_t bits = bits_of(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* to[0..count) = from[start..start + count) */
static inline void read_floats(const void *from, Dtype dtype, int64_t start, int64_t count, float *restrict to) {
    int64_t i = 0;
    if (dtype == F32) {
        memcpy(to, (const float *)from + start, (size_t)count * 4);
        return;
    }
    const uint16_t *narrow = (const uint16_t *)from + start;
    if (dtype == BF16) {
        for (; i < count; i++) to[i] = float_of((uint32_t)narrow[i] << 16);
        return;
    }
#ifdef HAS_F16C
    for (; i + 8 <= count; i += 8) _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(narrow + i))));
#endif
    for (; i < count; i++) to[i] = from_half(narrow[i]);
}

/* to[start..start + count) = from[0..count) */
static inline void write_floats(const float *restrict from, int64_t count, void *to, Dtype dtype, int64_t start) {
    int64_t i = 0;
    if (dtype == F32) {
        memcpy((float *)to + start, from, (size_t)count * 4);
        return;
    }
    uint16_t *narrow = (uint16_t *)to + start;
    if (dtype == BF16) {
        for (; i < count; i++) narrow[i] = to_bfloat(from[i]);
        return;
    }
#ifdef HAS_F16C
    for (; i + 8 <= count; i += 8) _mm_storeu_si128((void *)(narrow + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
#endif
    for (; i < count; i++) narrow[i] = to_half(from[i]);
}

/* Gives a tile's sums their rows' scales, if they have any, and the bias, and stores them. */
static inline void finish(const Problem *p, Tile tile, float *sums, void *out) {
    if (is_fp4(p)) {
        float scales[64];
        read_floats(tile.scales, p->scale_dtype, tile.first, tile.rows, scales);
        for (int64_t r = 0; r < tile.rows; r++) sums[r] *= scales[r] * 0.5f; /* FP4_CODES counts in halves */
    }
    if (p->bias) {
        float bias[64];
        read_floats(p->bias, p->dtype, tile.first, tile.rows, bias);
        for (int64_t r = 0; r < tile.rows; r++) sums[r] += bias[r];
    }
    write_floats(sums, tile.rows, out, p->dtype, tile.first);
}

/* The largest magnitude of x[start..start + count), a whole number of blocks. NaN if any value is not finite, which
 * then poisons the output as it would a float matmul's. */
static inline float peak_of(const Problem *p, const void *x, int64_t start, int64_t count) {
    uint32_t largest = 0;
    if (p->dtype == F32) {
        for (int64_t i = 0; i < count; i++) {
            uint32_t size = bits_of(((const float *)x)[start + i]) & 0x7fffffff;
            largest = size > largest ? size : largest;
        }
    } else {
        uint16_t narrow = 0;
        for (int64_t i = 0; i < count; i++) {
            uint16_t size = ((const uint16_t *)x)[start + i] & 0x7fff;
            narrow = size > narrow ? size : narrow;
        }
        largest = p->dtype == BF16 ? (uint32_t)narrow << 16 : bits_of(from_half(narrow));
    }
    return largest >= 0x7f800000 ? NAN : float_of(largest);
}

/* The scale of x[start..start + count) under a scheme that rounds activations, as in eight_bit.py. */
static inline float scheme_scale(const Problem *p, const void *x, int64_t start, int64_t count, float static_scale) {
    float absmax = peak_of(p, x, start, count);
    if (absmax != absmax) return NAN;
    float scale = p->input_scales ? static_scale : absmax / (is_fp8(p) ? 448.0f : 127.5f);
    return scale < 1e-30f ? 1e-30f : scale;
}

static inline float within(float value, float low, float high) {
    value = value < high ? value : high;
    return value > low ? value : low;
}

static inline int16_t saturated(int32_t value) {
    return (int16_t)(value > INT16_MAX ? INT16_MAX : value < -INT16_MAX ? -INT16_MAX : value);
}

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
static inline int32_t nearest_integer(float value) { return (int32_t)bits_of(value + 0x1.8p23f) - 0x4b400000; }

/* Rounds block `block` of a row into `values`, and records its scale and its share of the group's sum. Under a
 * scheme that rounds activations, `scale` is the whole row's. */
static inline void round_block(const Problem *p, const void *x, int64_t block, float scale, Input input, int8_t *restrict values) {
    float plain[BLOCK];
    read_floats(x, p->dtype, block * BLOCK, BLOCK, plain);
    int32_t sum = 0;
    if (p->rounds) {
        for (int i = 0; i < BLOCK; i++) {
            int32_t value = nearest_integer(within(plain[i] / scale, -128, 127));
            values[i] = (int8_t)value, sum += value;
        }
    } else if ((scale = peak_of(p, x, block * BLOCK, BLOCK) / 127) >= 0x1p-126f) {
        float inverse = 1 / scale;
        for (int i = 0; i < BLOCK; i++) {
            int32_t value = nearest_integer(plain[i] * inverse);
            values[i] = (int8_t)value, sum += value;
        }
    } else {
        memset(values, 0, BLOCK);
    }
    input.scales[block] = scale;
    if (is_fp4(p)) {
        int32_t first = 0;
        for (int i = 0; i < FP4_GROUP; i++) first += values[i];
        input.sums[2 * block] = scale * (float)first, input.sums[2 * block + 1] = scale * (float)(sum - first);
    } else {
        input.sums[(uint32_t)block / (uint32_t)(p->group / BLOCK)] += scale * (float)sum;
    }
}

static inline float nearest_fp8(float value) {
    value = within(value, -448, 448);
    /* Beside a number 2^20 times as large, a float keeps three bits. Below 2^-6 the steps stop shrinking. */
    uint32_t power = bits_of(value) & 0x7f800000;
    float shift = float_of(power < 0x3c800000 ? 0x3c800000 : power) * 0x1.8p20f;
    return (value + shift) - shift;
}

/* For FP8 weights an input stays in floats, at the values that its scheme rounds it to. */
static inline void float_input(const Problem *p, const void *x, float static_scale, Input input) {
    float *values = (float *)input.values;
    read_floats(x, p->dtype, 0, p->k, values);
    for (int64_t start = 0; p->rounds && start < p->k; start += p->group) {
        int64_t count = smaller(p->group, p->k - start);
        float scale = scheme_scale(p, x, start, count, static_scale);
        for (int64_t i = start; i < start + count; i++) values[i] = nearest_fp8(values[i] / scale) * scale;
    }
}

/* An e4m3 code's bits, moved into a half's places, are its value over 256. */
enum { FP8_AS_HALF = 256 };
static inline uint16_t fp8_as_half(uint8_t code) { return (uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7); }
static inline uint8_t to_fp8(float value) {
    uint16_t half = to_half(nearest_fp8(value) / FP8_AS_HALF);
    return (uint8_t)((half >> 8 & 0x80) | (half >> 7 & 0x7f));
}

/* FP4 runs as integers: each code stands for twice its value, above a zero. */
enum { FP4_ZERO = 12 };
static const uint8_t FP4_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

static inline const uint8_t *block_scales_of(const Problem *p, Tile tile) {
    return (const uint8_t *)tile.zeros + tile.first * block_scale_count(p);
}

/* Converts a tile's block scales from number `done` on, to one float for each FP4_GROUP weights. */
static inline void read_block_scales(const Problem *p, Tile tile, int64_t done, float *restrict to) {
    const uint8_t *from = block_scales_of(p, tile);
    int64_t count = tile.rows * block_scale_count(p);
    if (p->number == NUMBER_MXFP4)
        for (int64_t i = done; i < count; i++) to[2 * i] = to[2 * i + 1] = float_of((uint32_t)from[i] << 23);
    else
        for (int64_t i = done; i < count; i++) to[i] = from_half(fp8_as_half(from[i])) * FP8_AS_HALF;
}
