/* A recorded run of tensor operations, as assembler.py writes it. */
#ifndef HFQ_PROGRAM_H
#define HFQ_PROGRAM_H

#include "problem.h"

/* One list makes the enum and the names that module.c gives to Python. */
// clang-format off
#define FOR_EACH_OP(X) \
    /* out = f(a) or f(a, b), element by element */ \
    X(COPY) X(ADD) X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(LARGER) X(SMALLER) X(RSQRT) X(TANH) X(ERF) X(SIGMOID) X(SILU) \
    /* along the last dimension; TOP has a second output, its int64 indices, and the count as a number */ \
    X(SUM) X(MEAN) X(SOFTMAX) X(TOP) \
    X(DENSE)  /* out [m, n] = a [m, k] @ b [n, k].T, with the shape (1, m, n, k) */ \
    X(PACKED) /* x, ids and input scales, then an output and a bias for each weight; see run_packed() */ \
    X(ATTEND) /* out, queries, new keys and new values, with the shape (batch, heads, key heads, key size) */
// clang-format on
#define ENUMERATOR(name) name,
typedef enum { FOR_EACH_OP(ENUMERATOR) } Op;

enum { DIMS = 4, MOST_HEAD_SIZE = 512, MOST_BASES = 32 };
enum { WIDEST = 16 }; /* floats in the widest vector */
enum { SPAN = 128 };  /* positions that one attention task reads */

/* It starts `offset` bytes into the memory `base` of the call. Strides count elements. */
typedef struct {
    int64_t base, offset, dtype, strides[DIMS];
} Operand;

/* Its operands follow it, and then its numbers. */
typedef struct {
    int64_t op, operands, numbers, shape[DIMS];
} Step;

typedef struct {
    char *start;
    Dtype dtype;
    int64_t strides[DIMS];
} View;

/* What ATTEND reads. It changes with each call. Keys and values are [batch, key heads, length, size]. */
typedef struct {
    View keys, values, mask; /* the mask is [batch, 1, 1, length], or has no start */
    int64_t length;
    int64_t empty; /* the position that the step's new key and value are yet to fill, or -1 */
    int boolean_mask;
} Past;

/* One attention step, shared among threads. Sizes are padded to whole vectors. */
typedef struct Attention {
    const Past *past;
    int64_t heads, key_heads, key_size, value_size, key_room, value_room, spans;
    float *queries; /* [batch, heads, key_room], scaled */
    float *parts;   /* [batch, heads, spans, value_room + 2]: weighted values, the top score, the sum of weights */
} Attention;

/* The steps that each instruction set compiles for itself. */
typedef struct Steps {
    void (*map)(Op, const int64_t *shape, const View *);
    void (*reduce)(Op, const int64_t *shape, const View *, int64_t count, float *row);
    void (*dense_row)(const int64_t *shape, const View *, const float *x, int64_t n, float *row);
    void (*attend_span)(const Attention *, int64_t batch, int64_t key_head, int64_t span, float *scores);
    void (*join_spans)(const Attention *, int64_t head, void *out, Dtype);
} Steps;

/* Runs the steps in words [0, count). Returns 0, or -1 when memory ran out. */
int hfq_run(const int64_t *words, int64_t count, char *const *bases, const Past *, const Isa *, int threads);

static inline char *element(const View *v, int64_t a, int64_t b, int64_t c, int64_t d) {
    return v->start + (a * v->strides[0] + b * v->strides[1] + c * v->strides[2] + d * v->strides[3]) * dtype_size(v->dtype);
}

#endif
