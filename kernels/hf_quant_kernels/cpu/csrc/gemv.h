/* One input times a tile, read in place. */

enum { LONG_ROW = 2048 }; /* bytes */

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
    vf sums[GEMV_ROWS];
} Rows;

/* How many groups a vector of codes may hold parts of. FP4 has one for every two lanes. */
typedef enum { SOME_GROUPS, ONE_GROUP, FP4_GROUPS } Groups;

/* Adds vector `v` of each row times the input. */
ALWAYS_INLINE void gemv_step(Rows *rows, const Scratch *s, Input input, int64_t v, int64_t words, int bits, Groups groups) {
    int nibbles = bits <= 4, blocks = (nibbles ? 2 * BYTES : BYTES) / BLOCK;
    const int8_t *x = input.values + v * (nibbles ? 2 * BYTES : BYTES);
    const float *first = input.scales + (blocks ? v * blocks : v / 2);
    vf input_scales = blocks > 1 ? pick(first, shift_right(lane_numbers(), nibbles ? 2 : 3)) : splat_f(*first);
    if (bits == 3) input_scales *= three_bit_scales();
    vi x_first = load_i(x), x_second = nibbles ? load_i(x + BYTES) : x_first;
    int64_t group = groups == FP4_GROUPS ? v * (LANES / 2) : s->first_group[v];
    UNROLL for (int r = 0; r < GEMV_ROWS; r++) {
        const uint8_t *from = rows->codes + r * rows->stride + v * (bits < 4 ? LANES * bits : BYTES);
        vi dot = splat_i(0), one, two;
        if (nibbles) {
            load_codes(from, words, bits, &one, &two);
            if (groups == FP4_GROUPS) one = fp4_as_integers(one), two = fp4_as_integers(two);
            dot = nibble_total(add_nibbles(add_nibbles(dot, one, x_first), two, x_second));
        } else {
            one = load_up_to(from, words);
            KEEP_IN_REGISTER(one);
            dot = add_bytes(dot, one, x_first);
        }
        const float *scales = rows->scales + r * s->groups + group;
        vf scale = groups == ONE_GROUP    ? splat_f(*scales)
                   : groups == FP4_GROUPS ? load_twice(scales)
                                          : pick(scales, load_i(s->lane_groups + v * LANES));
        rows->sums[r] = fmadd(to_float(dot), scale * input_scales, rows->sums[r]);
    }
}

/* Starts each row's sum with what its zero points take away. */
ALWAYS_INLINE void gemv_zeros(const Problem *p, Tile tile, const Scratch *s, Input input, int64_t first, Rows *rows, Zeros kind,
                              Groups groups) {
    Fields where = fields_of(p, tile, s, first, smaller(GEMV_ROWS, tile.rows - first));
    int bits = (int)p->bits;
    UNROLL for (int r = 0; r < GEMV_ROWS; r++) rows->sums[r] = splat_f(0);
    for (int64_t g = 0; g < s->groups; g += LANES) {
        vf taken = -load_f(input.sums + g);
        vi fields = kind == ZEROS_INT ? load_fields(where, s->groups, g) : splat_i(0);
        UNROLL for (int r = 0; r < GEMV_ROWS; r++, fields = shift_right(fields, bits)) {
            vf zeros = groups == FP4_GROUPS ? splat_f(FP4_ZERO) : zeros_of(kind, bits, fields, s->zeros + (first + r) * s->groups + g);
            rows->sums[r] = fmadd(zeros * load_f(rows->scales + r * s->groups + g), taken, rows->sums[r]);
        }
    }
}

ALWAYS_INLINE void gemv_as(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *shared, const RowTask *pair, int bits,
                           Groups groups) {
    const Scratch s = *shared;
    const Input input = pair->input;
    const int once = FETCHES_ONCE;
    int64_t length = bits <= 4 ? p->k / 2 : p->k, stride = p->k * bits / 8, step = bits < 4 ? LANES * bits : BYTES;
    float totals[TILE_ROWS];
    for (int64_t first = 0; first < tile.rows; first += GEMV_ROWS) {
        Rows rows = {.codes = codes + first * stride, .scales = s.scales + first * s.groups, .stride = stride};
        if (tile.rows - first < GEMV_ROWS) /* the rows that the matrix lacks must still be readable */
            rows.codes = memcpy(s.last_rows, rows.codes, (size_t)((tile.rows - first) * stride));
        if (groups == FP4_GROUPS)
            gemv_zeros(p, tile, &s, input, first, &rows, ZEROS_NONE, groups);
        else if (p->zero_kind == ZEROS_INT)
            gemv_zeros(p, tile, &s, input, first, &rows, ZEROS_INT, groups);
        else
            gemv_zeros(p, tile, &s, input, first, &rows, p->zero_kind, groups);
        /* The hardware alone does not follow short rows, and does not start on the next long ones. Those are fetched
         * as two streams, since memory serves several pages at once faster than one. */
        int64_t half = GEMV_ROWS * step / 2, is_long = stride >= LONG_ROW;
        const void *ahead = is_long ? past_by(codes, (TILE_ROWS + first / 2) * stride) : past_by(rows.codes, GEMV_ROWS * stride + LONG_ROW);
        int64_t apart = is_long ? TILE_ROWS / 2 * stride : half, advance = is_long ? half : 2 * half;
        for (int64_t v = 0; v < length / BYTES; v++, ahead = past_by(ahead, advance)) {
            UNROLL for (int line = 0; line < half; line += 64) fetch(past_by(ahead, line), once), fetch(past_by(ahead, apart + line), once);
            gemv_step(&rows, &s, input, v, LANES, bits, groups);
        }
        if (length % BYTES) gemv_step(&rows, &s, input, length / BYTES, length % BYTES / 4, bits, groups);
        sum_four(rows.sums, totals + first);
    }
    finish(p, tile, totals, pair->out);
}

typedef void Gemv(const Problem *, Tile, const uint8_t *codes, const Scratch *, const RowTask *);

#define GEMV(bits, groups) \
    NOINLINE void gemv_##bits##_##groups(const Problem *p, Tile tile, const uint8_t *codes, const Scratch *s, const RowTask *pair) { \
        gemv_as(p, tile, codes, s, pair, bits, groups); \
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
static inline Gemv *gemv_for(const Problem *p, int64_t bits) {
    static Gemv *const all[9][2] = {[2] = {gemv_2_SOME_GROUPS, gemv_2_ONE_GROUP},
                                    [3] = {gemv_3_SOME_GROUPS, gemv_3_ONE_GROUP},
                                    [4] = {gemv_4_SOME_GROUPS, gemv_4_ONE_GROUP},
                                    [8] = {gemv_8_SOME_GROUPS, gemv_8_ONE_GROUP}};
    if (is_fp4(p)) return gemv_4_FP4_GROUPS;
    return all[bits][p->group == p->k || p->group % (bits <= 4 ? 2 * BYTES : BYTES) == 0];
}
