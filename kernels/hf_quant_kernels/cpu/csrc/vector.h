/* The kernels, written once over the vector primitives that avx2.c, avx512.c and neon.c define. This file has what
 * gemv.h and gemm.h share: the scratch memory, the rounded input, and a tile's scales and zeros.
 *
 * Codes of up to 4 bits are multiplied as nibbles, and wider ones as bytes, starting from the checkpoint's layout.
 */
#include "scalar.h"

#define NOINLINE static __attribute__((noinline)) /* in one large function the compiler spills the loops' pointers */

enum {
    BYTES = 4 * LANES,
    TILE_ROWS = 2 * LANES,
    GEMV_ROWS = 4, /* weight rows that share each load of the input */
};

#include "rotated.h"
#include "steps.h"
#include "vector_fp8.h"

/* What a kernel's codes are by the time it multiplies them. FP4 codes are nibbles that go through a table. */
typedef enum { AS_BYTES, AS_NIBBLES, AS_FP4 } Codes;

typedef struct {
    int64_t groups;
    float *scales, *zeros, *offsets;    /* [TILE_ROWS, groups]; an offset is scale * zero */
    float *tile_scales, *tile_offsets;  /* [groups, TILE_ROWS] */
    int32_t *first_group, *lane_groups; /* for each vector of a row: its first group, and each lane's from there */
    uint8_t *widened;                   /* [TILE_ROWS, row] for widths other than 4 and 8 */
    uint8_t *last_rows;                 /* [GEMV_ROWS, row] */
    uint8_t *transposed;                /* [k / 4, TILE_ROWS, 4] bytes */
    size_t bytes;
} Scratch;

static inline int as_nibbles(const Problem *p) { return p->bits <= 4; }
/* Transposing a tile pays from GEMM_FROM inputs on. Codes of 2 and 3 bits are read in place if no tile will be transposed. Otherwise they
 * are first widened. */
static inline int may_transpose(const Problem *p) { return p->tokens >= GEMM_FROM; }
static inline int widens(const Problem *p) { return p->bits % 4 && (may_transpose(p) || p->bits < 2 || p->bits > 3); }
static inline int64_t wide_row_bytes(const Problem *p) { return as_nibbles(p) ? p->k / 2 : p->k; }

static inline void *take(Scratch *s, void *base, int64_t bytes) {
    void *start = (void *)((uintptr_t)base + s->bytes);
    s->bytes += (size_t)round_up(bytes + 4 * SLACK, 64);
    return start;
}

static inline Scratch lay_out(const Problem *p, void *base) {
    Scratch s = {.groups = p->k / p->group};
    int64_t grid = 4 * TILE_ROWS * s.groups;
    s.scales = take(&s, base, grid), s.zeros = take(&s, base, grid), s.offsets = take(&s, base, grid);
    s.tile_scales = take(&s, base, grid), s.tile_offsets = take(&s, base, grid);
    s.first_group = take(&s, base, p->k / LANES), s.lane_groups = take(&s, base, p->k);
    s.widened = take(&s, base, widens(p) ? TILE_ROWS * p->k : 0);
    s.last_rows = take(&s, base, GEMV_ROWS * p->k);
    s.transposed = take(&s, base, may_transpose(p) ? TILE_ROWS * round_up(p->k, 2 * BYTES) : 0);
    return s;
}

static size_t scratch_bytes(const Problem *p) { return is_fp8(p) ? fp8_scratch_bytes(p) : lay_out(p, NULL).bytes; }

