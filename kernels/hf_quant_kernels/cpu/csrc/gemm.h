/* Many inputs times a tile, which is first transposed into the cache so that each lane is one weight row. */

static inline vi low_nibbles(vi codes) { return codes & splat_i(0x0f0f0f0f); }
static inline vi high_nibbles(vi codes) { return shift_right(codes, 4) & splat_i(0x0f0f0f0f); }

#ifndef HAS_TRANSPOSE
/* A perfect shuffle, log2(LANES) times. */
ALWAYS_INLINE void transpose(vi *m) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vi next[LANES];
        UNROLL for (int r = 0; r < LANES / 2; r++) zip(m[r], m[r + LANES / 2], &next[2 * r], &next[2 * r + 1]);
        UNROLL for (int r = 0; r < LANES; r++) m[r] = next[r];
    }
}
#endif

/* Loads words [word, word + LANES) of rows [first, first + LANES), and leaves one vector for each word. */
ALWAYS_INLINE void load_columns(const void *matrix, int64_t row_words, int64_t rows, int64_t first, int64_t word, vi *m) {
    UNROLL for (int r = 0; r < LANES; r++) m[r] =
        load_up_to((const uint32_t *)matrix + smaller(first + r, rows - 1) * row_words + word, row_words - word);
    transpose(m);
}

static void transpose_groups(const float *from, int64_t groups, int64_t rows, float *to) {
    vi m[LANES];
    for (int64_t first = 0; first < TILE_ROWS; first += LANES)
        for (int64_t g = 0; g < groups; g += LANES) {
            load_columns(from, groups, rows, first, g, m);
            for (int64_t i = 0; i < smaller(LANES, groups - g); i++) store_i(to + (g + i) * TILE_ROWS + first, m[i]);
        }
}

ALWAYS_INLINE void transpose_codes(const Problem *p, Tile tile, const uint8_t *codes, uint8_t *to, Codes kind) {
    int nibbles = kind != AS_BYTES;
    int64_t words = wide_row_bytes(p) / 4;
    vi m[LANES];
    for (int64_t first = 0; first < TILE_ROWS; first += LANES)
        for (int64_t word = 0; word < words; word += LANES) {
            load_columns(codes, words, tile.rows, first, word, m);
            UNROLL for (int i = 0; i < LANES; i++) {
                uint8_t *column = to + 4 * ((word + i) * (nibbles ? 2 : 1) * TILE_ROWS + first);
                vi low = low_nibbles(m[i]), high = high_nibbles(m[i]);
                if (kind == AS_FP4) low = fp4_as_integers(low), high = fp4_as_integers(high);
                store_i(column, nibbles ? low : m[i]);
                if (nibbles) store_i(column + 4 * TILE_ROWS, high);
            }
        }
}

/* Starts the sums with what the zero points take away. The sums themselves may be in memory, so these are gathered apart. */
ALWAYS_INLINE void gemm_zeros(const Scratch *s, const RowTask *pairs, int count, vf (*sums)[2]) {
    vf taken[GEMM_INPUTS][2];
    UNROLL for (int m = 0; m < count; m++) taken[m][0] = taken[m][1] = splat_f(0);
    for (int64_t g = 0; g < s->groups; g++) {
        UNROLL for (int m = 0; m < count; m++) UNROLL for (int h = 0; h < 2; h++) {
            taken[m][h] = fmadd(load_f(s->tile_offsets + g * TILE_ROWS + h * LANES), splat_f(pairs[m].input.sums[g]), taken[m][h]);
            KEEP_IN_REGISTER(taken[m][h]);
        }
    }
    UNROLL for (int m = 0; m < count; m++) sums[m][0] = -taken[m][0], sums[m][1] = -taken[m][1];
}

/* A transposed tile times `count` inputs, at most GEMM_INPUTS. With `fetches`, the next tile comes into the cache
 * meanwhile. */
