/* What the driver (matmul.c) and the per-instruction-set code share. */
#ifndef HFQ_PROBLEM_H
#define HFQ_PROBLEM_H

#include <stddef.h>
#include <stdint.h>

#include "threads.h"

#if defined(__x86_64__)
#define HFQ_X86 1
#elif defined(__aarch64__) && (defined(__linux__) || defined(__ARM_FEATURE_DOTPROD))
#define HFQ_ARM 1
#endif

enum { BLOCK = 32 };                 /* activations that share one int8 scale */
enum { TILE = 64, STATE_BITS = 12 }; /* of a trellis, as trellis.py describes it */
enum { SLACK = 64 };                 /* spare elements after each buffer of ours, so that whole vectors may overrun its end */
/* Only a program's small steps take I64 and BOOL8, and only a cache's keys and values are E4M3. */
typedef enum { F32, F16, BF16, I64, BOOL8, E4M3 } Dtype;
/* With FP8, a row's last group may be short. With FP4, `scales` has one a row, and `zeros` holds the block scales.
 * A trellis has the tiles' scales there. */
typedef enum { NUMBER_INT, NUMBER_FP8, NUMBER_NVFP4, NUMBER_MXFP4, NUMBER_TRELLIS } Number;
enum { FP4_GROUP = BLOCK / 2 }; /* MXFP4 runs in these groups too, with each scale twice */
typedef enum { ZEROS_NONE, ZEROS_INT, ZEROS_FLOAT } Zeros;

/* out[t, s] = x[t] @ weight[ids[t, s]].T + bias. Without ids there is one slot and one matrix. */
typedef struct {
    const void *x, *codes, *scales, *zeros;
    const float *input_scales; /* static activations: one for each matrix, and then there is one slot */
    const int32_t *order;      /* this and the next transform the inputs. Each matrix has its own, and then there is one slot. */
    const void *column_scales;
    const void *bias;
    const int64_t *ids;
    void *out;
    int64_t tokens, slots, experts, n, k, bits, group, rotation;
    Zeros zero_kind;
    Number number;
    int rounds; /* the scheme rounds activations itself: with one scale a group, not one a block */
    Dtype dtype, scale_dtype;
} Problem;

/* The words by which Python describes a weight, as `native.describe` writes them. */
enum {
    CODES,
    SCALES,
    ZEROS,
    ORDER,
    COLUMN_SCALES,
    N,
    ZERO_KIND,
    SCALE_DTYPE,
    EXPERTS,
    K,
    BITS,
    GROUP,
    NUMBER,
    ROUNDS,
    ROTATION,
    WEIGHT_WORDS
};

static inline int has_block_scales(int64_t number) { return number == NUMBER_NVFP4 || number == NUMBER_MXFP4; }

static inline Problem problem_for(const int64_t *w) {
    return (Problem){.codes = (void *)(uintptr_t)w[CODES],
                     .scales = (void *)(uintptr_t)w[SCALES],
                     .zeros = (void *)(uintptr_t)w[ZEROS],
                     .order = (void *)(uintptr_t)w[ORDER],
                     .column_scales = (void *)(uintptr_t)w[COLUMN_SCALES],
                     .experts = w[EXPERTS],
                     .n = w[N],
                     .k = w[K],
                     .bits = w[BITS],
                     .group = has_block_scales(w[NUMBER]) ? FP4_GROUP : w[GROUP],
                     .rotation = w[ROTATION],
                     .rounds = w[ROUNDS] != 0,
                     .zero_kind = (Zeros)w[ZERO_KIND],
                     .number = (Number)w[NUMBER],
                     .scale_dtype = (Dtype)w[SCALE_DTYPE]};
}

/* One input row, rounded. Each buffer is zero past its end. */
typedef struct {
    int8_t *values; /* [k], in the order that the instruction set wants; floats for FP8 weights, and int16 for a trellis */
    float *scales;  /* [k / BLOCK] */
    float *sums;    /* [k / group]: each group's sum, which its zero point multiplies */
} Input;

/* An input row and the output row that it feeds. */
typedef struct {
    Input input;
    void *out;
} RowTask;

/* Some rows of one weight matrix. */
typedef struct {
    const uint8_t *codes;
    const void *scales, *zeros; /* these three point at the matrix's first row */
    int64_t first, rows;
} Tile;