static void prepare(const Problem *p, void *scratch) {
    if (is_fp8(p)) return;
    Scratch s = lay_out(p, scratch);
    /* Vectors overrun a row of scales into lanes that are then multiplied by 0, so those must be finite. */
    memset(s.scales, 0, (size_t)((char *)s.offsets - (char *)s.scales));
    if (is_fp4(p)) return;
    int64_t lanes_a_block = as_nibbles(p) ? BLOCK / 8 : BLOCK / 4, lanes_a_group = lanes_a_block * (p->group / BLOCK);
    int32_t group = 0;
    int64_t left = lanes_a_group;
    for (int64_t v = 0; v * BYTES < wide_row_bytes(p); v++) {
        s.first_group[v] = group;
        for (int64_t lane = 0; lane < LANES; lane += 4) { /* no block has fewer lanes */
            for (int64_t i = 0; i < 4; i++) s.lane_groups[v * LANES + lane + i] = group - s.first_group[v];
            if (!(left -= 4)) group++, left = lanes_a_group;
        }
    }
}

/* Where a block's values start. For nibbles, each vector of even values is followed by its vector of odd ones. */
static inline int64_t block_start(int64_t block, int nibbles) {
    enum { BLOCKS = 2 * BYTES / BLOCK };
    return nibbles ? block / BLOCKS * 2 * BYTES + block % BLOCKS * (BLOCK / 2) : block * BLOCK;
}

static void round_input(const Problem *p, const void *x, float static_scale, Input input) {
    if (is_fp8(p)) {
        float_input(p, x, static_scale, input);
        return;
    }
    float scale = p->rounds ? scheme_scale(p, x, 0, p->k, static_scale) : 0;
    int nibbles = as_nibbles(p);
    for (int64_t block = 0; block < p->k / BLOCK; block++) {
        int8_t values[BLOCK], *to = input.values + block_start(block, nibbles);
        round_block(p, x, block, scale, input, nibbles ? values : to);
        static const int first[] = {0, 1, 3, 6}, second[] = {4, 5, 7, 2}; /* as load_codes() gathers 3-bit codes */
        if (p->bits == 3 && !widens(p))
            UNROLL for (int i = 0; i < BLOCK / 2; i++) to[i] = values[i % 4 * 8 + first[i / 4]],
                                                       to[BYTES + i] = values[i % 4 * 8 + second[i / 4]];
        else if (nibbles)
            for (int i = 0; i < BLOCK / 2; i++) to[i] = values[2 * i], to[BYTES + i] = values[2 * i + 1];
    }
}

static inline vi load_up_to(const void *from, int64_t words) { return words >= LANES ? load_i(from) : load_first(from, (int)words); }

/* Four bits in each byte, as the integers that the kernels multiply. */
ALWAYS_INLINE vi fp4_as_integers(vi codes) {
    int32_t words[4];
    memcpy(words, FP4_CODES, sizeof words);
    return shuffle_bytes(repeat_four(words[0], words[1], words[2], words[3]), codes);
}

static inline void read_fp4_groups(const Problem *p, Tile tile, const Scratch *s) {
    const uint8_t *from = block_scales_of(p, tile);
    int64_t count = tile.rows * block_scale_count(p), done = 0;
    float *to = s->scales;
    /* The next tile's are fetched between the conversions. All at once, they would stall them. */
    for (; p->number == NUMBER_NVFP4 && done + 64 <= count; done += 64) {
        __builtin_prefetch(past_by(from, count + done));
        UNROLL for (int i = 0; i < 64; i += LANES) store_f(to + done + i, load_fp8(from + done + i) * (float)FP8_AS_HALF);
    }
    for (int64_t line = done; line < count; line += 64) __builtin_prefetch(past_by(from, count + line));
    read_block_scales(p, tile, done, to);
}

/* Starts to fetch the scales and zeros of the next tile's rows [first, first + rows). A whole tile's at once would stall. */
ALWAYS_INLINE void fetch_groups(const Problem *p, Tile tile, const Scratch *s, int64_t first, int64_t rows) {
    int64_t start = (tile.first + TILE_ROWS + first) * s->groups, count = rows * s->groups, size = dtype_size(p->scale_dtype);
    int64_t zero_bits = p->zero_kind == ZEROS_INT ? p->bits : p->zero_kind == ZEROS_FLOAT ? 8 * size : 0;
    for (int64_t line = 0; line < count * size; line += 64) __builtin_prefetch(past_by(tile.scales, start * size + line));
    for (int64_t line = 0; line < count * zero_bits / 8; line += 64) __builtin_prefetch(past_by(tile.zeros, start * zero_bits / 8 + line));
}

