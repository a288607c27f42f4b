/* The kernels, written once over the vector primitives that avx2.c, avx512.c and neon.c define.
 *
 * Codes of up to 4 bits are multiplied as nibbles, and wider ones as bytes. Both kernels start from the checkpoint's
 * layout: the GEMV reads it in place, and the GEMM transposes one tile at a time into the cache.
 */
#include "scalar.h"

#define SPECIALIZED static inline __attribute__((always_inline))

enum {
    BYTES = 4 * LANES,
    TILE_ROWS = 2 * LANES,
    GEMV_ROWS = 4,     /* weight rows that share each load of the input */
    GEMM_FROM = 5,     /* inputs from which transposing a tile pays */
};

#include "steps.h"
#include "vector_fp8.h"

typedef struct {
    float *scales, *offsets;               /* [TILE_ROWS, groups]; an offset is scale * zero */
    float *tile_scales, *tile_offsets;     /* [groups, TILE_ROWS] */
    int32_t *first_group, *lane_groups;    /* for each vector of a row: its first group, and each lane's from there */
    uint8_t *widened;                      /* [TILE_ROWS, row] for widths other than 4 and 8 */
    uint8_t *transposed;                   /* [k / 4, TILE_ROWS, 4] bytes */
    size_t bytes;
} Scratch;

static inline int as_nibbles(const Problem *p) { return p->bits <= 4; }
static inline int64_t wide_row_bytes(const Problem *p) { return as_nibbles(p) ? p->k / 2 : p->k; }

static inline void *take(Scratch *s, void *base, int64_t bytes) {
    void *start = (void *)((uintptr_t)base + s->bytes);
    s->bytes += (size_t)round_up(bytes + 4 * SLACK, 64);
    return start;
}

static inline Scratch lay_out(const Problem *p, void *base) {
    Scratch s = {0};
    int64_t grid = 4 * TILE_ROWS * (p->k / p->group);
    s.scales = take(&s, base, grid), s.offsets = take(&s, base, grid);
    s.tile_scales = take(&s, base, grid), s.tile_offsets = take(&s, base, grid);
    s.first_group = take(&s, base, p->k / LANES), s.lane_groups = take(&s, base, p->k);
    s.widened = take(&s, base, p->bits % 4 ? TILE_ROWS * p->k : 0);
    s.transposed = take(&s, base, p->tokens * p->slots >= GEMM_FROM ? TILE_ROWS * round_up(p->k, 2 * BYTES) : 0);
    return s;
}

static size_t scratch_bytes(const Problem *p) { return p->fp8 ? fp8_scratch_bytes(p) : lay_out(p, NULL).bytes; }

static void prepare(const Problem *p, void *scratch) {
    if (p->fp8) return;
    Scratch s = lay_out(p, scratch);
    /* Vectors overrun a row of scales into lanes that are then multiplied by 0, so those must be finite. */
    memset(s.scales, 0, (size_t)((char *)s.tile_scales - (char *)s.scales));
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
    if (p->fp8) {
        float_input(p, x, static_scale, input);
        return;
    }
    float scale = p->rounds ? scheme_scale(p, x, 0, p->k, static_scale) : 0;
    int nibbles = as_nibbles(p);
    for (int64_t block = 0; block < p->k / BLOCK; block++) {
        int8_t values[BLOCK], *to = input.values + block_start(block, nibbles);
        round_block(p, x, block, scale, input, nibbles ? values : to);
        if (nibbles)
            for (int i = 0; i < BLOCK / 2; i++) to[i] = values[2 * i], to[BYTES + i] = values[2 * i + 1];
    }
}

static inline vi load_up_to(const void *from, int64_t words) {
    return words >= LANES ? load_i(from) : load_first(from, (int)words);
}

