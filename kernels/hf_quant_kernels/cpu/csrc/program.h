/* A recorded run of tensor operations, as assembler.py writes it. */
#ifndef HFQ_PROGRAM_H
#define HFQ_PROGRAM_H

#include "problem.h"

/* One list makes the enum and the names that module.c gives to Python. */
// clang-format off
#define FOR_EACH_OP(X) \
    /* out = f(a) or f(a, b), element by element */ \
    X(COPY) X(ADD) X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(KEEP_WHERE) X(LARGER) X(SMALLER) \
    X(RSQRT) X(TANH) X(ERF) X(SIGMOID) X(SILU) \
    /* along the last dimension; TOP has a second output, its int64 indices, and the count as a number */ \
    X(SUM) X(MEAN) X(SOFTMAX) X(TOP) \
    /* out, a and indices; the numbers are the size and stride of the dimension that is indexed, in a or in out */ \
    X(TAKE) X(PUT) \
    X(DENSE)  /* out [m, n] = a [m, k] @ b [n, k].T, with the shape (1, m, n, k) */ \
    X(PACKED) /* x, ids and input scales, then an output and a bias for each weight; see run_packed() */ \
    X(ATTEND) /* out, queries, new keys, new values and sinks, with the shape (batch, heads, key heads, key size) */
// clang-format on
#define ENUMERATOR(name) name,
typedef enum { FOR_EACH_OP(ENUMERATOR) } Op;

enum { DIMS = 4, MOST_HEAD_SIZE = 512, MOST_BASES = 32, MOST_PASTS = 2 };
enum { WIDEST = 16 };    /* floats in the widest vector */
enum { DENSE_ROWS = 4 }; /* of a float weight, which one task takes */
enum { SPAN = 128 };     /* positions that one attention task reads */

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

/* What an ATTEND step reads. It changes with each call. */
typedef struct {
    View keys, values; /* [batch, key heads, length, size] */
    View mask, bias;   /* [batch, 1, tokens, length] and [batch, heads, tokens, length], or without a start */
    int64_t length;
    int64_t empty; /* the first position that the step's new keys and values are yet to fill, or -1 */
    /* In a paged cache, where each position is among the keys and values, and where each new token goes. Or both are NULL. */
    const int64_t *read_slots, *write_slots;
    float key_scale, value_scale; /* of E4M3 codes, whose elements are adjacent */
} Past;

/* The numbers of an ATTEND step. The scale and the soft cap are a float's bits. */
enum { WHICH_PAST, NEW_TOKENS, VALUE_SIZE, SCORE_SCALE, SCORE_CAP };

/* One attention step, shared among threads. A row is one token of one sequence. Sizes are padded to whole vectors. */
typedef struct Attention {
    const Past *past;
    int64_t tokens, heads, key_heads, key_size, value_size, key_room, value_room, spans;
    float cap;      /* scores become cap * tanh(score / cap), unless it is 0 */
    float *queries; /* [rows, heads, key_room], scaled */
    float *sinks;   /* [heads]: the score of a position without a value, which takes its share of the softmax */
    float *floors;  /* [rows]: positions whose mask is no higher are left out */
    float *parts;   /* [rows, heads, spans, value_room + 2]: weighted values, the top score, the sum of weights */
} Attention;

/* The steps that each instruction set compiles for itself. */
typedef struct Steps {
    void (*map)(Op, const int64_t *shape, const View *);
    void (*reduce)(Op, const int64_t *shape, const View *, int64_t count, float *row);
    void (*dense_rows)(const int64_t *shape, const View *, const float *x, int64_t first);
    void (*attend_span)(const Attention *, int64_t row, int64_t key_head, int64_t span, float *scores);
    void (*join_spans)(const Attention *, int64_t head, void *out, Dtype);
} Steps;

/* One program, and what it runs on. */
typedef struct {
    const int64_t *words, *end; /* its steps */
    char *bases[MOST_BASES];
    int64_t memory_bytes; /* to provide as base 1, if any */
    Past pasts[MOST_PASTS];
} Call;

/* Runs them one after another. Returns 0, or -1 when memory ran out. */
int hfq_run(Call *, int64_t count, const Isa *, int threads);

/* For hfq_run(), in attend.c. */
int hfq_attend(const Step *, const View *, const int64_t *numbers, const Past *pasts, const Steps *, int threads, Team *);

#define EACH_ROW(shape) \
    for (int64_t i = 0; i < (shape)[0]; i++) \
        for (int64_t j = 0; j < (shape)[1]; j++) \
            for (int64_t k = 0; k < (shape)[2]; k++)

static inline char *element(const View *v, int64_t a, int64_t b, int64_t c, int64_t d) {
    return v->start + (a * v->strides[0] + b * v->strides[1] + c * v->strides[2] + d * v->strides[3]) * dtype_size(v->dtype);
}

#endif
