/* A few inputs times a tile, read in place. */

/* A vector's worth of codes of up to 4 bits, of which `words` words exist once they are nibbles. Each byte of the two
 * results has one code, in the order that round_input() gives the input. */
ALWAYS_INLINE void load_codes(const uint8_t *from, int64_t words, int bits, vi *first, vi *second) {
    uint8_t rest[BYTES];
    if (bits < 4 && words < LANES) store_i(rest, load_first(from, (int)words * bits / 4)), from = rest;
    if (bits == 3) {
        /* Eight codes fill three bytes. Four lie within a byte, and so do the others after a shift. A lane gathers the
         * same code from four such runs, and leaves it where it is in its byte, which three_bit_scales() undoes. */
        vi runs = load_triples(from), mask = repeat_four(0x07070707, 0x38383838, 0x0e0e0e0e, 0x1c1c1c1c);
        *first = shuffle_bytes(runs, repeat_four(0x0c080400, 0x0c080400, 0x0d090501, 0x0e0a0602)) & mask;
        *second = shuffle_bytes(shift_right(runs, 4), repeat_four(0x0d090501, 0x0d090501, 0x0e0a0602, 0x0c080400)) & mask;
        return;
    }
    vi pairs = bits == 4 ? load_up_to(from, words) : load_widened(from), mask = splat_i(0x01010101 * ((1 << bits) - 1));
    if (bits == 2) pairs |= shift_left(pairs, 4);
    KEEP_IN_REGISTER(pairs);
    *first = pairs & mask, *second = shift_right(pairs, bits) & mask;
}

static inline vf three_bit_scales(void) { return to_float(repeat_four(8, 1, 4, 2)) * 0.125f; }

/* GEMV_ROWS neighbouring rows. */
typedef struct {
    const uint8_t *codes;
    const float *scales;
    int64_t stride; /* of the codes */
} Rows;

typedef vf Sums[GEMV_INPUTS][GEMV_ROWS];

/* What one vector of nibbles or bytes takes up in a row. */
static inline int step_bytes(int bits) { return bits < 4 ? LANES * bits : BYTES; }

/* How many groups a vector of codes may hold parts of. FP4 has one for every two lanes. */
typedef enum { SOME_GROUPS, ONE_GROUP, FP4_GROUPS } Groups;

/* Adds vector `v` of each row times each of `count` inputs. */
ALWAYS_INLINE void gemv_step(Rows rows, const Scratch *s, const Input *inputs, int count, Sums sums, int64_t v, int64_t words, int bits,
                             Groups groups) {
    int nibbles = bits <= 4, blocks = (nibbles ? 2 * BYTES : BYTES) / BLOCK;
    vf input_scales[GEMV_INPUTS];
    vi x_first[GEMV_INPUTS], x_second[GEMV_INPUTS];
    UNROLL for (int i = 0; i < count; i++) {
        const int8_t *x = inputs[i].values + v * (nibbles ? 2 * BYTES : BYTES);
        const float *first = inputs[i].scales + (blocks ? v * blocks : v / 2);
        input_scales[i] = blocks > 1 ? pick(first, shift_right(lane_numbers(), nibbles ? 2 : 3)) : splat_f(*first);
        if (bits == 3) input_scales[i] *= three_bit_scales();
        x_first[i] = load_i(x), x_second[i] = nibbles ? load_i(x + BYTES) : x_first[i];
    }
    int64_t group = groups == FP4_GROUPS ? v * (LANES / 2) : s->first_group[v];
    UNROLL for (int r = 0; r < GEMV_ROWS; r++) {
        const uint8_t *from = rows.codes + r * rows.stride + v * step_bytes(bits);
        vi one, two;
        if (nibbles) {
            load_codes(from, words, bits, &one, &two);
            if (groups == FP4_GROUPS) one = fp4_as_integers(one), two = fp4_as_integers(two);
        } else {
            one = load_up_to(from, words);
            KEEP_IN_REGISTER(one);
        }
        const float *scales = rows.scales + r * s->groups + group;
        UNROLL for (int i = 0; i < count; i++) {
            vi dot = nibbles ? nibble_total(add_nibbles(add_nibbles(splat_i(0), one, x_first[i]), two, x_second[i]))
                             : add_bytes(splat_i(0), one, x_first[i]);
            vf scale = groups == ONE_GROUP    ? splat_f(*scales)
                       : groups == FP4_GROUPS ? load_twice(scales)
                                              : pick(scales, load_i(s->lane_groups + v * LANES));
            sums[i][r] = fmadd(to_float(dot), scale * input_scales[i], sums[i][r]);
        }
    }
}

