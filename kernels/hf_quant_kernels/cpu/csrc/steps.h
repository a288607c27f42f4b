/* The small operations of a recorded program, over each instruction set's float vectors. They compute in float32 and
 * round to the output's dtype, as torch does. */
#include "program.h"

typedef int32_t vs __attribute__((vector_size(4 * LANES)));

ALWAYS_INLINE void fetch(const void *line, Prefetch hint) {
    if (hint == PREFETCH_L2)
        __builtin_prefetch(line, 0, 2);
    else if (hint == PREFETCH_ONCE)
        __builtin_prefetch(line, 0, 0);
    else
        __builtin_prefetch(line);
}

static inline vf choose(vs where, vf yes, vf no) { return (vf)((where & (vs)yes) | (~where & (vs)no)); }
/* A NaN on either side stays. */
static inline vf larger(vf a, vf b) { return choose((a > b) | (a != a), a, b); }

/* To 2e-7 for arguments up to 88, which stands in for any larger one. */
static inline vf exponential(vf x) {
    vf within = choose(x > 88.0f, splat_f(88), x), shifted = fmadd(within, splat_f(0x1.715476p0f), splat_f(0x1.8p23f));
    vf power = shifted - 0x1.8p23f, rest = within - power * 0x1.62e4p-1f - power * 0x1.7f7d1cp-20f, sum = splat_f(1 / 720.0f);
    static const float terms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    for (int i = 0; i < 6; i++) sum = fmadd(sum, rest, splat_f(terms[i]));
    return choose(x < -87.0f, splat_f(0), sum * (vf)((((vs)shifted + 127) & 255) << 23));
}

static inline vf sigmoid(vf x) { return 1.0f / (1.0f + exponential(-x)); }
static inline vf hyperbolic_tangent(vf x) { return 2.0f * sigmoid(x + x) - 1.0f; }

/* Formula 7.1.26 of Abramowitz and Stegun, which is right to 2e-7. */
static inline vf error_function(vf x) {
    vf t = 1.0f / (1.0f + 0.3275911f * larger(x, -x)), sum = splat_f(0);
    static const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    for (int i = 0; i < 5; i++) sum = (sum + terms[i]) * t;
    vf size = 1.0f - sum * exponential(-x * x);
    return choose(x < 0.0f, -size, size);
}

/* Reads `count` values that are `stride` apart, and fills the last vector with `padding`. */
static inline void gather(const char *from, Dtype dtype, int64_t stride, int64_t count, float padding, float *to) {
    if (count % LANES) store_f(to + count / LANES * LANES, splat_f(padding));
    if (dtype == I64) {
        for (int64_t i = 0; i < count; i++) to[i] = (float)((const int64_t *)from)[i * stride];
    } else if (dtype == BOOL8) {
        for (int64_t i = 0; i < count; i++) to[i] = from[i * stride] != 0;
    } else if (stride == 1) {
        read_floats(from, dtype, 0, count, to);
    } else if (stride == 0) {
        float value;
        read_floats(from, dtype, 0, 1, &value);
        for (int64_t i = 0; i < count; i++) to[i] = value;
    } else {
        for (int64_t i = 0; i < count; i++) read_floats(from, dtype, i * stride, 1, to + i);
    }
}

static inline void scatter(const float *from, int64_t count, char *to, Dtype dtype, int64_t stride) {
    if (dtype == I64)
        for (int64_t i = 0; i < count; i++) ((int64_t *)to)[i * stride] = (int64_t)from[i];
    else if (dtype == BOOL8)
        for (int64_t i = 0; i < count; i++) to[i * stride] = from[i] != 0;
    else if (stride == 1)
        write_floats(from, count, to, dtype, 0);
    else
        for (int64_t i = 0; i < count; i++) write_floats(from + i, 1, to, dtype, i * stride);
}

static inline void apply(Op op, int64_t count, float *first, const float *second) {
#define CASE(name, result) \
    case name: \
        for (int64_t at = 0; at < count; at += LANES) { \
            vf a = load_f(first + at), b = load_f(second + at); \
            (void)b, store_f(first + at, result); \
        } \
        break;
    switch (op) {
        CASE(ADD, a + b)
        CASE(SUBTRACT, a - b)
        CASE(MULTIPLY, a * b)
        CASE(DIVIDE, a / b)
        CASE(KEEP_WHERE, choose(b != 0.0f, a, splat_f(0)))
        CASE(LARGER, larger(a, b))
        CASE(SMALLER, -larger(-a, -b))
        CASE(TANH, hyperbolic_tangent(a))
        CASE(ERF, error_function(a))
        CASE(SIGMOID, sigmoid(a))
        CASE(SILU, a / (1.0f + exponential(-a)))
    case RSQRT:
        for (int64_t at = 0; at < count; at++) first[at] = 1 / sqrtf(first[at]);
        break;
    default:
        break;
    }
#undef CASE
}