static void read_groups(const Problem *p, Tile tile, const Scratch *s) {
    int64_t groups = p->k / p->group, count = tile.rows * groups;
    float *restrict scales = s->scales, *restrict offsets = s->offsets;
    read_floats(tile.scales, p->scale_dtype, tile.first * groups, count, scales);
    if (p->zero_kind == ZEROS_NONE) {
        for (int64_t i = 0; i < count; i++) offsets[i] = scales[i] * (float)(1 << (p->bits - 1));
    } else if (p->zero_kind == ZEROS_FLOAT) {
        read_floats(tile.zeros, p->scale_dtype, tile.first * groups, count, offsets);
        for (int64_t i = 0; i < count; i++) offsets[i] *= scales[i];
    } else {
        vi mask = splat_i((1 << p->bits) - 1);
        for (int64_t r = 0; r < tile.rows; r++) {
            int64_t start = (tile.first + r) * p->bits;
            int shift = (int)(start & 31);
            const uint32_t *words = (const uint32_t *)tile.zeros + (start >> 5) * groups;
            for (int64_t g = 0; g < groups; g += LANES) {
                vi zeros = shift_right(load_up_to(words + g, groups - g), shift);
                if (shift + p->bits > 32) zeros |= shift_left(load_up_to(words + groups + g, groups - g), 32 - shift);
                store_f(offsets + r * groups + g, to_float(zeros & mask) * load_f(scales + r * groups + g));
            }
        }
    }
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

static inline vi low_nibbles(vi codes) { return codes & splat_i(0x0f0f0f0f); }
static inline vi high_nibbles(vi codes) { return shift_right(codes, 4) & splat_i(0x0f0f0f0f); }

typedef uint32_t vu __attribute__((vector_size(BYTES)));

/* Vector `v` of a row, of which `words` words exist, as nibbles or bytes. Narrower codes are spread on the way. */
SPECIALIZED vi load_codes(const uint8_t *row, int64_t v, int64_t words, int bits) {
    if (bits >= 4) return load_up_to(row + v * BYTES, words);
    vf stream = (vf)load_first(row + v * LANES * bits, (int)words * bits / 4);
    vu start = (vu)lane_numbers() * (uint32_t)(8 * bits), codes = (vu)pick(stream, (vi)(start >> 5)) >> (start & 31);
    if (bits == 3) codes |= (vu)pick(stream, (vi)((start + 23) >> 5)) << (-start & 31);
    /* Each lane's eight codes part into halves, then quarters, then single nibbles. */
    uint32_t four = (1u << 4 * bits) - 1, two = ((1u << 2 * bits) - 1) * 0x10001, one = ((1u << bits) - 1) * 0x1010101;
    codes = (codes & four) | (codes << (16 - 4 * bits) & four << 16);
    codes = (codes & two) | (codes << (8 - 2 * bits) & two << 8);
    return (vi)((codes & one) | (codes << (4 - bits) & one << 4));
}

/* Adds vector `v` of each row, of which `words` words exist, times the input. */
SPECIALIZED void gemv_step(const uint8_t *const *rows, const float *const *scales, const Scratch *s, Input input,
                           const uint8_t *ahead, int64_t v, int64_t words, int bits, vf *sums) {
    int nibbles = bits <= 4, step = GEMV_ROWS * (bits < 4 ? LANES * bits : BYTES);
    UNROLL for (int line = 0; line < step; line += 64) __builtin_prefetch(past_by(ahead, v * step + line));
    const int8_t *x = input.values + v * (nibbles ? 2 * BYTES : BYTES);
    vi lane_groups = load_i(s->lane_groups + v * LANES);
    vf input_scales = pick(load_f(input.scales + v * (nibbles ? 2 * BYTES : BYTES) / BLOCK),
                           shift_right(lane_numbers(), nibbles ? 2 : 3));
    UNROLL for (int r = 0; r < GEMV_ROWS; r++) {
        vi codes = load_codes(rows[r], v, words, bits), dot = splat_i(0);
        if (nibbles)
            dot = nibble_total(add_nibbles(add_nibbles(dot, low_nibbles(codes), load_i(x)), high_nibbles(codes),
                                           load_i(x + BYTES)));
        else
            dot = add_bytes(dot, codes, load_i(x));
        sums[r] = fmadd(to_float(dot), pick(load_f(scales[r] + s->first_group[v]), lane_groups) * input_scales, sums[r]);
    }
}

SPECIALIZED void gemv(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *s, const Pair *pair, int bits) {
    int64_t groups = p->k / p->group, length = wide_row_bytes(p), stride = p->k * bits / 8;
    float totals[TILE_ROWS];
    for (int64_t first = 0; first < tile.rows; first += GEMV_ROWS) {
        const uint8_t *rows[GEMV_ROWS];
        const float *scales[GEMV_ROWS];
        vf sums[GEMV_ROWS];
        UNROLL for (int r = 0; r < GEMV_ROWS; r++) {
            int64_t row = smaller(first + r, tile.rows - 1); /* a short tile repeats its last row */
            rows[r] = codes + row * stride, scales[r] = s->scales + row * groups, sums[r] = splat_f(0);
            for (int64_t g = 0; g < groups; g += LANES)
                sums[r] = fmadd(-load_f(s->offsets + row * groups + g), load_f(pair->input.sums + g), sums[r]);
        }
        /* The hardware alone does not follow GEMV_ROWS short streams, so the next rows are fetched by hand. */
        const uint8_t *ahead = past_by(rows[0], GEMV_ROWS * stride);
        int64_t grid_bytes = groups * dtype_size(p->scale_dtype), next = tile.first + TILE_ROWS + first;
        for (int64_t line = 0; line < GEMV_ROWS * grid_bytes; line += 64) __builtin_prefetch(past_by(tile.scales, next * grid_bytes + line));
        for (int64_t line = 0; p->zero_kind == ZEROS_INT && line < groups * 4; line += 64)
            __builtin_prefetch(past_by(tile.zeros, next * p->bits / 32 * groups * 4 + line));
        for (int64_t v = 0; v < length / BYTES; v++) gemv_step(rows, scales, s, pair->input, ahead, v, LANES, bits, sums);
        if (length % BYTES) gemv_step(rows, scales, s, pair->input, ahead, length / BYTES, length % BYTES / 4, bits, sums);
        UNROLL for (int r = 0; r < GEMV_ROWS; r++) totals[first + r] = sum_lanes(sums[r]);
    }
    finish(p, tile, totals, pair->out);
}

/* Loads words [word, word + LANES) of rows [first, first + LANES), and leaves one vector for each word. */
SPECIALIZED void load_columns(const void *matrix, int64_t row_words, int64_t rows, int64_t first, int64_t word, vi *m) {
    UNROLL for (int r = 0; r < LANES; r++)
        m[r] = load_up_to((const uint32_t *)matrix + smaller(first + r, rows - 1) * row_words + word, row_words - word);
    /* A perfect shuffle, log2(LANES) times, is a transpose. */
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vi next[LANES];
        UNROLL for (int r = 0; r < LANES / 2; r++) zip(m[r], m[r + LANES / 2], &next[2 * r], &next[2 * r + 1]);
        UNROLL for (int r = 0; r < LANES; r++) m[r] = next[r];
    }
}

