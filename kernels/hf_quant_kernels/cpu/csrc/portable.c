/* The code for any processor. */
#include "scalar.h"

enum { TILE_ROWS = 16, LANES = 4 };
typedef float vf __attribute__((vector_size(4 * LANES)));

static inline vf splat_f(float value) { return (vf){value, value, value, value}; }
static inline vf load_f(const float *from) { return (vf){from[0], from[1], from[2], from[3]}; }
static inline vf load_fp8(const uint8_t *from) {
    vf values;
    for (int i = 0; i < LANES; i++) values[i] = from_half(fp8_as_half(from[i]));
    return values;
}
static inline void store_f(float *to, vf v) { memcpy(to, &v, sizeof v); }
static inline vf fmadd(vf a, vf b, vf c) { return a * b + c; }
static inline float sum_lanes(vf v) { return (v[0] + v[1]) + (v[2] + v[3]); }
static inline void sum_four(const vf *v, float *to) {
    for (int i = 0; i < 4; i++) to[i] = sum_lanes(v[i]);
}

/* On 16-bit lanes, for the trellis. */
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_halves __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));

#define EACH_HALF(type, result) \
    type out; \
    for (int i = 0; i < 2 * LANES; i++) out[i] = result; \
    return (vi)out

static inline vf to_float(vi v) { return __builtin_convertvector(v, vf); }
static inline vi high_product(vi a, vi b) { EACH_HALF(halves, (uint16_t)((uint32_t)((halves)a)[i] * ((halves)b)[i] >> 16)); }
static inline vi sum_bytes(vi v) { return (vi)(((halves)v >> 8) + ((halves)v & 255)); }
static inline vi add_products(vi sum, vi a, vi b) {
    signed_halves x = (signed_halves)a, y = (signed_halves)b;
    for (int i = 0; i < LANES; i++) sum[i] += x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1];
    return sum;
}
static inline vi saturated_difference(vi a, vi b) { EACH_HALF(signed_halves, saturated(((signed_halves)a)[i] - ((signed_halves)b)[i])); }
static inline vi rounded_square(vi v) { EACH_HALF(halves, (uint16_t)((((signed_halves)v)[i] * ((signed_halves)v)[i] + (1 << 14)) >> 15)); }
static inline vi lesser(vi a, vi b) { EACH_HALF(halves, ((halves)a)[i] < ((halves)b)[i] ? ((halves)a)[i] : ((halves)b)[i]); }
/* The places come in pairs. */
static inline vi pick_bytes(const void *sixteen, vi places) {
    EACH_HALF(halves, ((const uint16_t *)sixteen)[(((halves)places)[i] & 15) / 2]);
}

#include "rotated.h"
#include "steps.h"

static int supported(void) { return 1; }

static void round_input(const Problem *p, const void *x, float static_scale, Input input) {
    if (is_fp8(p)) {
        float_input(p, x, static_scale, input);
        return;
    }
    float scale = p->rounds ? scheme_scale(p, x, 0, p->k, static_scale) : 0;
    for (int64_t block = 0; block < p->k / BLOCK; block++) round_block(p, x, block, scale, input, input.values + block * BLOCK);
}

static size_t scratch_bytes(const Problem *p) { return (size_t)TILE_ROWS * (size_t)(is_fp8(p) ? 4 * p->k : p->k + 8 * group_count(p)); }

static void prepare(const Problem *p, void *scratch) { (void)p, (void)scratch; }

static void unpack_row(const uint8_t *restrict packed, int64_t k, int bits, uint8_t *restrict codes) {
    if (bits == 8) {
        memcpy(codes, packed, (size_t)k);
    } else if (bits == 4) {
        for (int64_t i = 0; i < k / 2; i++) codes[2 * i] = packed[i] & 15, codes[2 * i + 1] = packed[i] >> 4;
    } else {
        for (int64_t i = 0; i < k; i += 8, packed += bits) {
            uint64_t stream = 0;
            for (int byte = 0; byte < bits; byte++) stream |= (uint64_t)packed[byte] << 8 * byte;
            for (int j = 0; j < 8; j++) codes[i + j] = (uint8_t)(stream >> j * bits & ((1u << bits) - 1));
        }
    }
}

static void read_zeros(const Problem *p, Tile tile, int64_t row, int64_t groups, float *zeros) {
    if (p->zero_kind == ZEROS_FLOAT) {
        read_floats(tile.zeros, p->scale_dtype, row * groups, groups, zeros);
        return;
    }
    const uint32_t *words = tile.zeros;
    int64_t start = row * p->bits, low = start / 32 * groups, high = (start + p->bits - 1) / 32 * groups;
    for (int64_t g = 0; g < groups; g++) {
        if (p->zero_kind == ZEROS_NONE)
            zeros[g] = (float)(1 << (p->bits - 1));
        else
            zeros[g] = (float)((words[low + g] | (uint64_t)words[high + g] << 32) >> start % 32 & ((1u << p->bits) - 1));
    }
}