/* Converts a tile's scales, and its zeros if they are floats. */
static inline void read_groups(const Problem *p, Tile tile, const Scratch *s) {
    int64_t first = tile.first * s->groups, count = tile.rows * s->groups;
    read_floats(tile.scales, p->scale_dtype, first, count, s->scales);
    if (p->zero_kind == ZEROS_FLOAT) read_floats(tile.zeros, p->scale_dtype, first, count, s->zeros);
}

/* The integer zeros of up to four neighbouring rows, which start `shift` bits into a row of words. */
typedef struct {
    const uint32_t *words;
    int shift, straddles;
} Fields;

static inline Fields fields_of(const Problem *p, Tile tile, const Scratch *s, int64_t first, int64_t rows) {
    int64_t bit = (tile.first + first) * p->bits;
    return (Fields){past_by(tile.zeros, (bit >> 5) * s->groups * 4), (int)(bit & 31), (bit & 31) + rows * p->bits > 32};
}

ALWAYS_INLINE vi load_fields(Fields at, int64_t groups, int64_t g) {
    vi fields = shift_right(load_up_to(at.words + g, groups - g), at.shift);
    if (at.straddles) fields |= shift_left(load_up_to(at.words + groups + g, groups - g), 32 - at.shift);
    return fields;
}

ALWAYS_INLINE vf zeros_of(Zeros kind, int bits, vi fields, const float *floats) {
    if (kind == ZEROS_INT) return to_float(fields & splat_i((1 << bits) - 1));
    return kind == ZEROS_FLOAT ? load_f(floats) : splat_f((float)(1 << (bits - 1)));
}

/* Spreads codes to nibbles or bytes, 64 bits at a time. */
static void widen(const Problem *p, const uint8_t *from, int64_t rows, uint8_t *to) {
    int64_t step = as_nibbles(p) ? 2 * p->bits : p->bits, total = rows * row_bytes(p), done = 0;
    uint64_t places = ((1u << p->bits) - 1) * (as_nibbles(p) ? 0x1111111111111111u : 0x0101010101010101u);
    for (uint64_t stream; done + 8 <= total; done += step, to += 8) {
        memcpy(&stream, from + done, 8);
        stream = deposit_bits(stream, places);
        memcpy(to, &stream, 8);
    }
    for (uint64_t stream = 0; done < total; done += step, to += 8) {
        memcpy(&stream, from + done, (size_t)step);
        stream = deposit_bits(stream, places);
        memcpy(to, &stream, 8);
    }
}

typedef void Kernel(const Problem *, Tile, const uint8_t *codes, const Scratch *, const RowTask *, int64_t count);

#include "gemm.h"
#include "gemv.h"

static void multiply(const Problem *p, Tile all, const RowTask *pairs, int64_t count, void *scratch) {
    Scratch s = is_fp8(p) ? (Scratch){0} : lay_out(p, scratch);
    int transposes = count >= GEMM_FROM && may_transpose(p) && !is_shared(p->bits, count);
    Kernel *kernel = transposes ? gemm_for(p) : gemv_for(p, !widens(p) ? p->bits : as_nibbles(p) ? 4 : 8);
    for (int64_t start = 0; start < all.rows; start += TILE_ROWS) {
        Tile tile = part_of(all, start, TILE_ROWS);
        if (is_fp8(p)) {
            multiply_fp8(p, tile, pairs, count, scratch);
            continue;
        }
        const uint8_t *codes = tile.codes + tile.first * row_bytes(p);
        (is_fp4(p) ? read_fp4_groups : read_groups)(p, tile, &s);
        if (widens(p)) widen(p, codes, tile.rows, s.widened), codes = s.widened;
        kernel(p, tile, codes, &s, pairs, count);
    }
}
