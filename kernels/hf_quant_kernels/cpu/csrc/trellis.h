/* Inputs times a trellis, which trellis.py defines. A lane is one column's ring, so a vector is a part of one row. */

enum { ROW_VECTORS = TILE / HALVES };
enum { TRELLIS_INPUTS = 256 / LANES / 2 }; /* that share one decoding of a tile. Their sums must stay in the first cache. */
enum { TRELLIS_AHEAD = 2048 };             /* bytes */

typedef struct {
    vh values[TILE][ROW_VECTORS];
    vf sums[TRELLIS_INPUTS][TILE];
} TrellisScratch;

static inline uint16_t multiplier_for(int bits) { return bits == 2 ? 62663 : bits == 3 ? 59651 : 60989; }

/* int16, with a scale for each tile's columns. A lane then sums at most 16 products of 2^15 and 2^9. */
static void round_for_trellis(const Problem *p, const void *x, Input input) {
    for (int64_t tile = 0; tile < p->k / TILE; tile++) {
        float plain[TILE], scale = input.scales[tile] = peak_of(p, x, tile * TILE, TILE) / INT16_MAX;
        int16_t *values = (int16_t *)input.values + tile * TILE;
        if (!(scale >= 0x1p-126f)) continue; /* they are zeros already */
        float inverse = 1 / scale;
        read_floats(x, p->dtype, tile * TILE, TILE, plain);
        for (int i = 0; i < TILE; i++) values[i] = (int16_t)nearest_integer(plain[i] * inverse);
    }
}

/* Sixteen rows fill `bits` whole words of each ring. Their last states run on into the `next` word. */
typedef struct {
    const uint16_t *words, *next;
} Band;
enum { BAND_ROWS = 16 };

ALWAYS_INLINE Band band_of(const uint16_t *tile, int band, int bits) {
    return (Band){tile + band * bits * TILE, tile + (band + 1) % (TILE / BAND_ROWS) * bits * TILE};
}

/* Vector `v` of a band's row. All but the band are constants, so that this is a few shifts and the hash. */
ALWAYS_INLINE vi decode(Band band, int row, int v, int bits) {
    int word = row * bits / 16, spare = 16 - STATE_BITS - row * bits % 16; /* the bits above the state in its first word */
    vh low = load_h(band.words + word * TILE + v * HALVES), state;
    if (spare >= 0)
        state = low << spare;
    else
        state = low >> -spare | load_h((word + 1 < bits ? band.words + (word + 1) * TILE : band.next) + v * HALVES) << (16 + spare);
    if (spare != 16 - STATE_BITS) state &= (uint16_t)(0xffff << (16 - STATE_BITS));
    vh multiplier = splat_h(multiplier_for(bits));
    return (vi)((vh)sum_bytes((vi)(state * multiplier)) - (vh)sum_bytes(high_product((vi)state, (vi)multiplier)));
}

ALWAYS_INLINE void fetch_band(Band band, int bits) {
    UNROLL for (int line = 0; line < 2 * bits * TILE; line += 64) __builtin_prefetch(past_by(band.words, TRELLIS_AHEAD + line));
}

/* One input takes each value straight from the register that it is decoded in. */
ALWAYS_INLINE void add_tile(const uint16_t *tile, const int16_t *x, float scale, vf *sums, int bits) {
    for (int number = 0; number < TILE / BAND_ROWS; number++, sums += BAND_ROWS) {
        Band band = band_of(tile, number, bits);
        fetch_band(band, bits);
        UNROLL for (int row = 0; row < BAND_ROWS; row++) {
            vi dot = {0};
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) dot = add_products(dot, decode(band, row, v, bits), (vi)load_h(x + v * HALVES));
            sums[row] = fmadd(to_float(dot), splat_f(scale), sums[row]);
        }
    }
}

ALWAYS_INLINE void decode_tile(const uint16_t *tile, vh (*values)[ROW_VECTORS], int bits) {
    for (int number = 0; number < TILE / BAND_ROWS; number++, values += BAND_ROWS) {
        Band band = band_of(tile, number, bits);
        fetch_band(band, bits);
        for (int v = 0; v < ROW_VECTORS; v++)
            UNROLL for (int row = 0; row < BAND_ROWS; row++) values[row][v] = (vh)decode(band, row, v, bits);
    }
}

static inline void add_decoded(vh (*values)[ROW_VECTORS], const int16_t *x, float scale, vf *sums) {
    vi inputs[ROW_VECTORS];
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) inputs[v] = (vi)load_h(x + v * HALVES);
    _Pragma("GCC unroll 4") for (int row = 0; row < TILE; row++) {
        vi dot = {0};
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) dot = add_products(dot, (vi)values[row][v], inputs[v]);
        sums[row] = fmadd(to_float(dot), splat_f(scale), sums[row]);
    }
}

/* Fills the sums of TILE rows, for up to TRELLIS_INPUTS inputs. */
ALWAYS_INLINE void sum_strip(const Problem *p, Tile strip, const RowTask *pairs, int64_t count, TrellisScratch *s, int bits) {
    const uint16_t *tile = (const uint16_t *)(strip.codes + strip.first * row_bytes(p));
    int64_t tiles = p->k / TILE;
    memset(s->sums, 0, (size_t)count * sizeof *s->sums);
    for (int64_t number = 0; number < tiles; number++, tile += TILE * TILE * bits / 16) {
        float scale;
        read_floats(strip.zeros, p->scale_dtype, strip.first / TILE * tiles + number, 1, &scale);
        if (count > 1) decode_tile(tile, s->values, bits);
        for (int64_t i = 0; i < count; i++) {
            const int16_t *x = (const int16_t *)pairs[i].input.values + number * TILE;
            if (count > 1)
                add_decoded(s->values, x, scale * pairs[i].input.scales[number], s->sums[i]);
            else
                add_tile(tile, x, scale * pairs[i].input.scales[number], s->sums[i], bits);
        }
    }
}

static void multiply_trellis(const Problem *p, Tile all, const RowTask *pairs, int64_t count, void *scratch) {
    TrellisScratch *s = scratch;
    for (int64_t start = 0; start < all.rows; start += TILE) {
        Tile strip = part_of(all, start, TILE);
        float row_scales[TILE], totals[TILE];
        read_floats(strip.scales, p->scale_dtype, strip.first, TILE, row_scales);
        for (int64_t done = 0; done < count; done += TRELLIS_INPUTS) {
            int64_t inputs = smaller(TRELLIS_INPUTS, count - done);
            if (p->bits == 2)
                sum_strip(p, strip, pairs + done, inputs, s, 2);
            else if (p->bits == 3)
                sum_strip(p, strip, pairs + done, inputs, s, 3);
            else
                sum_strip(p, strip, pairs + done, inputs, s, 4);
            for (int64_t i = 0; i < inputs; i++) {
                for (int row = 0; row < TILE; row += 4) sum_four(s->sums[i] + row, totals + row);
                hadamard_of_tile(totals);
                for (int row = 0; row < TILE; row++) totals[row] *= row_scales[row];
                finish(p, strip, totals, pairs[done + i].out);
            }
        }
    }
}