/* Starts each row's sums with what its zero points take away. */
ALWAYS_INLINE void gemv_zeros(const Problem *p, Tile tile, const Scratch *s, const Input *inputs, int count, int64_t first, Sums sums,
                              Zeros kind, Groups groups) {
    Fields where = fields_of(p, tile, s, first, smaller(GEMV_ROWS, tile.rows - first));
    int bits = (int)p->bits;
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int r = 0; r < GEMV_ROWS; r++) sums[i][r] = splat_f(0);
    for (int64_t g = 0; g < s->groups; g += LANES) {
        vi fields = kind == ZEROS_INT ? load_fields(where, s->groups, g) : splat_i(0);
        UNROLL for (int r = 0; r < GEMV_ROWS; r++, fields = shift_right(fields, bits)) {
            vf zeros = groups == FP4_GROUPS ? splat_f(FP4_ZERO) : zeros_of(kind, bits, fields, s->zeros + (first + r) * s->groups + g);
            vf offsets = zeros * load_f(s->scales + (first + r) * s->groups + g);
            UNROLL for (int i = 0; i < count; i++) sums[i][r] = fmadd(offsets, -load_f(inputs[i].sums + g), sums[i][r]);
        }
    }
}

/* In each step of a pass over some rows, two runs of `bytes` bytes are fetched, of codes that come later. */
typedef struct {
    const void *next;
    int64_t bytes, apart, advance;
} Ahead;

/* The hardware alone does not follow short rows, and does not start on the next long ones. From TWO_STREAMS_FROM bytes
 * on, those are fetched as two streams, for processors whose memory serves several pages at once faster than one. */
ALWAYS_INLINE Ahead ahead_of(const uint8_t *codes, int64_t first, int64_t stride, int64_t bytes_a_step) {
    int64_t half = bytes_a_step / 2;
    if (stride >= TWO_STREAMS_FROM) return (Ahead){past_by(codes, (TILE_ROWS + first / 2) * stride), half, TILE_ROWS / 2 * stride, half};
    return (Ahead){past_by(codes, (first + GEMV_ROWS) * stride + FETCH_AHEAD), half, half, 2 * half};
}

/* The rows from `first` on times `at_once` inputs, of which `count` exist. The last stands in for the others. */
ALWAYS_INLINE void gemv_pass(const Problem *p, Tile tile, const Scratch *s, Rows rows, int64_t first, Ahead *ahead, const RowTask *pairs,
                             int64_t count, float (*totals)[TILE_ROWS], int at_once, int bits, Groups groups) {
    const Prefetch hint = current_prefetch();
    int64_t length = bits <= 4 ? p->k / 2 : p->k;
    Input inputs[GEMV_INPUTS];
    Sums sums;
    UNROLL for (int i = 0; i < at_once; i++) inputs[i] = pairs[smaller(i, count - 1)].input;
    if (groups == FP4_GROUPS)
        gemv_zeros(p, tile, s, inputs, at_once, first, sums, ZEROS_NONE, groups);
    else if (p->zero_kind == ZEROS_INT)
        gemv_zeros(p, tile, s, inputs, at_once, first, sums, ZEROS_INT, groups);
    else
        gemv_zeros(p, tile, s, inputs, at_once, first, sums, p->zero_kind, groups);
    for (int64_t v = 0; v < length / BYTES; v++, ahead->next = past_by(ahead->next, ahead->advance)) {
        UNROLL for (int line = 0; line < GEMV_ROWS * step_bytes(bits) / 2; line += 64) {
            if (line < ahead->bytes) fetch(past_by(ahead->next, line), hint), fetch(past_by(ahead->next, ahead->apart + line), hint);
        }
        gemv_step(rows, s, inputs, at_once, sums, v, LANES, bits, groups);
    }
    if (length % BYTES) gemv_step(rows, s, inputs, at_once, sums, length / BYTES, length % BYTES / 4, bits, groups);
    UNROLL for (int i = 0; i < at_once; i++) sum_four(sums[i], totals[i] + first);
}

