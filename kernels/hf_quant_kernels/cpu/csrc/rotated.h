/* The transform of a layer's inputs, as transforms.py defines it, and the trellis, which always has one. */

/* An orthonormal Hadamard transform on `size` floats, but for its factor. Returns whichever buffer holds the result.
 * Every pass is the same loop, which the compiler vectorizes. */
ALWAYS_INLINE float *hadamard(float *restrict from, float *restrict to, int64_t size) {
    for (int64_t span = 1; span < size; span *= 2) {
        const float *source = span & 0x55555555 ? from : to;
        float *target = span & 0x55555555 ? to : from;
        for (int64_t i = 0; i < size / 2; i++) {
            float even = source[2 * i], odd = source[2 * i + 1];
            target[i] = even + odd, target[size / 2 + i] = even - odd;
        }
    }
    return size & 0x55555555 ? from : to;
}

/* In place. With the size known, the passes stay in registers. */
static inline void hadamard_of_tile(float *values) {
    float first[TILE], second[TILE];
    memcpy(first, values, sizeof first);
    UNROLL for (int pass = 1; pass < TILE; pass *= 4) {
        for (int i = 0; i < TILE / 2; i++)
            second[i] = first[2 * i] + first[2 * i + 1], second[TILE / 2 + i] = first[2 * i] - first[2 * i + 1];
        for (int i = 0; i < TILE / 2; i++)
            first[i] = second[2 * i] + second[2 * i + 1], first[TILE / 2 + i] = second[2 * i] - second[2 * i + 1];
    }
    for (int i = 0; i < TILE; i++) values[i] = first[i] * 0.125f;
}

static void transform_input(const Problem *p, const void *x, int64_t expert, float *spare, void *out) {
    float *values = spare, *other = spare + p->k;
    read_floats(x, p->dtype, 0, p->k, values);
    if (p->order) {
        const int32_t *order = p->order + expert * p->k;
        for (int64_t i = 0; i < p->k; i++) other[i] = values[smaller((uint32_t)order[i], p->k - 1)]; /* whatever the tensor holds */
        write_floats(other, p->k, out, p->dtype, 0);
        return;
    }
    if (p->column_scales) {
        read_floats(p->column_scales, p->scale_dtype, expert * p->k, p->k, other);
        for (int64_t i = 0; i < p->k; i++) values[i] *= other[i];
    }
    float factor = 1 / sqrtf((float)p->rotation);
    for (float *block = values; block < values + p->k; block += p->rotation) {
        if (p->rotation == TILE) {
            hadamard_of_tile(block);
            continue;
        }
        const float *sums = hadamard(block, other, p->rotation);
        for (int64_t i = 0; i < p->rotation; i++) block[i] = sums[i] * factor;
    }
    write_floats(values, p->k, out, p->dtype, 0);
}

enum { HALVES = 2 * LANES }; /* 16-bit lanes in a vector */
typedef uint16_t vh __attribute__((vector_size(4 * LANES)));

static inline vh load_h(const void *from) {
    vh lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
}
static inline void store_h(void *to, vh lanes) { memcpy(to, &lanes, sizeof lanes); }
static inline vh splat_h(uint16_t value) { return (vh){0} + value; }

#include "trellis.h"
#include "viterbi.h"

static const Rotated rotated = {transform_input, round_for_trellis, multiply_trellis, sizeof(TrellisScratch), sweep_tile};