ALWAYS_INLINE void gemm(const Problem *p, Tile tile, const Scratch *s, const RowTask *pairs, int count, Codes kind, int fetches) {
    /* A block is summed in integers, so for FP4's narrow groups it is half of one of the input's. */
    int nibbles = kind != AS_BYTES, parts = kind == AS_FP4 ? 2 : 1, size = BLOCK / parts;
    const void *ahead = past_by(tile.codes, (tile.first + TILE_ROWS) * row_bytes(p));
    int64_t share = fetches ? TILE_ROWS * size * p->bits / 8 : 0;
    const int64_t blocks = p->k / size, blocks_a_group = p->group / size;
    const uint8_t *codes = s->transposed;
    const float *scales = s->tile_scales;
    vf sums[GEMM_INPUTS][2];
    gemm_zeros(s, pairs, count, sums);
    for (int64_t block = 0, left = blocks_a_group; block < blocks; block++, codes += size * TILE_ROWS) {
        int64_t start = block_start(block / parts, nibbles) + block % parts * (size / 2);
        for (int64_t line = 0; line < share; line += 64) __builtin_prefetch(past_by(ahead, block * share + line));
        vi dots[GEMM_INPUTS][2];
        UNROLL for (int m = 0; m < count; m++) dots[m][0] = dots[m][1] = splat_i(0);
        UNROLL for (int step = 0; step < size / 4; step++) {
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
            vf scale = load_f(scales + h * LANES) * splat_f(pairs[m].input.scales[block / parts]);
            sums[m][h] = fmadd(to_float(nibbles ? nibble_total(dots[m][h]) : dots[m][h]), scale, sums[m][h]);
        }
        if (!--left) scales += TILE_ROWS, left = blocks_a_group;
    }
    UNROLL for (int m = 0; m < count; m++) {
        float totals[TILE_ROWS];
        store_f(totals, sums[m][0]), store_f(totals + LANES, sums[m][1]);
        finish(p, tile, totals, pairs[m].out);
    }
}

/* The same where an input has one scale, so that sums stay integers. Runs of RUN inputs cannot overflow 32 bits. */
ALWAYS_INLINE void gemm_whole(const Problem *p, Tile tile, const Scratch *s, const RowTask *pairs, int count) {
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

/* `codes` are nibbles or bytes. */
ALWAYS_INLINE void gemm_as(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *s, const RowTask *pairs, int64_t count,
                           Codes kind) {
    int64_t groups = s->groups, done = 0;
    for (int64_t r = 0; r < tile.rows; r++) {
        if (kind != AS_FP4 && r % GEMV_ROWS == 0) fetch_groups(p, tile, s, r, GEMV_ROWS);
        Fields where = fields_of(p, tile, s, r, 1);
        for (int64_t g = 0, at = r * groups; g < groups; g += LANES, at += LANES) {
            vi fields = p->zero_kind == ZEROS_INT ? load_fields(where, groups, g) : splat_i(0);
            vf zeros = kind == AS_FP4 ? splat_f(FP4_ZERO) : zeros_of(p->zero_kind, (int)p->bits, fields, s->zeros + at);
            store_f(s->offsets + at, zeros * load_f(s->scales + at));
        }
    }
    transpose_codes(p, tile, codes, s->transposed, kind);
    transpose_groups(s->scales, groups, tile.rows, s->tile_scales);
    transpose_groups(s->offsets, groups, tile.rows, s->tile_offsets);
    for (; kind == AS_BYTES && p->rounds && done + WHOLE_INPUTS <= count; done += WHOLE_INPUTS)
        gemm_whole(p, tile, s, pairs + done, WHOLE_INPUTS);
    for (; done + GEMM_INPUTS <= count; done += GEMM_INPUTS) gemm(p, tile, s, pairs + done, GEMM_INPUTS, kind, !done);
    for (; done + 2 <= count; done += 2) gemm(p, tile, s, pairs + done, 2, kind, !done);
    if (done < count) gemm(p, tile, s, pairs + done, 1, kind, !done);
}

#define GEMM(name, kind) \
    NOINLINE void name(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *s, const RowTask *pairs, int64_t count) { \
        gemm_as(p, tile, codes, s, pairs, count, kind); \
    }
GEMM(gemm_bytes, AS_BYTES)
GEMM(gemm_nibbles, AS_NIBBLES)
GEMM(gemm_fp4, AS_FP4)

static inline Kernel *gemm_for(const Problem *p) { return is_fp4(p) ? gemm_fp4 : as_nibbles(p) ? gemm_nibbles : gemm_bytes; }