/* Each pass over some rows does its share of the fetching, so that memory is busy throughout. */
ALWAYS_INLINE void gemv_as(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *shared, const RowTask *pairs, int64_t count,
                           int at_once, int bits, Groups groups) {
    const Scratch s = *shared;
    int64_t stride = p->k * bits / 8, passes = (count + at_once - 1) / at_once;
    float totals[MOST_SHARING + GEMV_INPUTS][TILE_ROWS];
    for (int64_t first = 0; first < tile.rows; first += GEMV_ROWS) {
        Rows rows = {codes + first * stride, s.scales + first * s.groups, stride};
        if (tile.rows - first < GEMV_ROWS) /* the rows that the matrix lacks must still be readable */
            rows.codes = memcpy(s.last_rows, rows.codes, (size_t)((tile.rows - first) * stride));
        if (groups != FP4_GROUPS) fetch_groups(p, tile, &s, first, GEMV_ROWS);
        Ahead ahead = ahead_of(codes, first, stride, GEMV_ROWS * step_bytes(bits) / passes);
        for (int64_t done = 0; done < count; done += at_once) {
            if (count - done > at_once / 2)
                gemv_pass(p, tile, &s, rows, first, &ahead, pairs + done, count - done, totals + done, at_once, bits, groups);
            else
                gemv_pass(p, tile, &s, rows, first, &ahead, pairs + done, count - done, totals + done, at_once / 2, bits, groups);
        }
    }
    for (int64_t i = 0; i < count; i++) finish(p, tile, totals[i], pairs[i].out);
}

/* So many inputs of 4-bit codes share each unpacking of them, which costs less than transposing the tile. */
static inline int is_shared(int64_t bits, int64_t count) { return bits == 4 && count > 1 && count <= MOST_SHARING; }

#define GEMV(bits, groups) \
    NOINLINE void gemv_##bits##_##groups(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *s, const RowTask *pairs, \
                                         int64_t count) { \
        if (is_shared(bits, count)) \
            gemv_as(p, tile, codes, s, pairs, count, GEMV_INPUTS, bits, groups); \
        else \
            for (int64_t i = 0; i < count; i++) gemv_as(p, tile, codes, s, pairs + i, 1, 1, bits, groups); \
    }
GEMV(2, SOME_GROUPS)
GEMV(2, ONE_GROUP)
GEMV(3, SOME_GROUPS)
GEMV(3, ONE_GROUP)
GEMV(4, SOME_GROUPS)
GEMV(4, ONE_GROUP)
GEMV(4, FP4_GROUPS)
GEMV(8, SOME_GROUPS)
GEMV(8, ONE_GROUP)

/* For codes that are stored in 2, 3, 4 or 8 bits. */
static inline Kernel *gemv_for(const Problem *p, int64_t bits) {
    static Kernel *const all[9][2] = {[2] = {gemv_2_SOME_GROUPS, gemv_2_ONE_GROUP},
                                      [3] = {gemv_3_SOME_GROUPS, gemv_3_ONE_GROUP},
                                      [4] = {gemv_4_SOME_GROUPS, gemv_4_ONE_GROUP},
                                      [8] = {gemv_8_SOME_GROUPS, gemv_8_ONE_GROUP}};
    if (is_fp4(p)) return gemv_4_FP4_GROUPS;
    return all[bits][p->group == p->k || p->group % (bits <= 4 ? 2 * BYTES : BYTES) == 0];
}