typedef struct {
    const char *name;
    int (*supported)(void);
    int64_t tile_rows; /* multiply() takes any number of rows, and is fastest on multiples of this */
    void (*round_input)(const Problem *, const void *x, float static_scale, Input);
    /* Both get a thread's own scratch_bytes() bytes, aligned to 64. prepare() runs once, before any tile. */
    size_t (*scratch_bytes)(const Problem *);
    void (*prepare)(const Problem *, void *scratch);
    void (*multiply)(const Problem *, Tile, const RowTask *, int64_t count, void *scratch);
    const struct Steps *steps;
    const struct Rotated *rotated;
} Isa;

/* What each instruction set compiles for layers that transform their inputs. */
struct TileSweep;
typedef struct Rotated {
    /* Writes what a matrix sees of the row `x`, in its dtype. `spare` has room for 2 * k floats. */
    void (*transform_input)(const Problem *, const void *x, int64_t expert, float *spare, void *out);
    void (*round_for_trellis)(const Problem *, const void *x, Input);
    void (*multiply_trellis)(const Problem *, Tile, const RowTask *, int64_t count, void *scratch); /* whole tiles */
    size_t trellis_scratch_bytes;
    void (*sweep_tile)(const struct TileSweep *, int64_t tile, uint16_t *costs);
} Rotated;

extern const Isa hfq_portable, hfq_avx2, hfq_avx512_vnni, hfq_neon_dot;
const Isa *hfq_avx512_bf16(void); /* a copy of hfq_avx512_vnni, with a few parts of its own */

/* Fills `isas` with those that this processor runs, fastest first, and returns how many. */
enum { MOST_ISAS = 4 };
int hfq_supported_isas(const Isa **isas);

/* Solves `count` problems that differ only in their weights' rows, zeros and biases, and in their outputs. They share
 * one transform and rounding of the input, if theirs are the same. Returns 0, or -1 when memory ran out. */
enum { MOST_JOINED = 4 };
int hfq_matmul(const Problem *, int count, const Isa *, int threads, Team *);

/* Prefetches one more piece, number `turn`, of the weights that `thread` will start on in that call. Returns 0 if there is none. */
int hfq_fetch_weights(const Problem *, int count, const Isa *, int threads, int thread, int64_t turn);

/* Where the codes that a few inputs meet are fetched to. It changes no result, and another thread may set it at any time. */
typedef enum { PREFETCH_L1, PREFETCH_L2, PREFETCH_ONCE, PREFETCH_HINTS } Prefetch;
extern int hfq_prefetch;
static inline Prefetch current_prefetch(void) { return (Prefetch)__atomic_load_n(&hfq_prefetch, __ATOMIC_RELAXED); }
/* The hint that was measured to be best on this kind of processor, or -1. */
int hfq_known_prefetch(void);

static inline int64_t dtype_size(Dtype dtype) { return dtype == F32 ? 4 : dtype == I64 ? 8 : dtype >= BOOL8 ? 1 : 2; }
static inline int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int is_fp8(const Problem *p) { return p->number == NUMBER_FP8; }
static inline int is_fp4(const Problem *p) { return has_block_scales(p->number); }
static inline int is_trellis(const Problem *p) { return p->number == NUMBER_TRELLIS; }
static inline int transforms_inputs(const Problem *p) { return p->order || p->rotation; }
static inline int64_t block_scale_count(const Problem *p) { return p->k / (p->number == NUMBER_MXFP4 ? BLOCK : FP4_GROUP); }
static inline int64_t group_count(const Problem *p) { return (p->k + p->group - 1) / p->group; }
static inline int64_t row_bytes(const Problem *p) { return p->k * p->bits / 8; }

static inline Tile part_of(Tile tile, int64_t start, int64_t rows) {
    return (Tile){tile.codes, tile.scales, tile.zeros, tile.first + start, smaller(rows, tile.rows - start)};
}

/* Windows has no aligned_alloc, so memory is asked for with 64 bytes to spare. */
static inline char *on_cache_line(void *memory) { return (char *)memory + (64 - (uintptr_t)memory % 64); }

/* For prefetching, which may name an address past the end of a tensor. */
static inline const void *past_by(const void *start, int64_t bytes) { return (const void *)((uintptr_t)start + (uintptr_t)bytes); }

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#endif
