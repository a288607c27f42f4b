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

/* Adds the bias to a tile's sums and stores them. */
static inline void finish(const Problem *p, Tile tile, float *sums, void *out) {
    if (p->bias) {
        float bias[64];
        read_floats(p->bias, p->dtype, tile.first, tile.rows, bias);
        for (int64_t r = 0; r < tile.rows; r++) sums[r] += bias[r];
    }
    write_floats(sums, tile.rows, out, p->dtype, tile.first);
}

/* Rounds block `block` of a row into `values`, and records its scale and its share of the group's sum. */
static inline void round_block(const Problem *p, const void *x, int64_t block, Input input, int8_t *restrict values) {
    float plain[BLOCK];
    read_floats(x, p->dtype, block * BLOCK, BLOCK, plain);
    /* Compared as integers, a NaN or an infinity wins, and then poisons the output as it would a float matmul's. */
    uint32_t largest = 0;
    for (int i = 0; i < BLOCK; i++) {
        uint32_t size = bits_of(plain[i]) & 0x7fffffff;
        largest = size > largest ? size : largest;
    }
    float peak = float_of(largest), scale = largest >= 0x7f800000 ? NAN : peak / 127;
    int32_t sum = 0;
    if (scale >= 0x1p-126f) {
        float inverse = 127 / peak;
        for (int i = 0; i < BLOCK; i++) {
            /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
            int32_t value = (int32_t)bits_of(plain[i] * inverse + 0x1.8p23f) - 0x4b400000;
            values[i] = (int8_t)value;
            sum += value;
        }
    } else {
        memset(values, 0, BLOCK);
    }
    input.scales[block] = scale;
    input.sums[(uint32_t)block / (uint32_t)(p->group / BLOCK)] += scale * (float)sum;
}