static void multiply_fp8(const Problem *p, Tile tile, const RowTask *pairs, int64_t count, float *dense) {
    for (int64_t r = 0; r < tile.rows; r++)
        for (int64_t g = 0; g < group_count(p); g++) {
            float scale;
            read_floats(tile.scales, p->scale_dtype, (tile.first + r) * group_count(p) + g, 1, &scale);
            for (int64_t i = g * p->group; i < smaller((g + 1) * p->group, p->k); i++)
                dense[r * p->k + i] = from_half(fp8_as_half(tile.codes[(tile.first + r) * p->k + i])) * FP8_AS_HALF * scale;
        }
    for (const RowTask *pair = pairs; pair < pairs + count; pair++) {
        const float *x = (const float *)pair->input.values;
        float sums[TILE_ROWS] = {0};
        for (int64_t r = 0; r < tile.rows; r++) {
            float lanes[BLOCK] = {0};
            for (int64_t i = 0; i < p->k; i += BLOCK)
                for (int j = 0; j < BLOCK; j++) lanes[j] += dense[r * p->k + i + j] * x[i + j];
            for (int j = 0; j < BLOCK; j++) sums[r] += lanes[j];
        }
        finish(p, tile, sums, pair->out);
    }
}

static void multiply_fp4(const Problem *p, Tile tile, const RowTask *pairs, int64_t count, float *scales) {
    int64_t groups = group_count(p);
    int8_t *halves = (int8_t *)(scales + TILE_ROWS * groups);
    const uint8_t *codes = tile.codes + tile.first * row_bytes(p);
    read_block_scales(p, tile, 0, scales);
    for (int64_t i = 0; i < tile.rows * p->k; i++) halves[i] = (int8_t)(FP4_CODES[codes[i / 2] >> i % 2 * 4 & 15] - FP4_ZERO);
    for (const RowTask *pair = pairs; pair < pairs + count; pair++) {
        float sums[TILE_ROWS] = {0};
        for (int64_t r = 0; r < tile.rows; r++)
            for (int64_t g = 0; g < groups; g++) {
                int32_t dot = 0;
                for (int64_t i = g * FP4_GROUP; i < (g + 1) * FP4_GROUP; i++) dot += halves[r * p->k + i] * pair->input.values[i];
                sums[r] += (float)dot * pair->input.scales[g / 2] * scales[r * groups + g];
            }
        finish(p, tile, sums, pair->out);
    }
}

static void multiply_tile(const Problem *p, Tile tile, const RowTask *pairs, int64_t count, void *scratch) {
    if (p->number != NUMBER_INT) {
        (is_fp8(p) ? multiply_fp8 : multiply_fp4)(p, tile, pairs, count, scratch);
        return;
    }
    int64_t groups = p->k / p->group, blocks = p->group / BLOCK;
    float *scales = scratch, *zeros = scales + TILE_ROWS * groups;
    uint8_t *codes = (uint8_t *)(zeros + TILE_ROWS * groups);
    read_floats(tile.scales, p->scale_dtype, tile.first * groups, tile.rows * groups, scales);
    for (int64_t r = 0; r < tile.rows; r++) {
        unpack_row(tile.codes + (tile.first + r) * row_bytes(p), p->k, (int)p->bits, codes + r * p->k);
        read_zeros(p, tile, tile.first + r, groups, zeros + r * groups);
    }
    for (const RowTask *pair = pairs; pair < pairs + count; pair++) {
        float sums[TILE_ROWS] = {0};
        for (int64_t r = 0; r < tile.rows; r++) {
            for (int64_t g = 0; g < groups; g++) {
                float sum = -zeros[r * groups + g] * pair->input.sums[g];
                for (int64_t block = g * blocks; block < (g + 1) * blocks; block++) {
                    const uint8_t *w = codes + r * p->k + block * BLOCK;
                    const int8_t *x = pair->input.values + block * BLOCK;
                    int32_t dot = 0;
                    for (int i = 0; i < BLOCK; i++) dot += w[i] * x[i];
                    sum += (float)dot * pair->input.scales[block];
                }
                sums[r] += sum * scales[r * groups + g];
            }
        }
        finish(p, tile, sums, pair->out);
    }
}

static void multiply(const Problem *p, Tile all, const RowTask *pairs, int64_t count, void *scratch) {
    for (int64_t start = 0; start < all.rows; start += TILE_ROWS) multiply_tile(p, part_of(all, start, TILE_ROWS), pairs, count, scratch);
}

const Isa hfq_portable = {"portable", supported, TILE_ROWS, round_input, scratch_bytes, prepare, multiply, &steps, &rotated};