static void transpose_groups(const float *from, int64_t groups, int64_t rows, float *to) {
    vi m[LANES];
    for (int64_t first = 0; first < TILE_ROWS; first += LANES)
        for (int64_t g = 0; g < groups; g += LANES) {
            load_columns(from, groups, rows, first, g, m);
            for (int64_t i = 0; i < smaller(LANES, groups - g); i++) store_i(to + (g + i) * TILE_ROWS + first, m[i]);
        }
}

SPECIALIZED void transpose_codes(const Problem *p, Tile tile, const uint8_t *codes, uint8_t *to, int nibbles) {
    int64_t words = wide_row_bytes(p) / 4;
    vi m[LANES];
    for (int64_t first = 0; first < TILE_ROWS; first += LANES)
        for (int64_t word = 0; word < words; word += LANES) {
            load_columns(codes, words, tile.rows, first, word, m);
            UNROLL for (int i = 0; i < LANES; i++) {
                uint8_t *column = to + 4 * ((word + i) * (nibbles ? 2 : 1) * TILE_ROWS + first);
                store_i(column, nibbles ? low_nibbles(m[i]) : m[i]);
                if (nibbles) store_i(column + 4 * TILE_ROWS, high_nibbles(m[i]));
            }
        }
}

/* A transposed tile times `count` inputs, at most GEMM_INPUTS. Each lane is one weight row. */
SPECIALIZED void gemm(const Problem *p, Tile tile, const Scratch *s, const Pair *pairs, int count, int nibbles) {
    int64_t groups = p->k / p->group, blocks = p->group / BLOCK, block = 0;
    vf sums[GEMM_INPUTS][2];
    UNROLL for (int m = 0; m < count; m++) sums[m][0] = sums[m][1] = splat_f(0);
    for (int64_t g = 0; g < groups; g++) {
        UNROLL for (int m = 0; m < count; m++) UNROLL for (int h = 0; h < 2; h++)
            sums[m][h] = fmadd(-load_f(s->tile_offsets + g * TILE_ROWS + h * LANES), splat_f(pairs[m].input.sums[g]), sums[m][h]);
        for (int64_t end = block + blocks; block < end; block++) {
            const uint8_t *codes = s->transposed + block * BLOCK * TILE_ROWS;
            int64_t start = block_start(block, nibbles);
            vi dots[GEMM_INPUTS][2];
            UNROLL for (int m = 0; m < count; m++) dots[m][0] = dots[m][1] = splat_i(0);
            UNROLL for (int step = 0; step < BLOCK / 4; step++) {
                int64_t at = start + (nibbles ? step / 2 * 4 + step % 2 * BYTES : step * 4);
                vi w[2] = {load_i(codes + step * 2 * BYTES), load_i(codes + step * 2 * BYTES + BYTES)};
                UNROLL for (int m = 0; m < count; m++) {
                    int32_t four;
                    memcpy(&four, pairs[m].input.values + at, 4);
                    UNROLL for (int h = 0; h < 2; h++) {
                        dots[m][h] = (nibbles ? add_nibbles : add_bytes)(dots[m][h], w[h], splat_i(four));
                        KEEP_IN_REGISTER(dots[m][h]);
                    }
                }
            }
            UNROLL for (int m = 0; m < count; m++) UNROLL for (int h = 0; h < 2; h++) {
                vf scale = load_f(s->tile_scales + g * TILE_ROWS + h * LANES) * splat_f(pairs[m].input.scales[block]);
                sums[m][h] = fmadd(to_float(nibbles ? nibble_total(dots[m][h]) : dots[m][h]), scale, sums[m][h]);
            }
        }
    }
    UNROLL for (int m = 0; m < count; m++) {
        float totals[TILE_ROWS];
        store_f(totals, sums[m][0]), store_f(totals + LANES, sums[m][1]);
        finish(p, tile, totals, pairs[m].out);
    }
}

