/* FP8 weights times float inputs, over the same primitives as vector.h. Few inputs decode the codes in registers;
 * many share rows that are decoded once into the cache. */

enum { FP8_ROWS = 4, FP8_DECODE_FROM = 4 };

static size_t fp8_scratch_bytes(const Problem *p) { return 4 * (size_t)(FP8_ROWS * p->k + TILE_ROWS * group_count(p)); }

static void fp8_gemv(const Problem *p, const uint8_t *const *rows, const float *const *scales, const float *x, float *totals) {
    vf sums[FP8_ROWS];
    UNROLL for (int r = 0; r < FP8_ROWS; r++) sums[r] = splat_f(0);
    for (int64_t g = 0, i = 0; i < p->k; g++) {
        vf dots[FP8_ROWS][2];
        UNROLL for (int r = 0; r < FP8_ROWS; r++) dots[r][0] = dots[r][1] = splat_f(0);
        for (int64_t end = smaller(i + p->group, p->k); i < end; i += 2 * LANES) {
            UNROLL for (int line = 0; line < 2 * LANES * FP8_ROWS; line += 64)
                __builtin_prefetch(past_by(rows[0], FP8_ROWS * (p->k + i) + line));
            UNROLL for (int r = 0; r < FP8_ROWS; r++) UNROLL for (int h = 0; h < 2; h++) dots[r][h] =
                fmadd(load_fp8(rows[r] + i + h * LANES), load_f(x + i + h * LANES), dots[r][h]);
        }
        UNROLL for (int r = 0; r < FP8_ROWS; r++) sums[r] = fmadd(dots[r][0] + dots[r][1], splat_f(scales[r][g]), sums[r]);
    }
    UNROLL for (int r = 0; r < FP8_ROWS; r++) totals[r] = sum_lanes(sums[r]);
}

/* FP8_ROWS decoded rows times FP8_INPUTS inputs, into columns [first, first + FP8_ROWS) of `totals`. */
static void fp8_gemm(const Problem *p, const float *dense, const RowTask *pairs, float (*totals)[TILE_ROWS], int64_t first) {
    vf sums[FP8_INPUTS][FP8_ROWS];
    UNROLL for (int m = 0; m < FP8_INPUTS; m++) UNROLL for (int r = 0; r < FP8_ROWS; r++) sums[m][r] = splat_f(0);
    for (int64_t i = 0; i < p->k; i += LANES) UNROLL for (int m = 0; m < FP8_INPUTS; m++) {
            vf x = load_f((const float *)pairs[m].input.values + i);
            UNROLL for (int r = 0; r < FP8_ROWS; r++) sums[m][r] = fmadd(load_f(dense + r * p->k + i), x, sums[m][r]);
        }
    UNROLL for (int m = 0; m < FP8_INPUTS; m++) UNROLL for (int r = 0; r < FP8_ROWS; r++) totals[m][first + r] = sum_lanes(sums[m][r]);
}

static void multiply_fp8(const Problem *p, Tile tile, const RowTask *pairs, int64_t count, void *scratch) {
    enum { RESIDENT = 32 }; /* inputs that stay in the second-level cache while the tile's rows pass */
    int64_t groups = group_count(p);
    float *dense = scratch, *all_scales = dense + FP8_ROWS * p->k;
    read_floats(tile.scales, p->scale_dtype, tile.first * groups, tile.rows * groups, all_scales);
    for (int64_t i = 0; i < tile.rows * groups; i++) all_scales[i] *= FP8_AS_HALF;
    for (; count > 0; count -= RESIDENT, pairs += RESIDENT) {
        int64_t inputs = smaller(count, RESIDENT);
        float totals[RESIDENT][TILE_ROWS];
        for (int64_t first = 0; first < tile.rows; first += FP8_ROWS) {
            const uint8_t *rows[FP8_ROWS];
            const float *scales[FP8_ROWS];
            int64_t done = 0;
            for (int r = 0; r < FP8_ROWS; r++) {
                int64_t row = smaller(first + r, tile.rows - 1); /* a short tile repeats its last row */
                rows[r] = tile.codes + (tile.first + row) * p->k, scales[r] = all_scales + row * groups;
            }
            if (inputs >= FP8_DECODE_FROM) {
                for (int r = 0; r < FP8_ROWS; r++)
                    for (int64_t g = 0, i = 0; i < p->k; g++)
                        for (int64_t end = smaller(i + p->group, p->k); i < end; i += LANES)
                            store_f(dense + r * p->k + i, load_fp8(rows[r] + i) * splat_f(scales[r][g]));
                for (; done + FP8_INPUTS <= inputs; done += FP8_INPUTS) fp8_gemm(p, dense, pairs + done, totals + done, first);
            }
            for (; done < inputs; done++) fp8_gemv(p, rows, scales, (const float *)pairs[done].input.values, totals[done] + first);
        }
        for (int64_t m = 0; m < inputs; m++) finish(p, tile, totals[m], pairs[m].out);
    }
}