enum { CHUNK = 256 }; /* elements that are held as floats at once */

static void map(Op op, const int64_t *shape, const View *v) {
    float values[2][CHUNK] __attribute__((aligned(64)));
    int inputs = op >= ADD && op <= SMALLER ? 2 : 1;
    EACH_ROW (shape)
        for (int64_t start = 0; start < shape[3]; start += CHUNK) {
            int64_t count = smaller(CHUNK, shape[3] - start);
            for (int n = 0; n < inputs; n++)
                gather(element(&v[1 + n], i, j, k, start), v[1 + n].dtype, v[1 + n].strides[3], count, 1, values[n]);
            apply(op, count, values[0], values[inputs - 1]);
            scatter(values[0], count, element(&v[0], i, j, k, start), v[0].dtype, v[0].strides[3]);
        }
}

static inline float total_of(const float *row, int64_t count) {
    vf sums = splat_f(0);
    for (int64_t at = 0; at < count; at += LANES) sums += load_f(row + at);
    return sum_lanes(sums);
}

/* Replaces each score by exp(score - top), and returns the top. The padding must be -inf. */
static inline float to_weights(float *scores, int64_t count) {
    vf tops = splat_f(-INFINITY);
    for (int64_t at = 0; at < count; at += LANES) tops = larger(tops, load_f(scores + at));
    float top = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t at = 0; at < count; at += LANES) store_f(scores + at, exponential(load_f(scores + at) - top));
    return top;
}

/* The `count` largest, in order. Of equal values the first wins, and a NaN is above all. */
static inline void top_of(const float *row, int64_t length, int64_t count, int64_t *chosen) {
    for (int64_t at = 0, held = 0; at < length; at++) {
        int64_t place = held;
        while (place && (row[at] > row[chosen[place - 1]] || row[at] != row[at])) place--;
        if (place == count) continue;
        held += held < count;
        memmove(chosen + place + 1, chosen + place, (size_t)(held - 1 - place) * sizeof *chosen);
        chosen[place] = at;
    }
}

/* For a sum across rows, such as a token's experts: neighbouring sums are added together. */
static void sum_rows(const int64_t *shape, const View *v) {
    float sums[CHUNK] __attribute__((aligned(64))), row[CHUNK] __attribute__((aligned(64)));
    for (int64_t i = 0; i < shape[0]; i++)
        for (int64_t j = 0; j < shape[1]; j++)
            for (int64_t start = 0; start < shape[2]; start += CHUNK) {
                int64_t count = smaller(CHUNK, shape[2] - start);
                memset(sums, 0, sizeof sums);
                for (int64_t at = 0; at < shape[3]; at++) {
                    gather(element(&v[1], i, j, start, at), v[1].dtype, 1, count, 0, row);
                    apply(ADD, count, sums, row);
                }
                scatter(sums, count, element(&v[0], i, j, start, 0), v[0].dtype, v[0].strides[2]);
            }
}

static void reduce(Op op, const int64_t *shape, const View *v, int64_t count, float *row) {
    if (op == SUM && v[1].strides[2] == 1 && v[1].strides[3] != 1) {
        sum_rows(shape, v);
        return;
    }
    int64_t length = shape[3], *chosen = op == TOP ? (int64_t *)v[2].start : NULL;
    EACH_ROW (shape) {
        char *out = element(&v[0], i, j, k, 0);
        gather(element(&v[1], i, j, k, 0), v[1].dtype, v[1].strides[3], length, op == SOFTMAX ? -INFINITY : 0, row);
        if (op == TOP) {
            top_of(row, length, count, chosen);
            for (int64_t n = 0; n < count; n++) write_floats(row + *chosen++, 1, out, v[0].dtype, n * v[0].strides[3]);
        } else if (op == SOFTMAX) {
            to_weights(row, length);
            float total = total_of(row, length);
            for (int64_t at = 0; at < length; at += LANES) store_f(row + at, load_f(row + at) / total);
            scatter(row, length, out, v[0].dtype, v[0].strides[3]);
        } else {
            write_floats(&(float){total_of(row, length) / (op == MEAN ? (float)length : 1)}, 1, out, v[0].dtype, 0);
        }
    }
}

#include "attention.h"
#include "dense.h"

static const Steps steps = {map, reduce, dense_rows, attend_span, join_spans};