/* The same where an input has one scale, so that sums stay integers. Runs of RUN inputs cannot overflow 32 bits. */
SPECIALIZED void gemm_whole(const Problem *p, Tile tile, const Scratch *s, const Pair *pairs, int count) {
    enum { RUN = 1 << 15 };
    float totals[WHOLE_INPUTS][TILE_ROWS] = {{0}};
    for (int64_t start = 0; start < p->k; start += RUN) {
        vi dots[WHOLE_INPUTS][2];
        UNROLL for (int m = 0; m < count; m++) dots[m][0] = dots[m][1] = splat_i(0);
        for (int64_t at = start; at < smaller(start + RUN, p->k); at += 4) {
            vi w[2] = {load_i(s->transposed + at * TILE_ROWS), load_i(s->transposed + at * TILE_ROWS + BYTES)};
            UNROLL for (int m = 0; m < count; m++) {
                int32_t four;
                memcpy(&four, pairs[m].input.values + at, 4);
                UNROLL for (int h = 0; h < 2; h++) {
                    dots[m][h] = add_bytes(dots[m][h], w[h], splat_i(four));
                    KEEP_IN_REGISTER(dots[m][h]);
                }
            }
        }
        UNROLL for (int m = 0; m < count; m++) UNROLL for (int h = 0; h < 2; h++)
            store_f(totals[m] + h * LANES, load_f(totals[m] + h * LANES) + to_float(dots[m][h]));
    }
    for (int m = 0; m < count; m++) {
        for (int r = 0; r < TILE_ROWS; r++)
            totals[m][r] = totals[m][r] * s->tile_scales[r] * pairs[m].input.scales[0] - s->tile_offsets[r] * pairs[m].input.sums[0];
        finish(p, tile, totals[m], pairs[m].out);
    }
}

SPECIALIZED void multiply_as(const Problem *p, Tile tile, const Pair *pairs, int64_t count, void *scratch, int nibbles) {
    Scratch s = lay_out(p, scratch);
    const uint8_t *codes = tile.codes + tile.first * row_bytes(p);
    read_groups(p, tile, &s);
    int64_t done = 0;
    for (; nibbles && count < GEMM_FROM && p->bits == 2 && done < count; done++) gemv(p, tile, codes, &s, pairs + done, 2);
    for (; nibbles && count < GEMM_FROM && p->bits == 3 && done < count; done++) gemv(p, tile, codes, &s, pairs + done, 3);
    if (p->bits % 4 && done < count) widen(p, codes, tile.rows, s.widened), codes = s.widened;
    if (count >= GEMM_FROM) {
        transpose_codes(p, tile, codes, s.transposed, nibbles);
        transpose_groups(s.scales, p->k / p->group, tile.rows, s.tile_scales);
        transpose_groups(s.offsets, p->k / p->group, tile.rows, s.tile_offsets);
        for (; !nibbles && p->rounds && done + WHOLE_INPUTS <= count; done += WHOLE_INPUTS)
            gemm_whole(p, tile, &s, pairs + done, WHOLE_INPUTS);
        for (; done + GEMM_INPUTS <= count; done += GEMM_INPUTS) gemm(p, tile, &s, pairs + done, GEMM_INPUTS, nibbles);
        for (; done + 2 <= count; done += 2) gemm(p, tile, &s, pairs + done, 2, nibbles);
    }
    for (; done < count; done++) gemv(p, tile, codes, &s, pairs + done, nibbles ? 4 : 8);
}

static void multiply(const Problem *p, Tile tile, const Pair *pairs, int64_t count, void *scratch) {
    if (p->fp8)
        multiply_fp8(p, tile, pairs, count, scratch);
    else if (as_nibbles(p))
        multiply_as(p, tile, pairs, count, scratch, 1);
    else
        multiply_as(p, tile, pairs, count, scratch, 0);
}
