/* A few inputs times weights that stay in floating point, such as a router's or the head's. */

enum { PAIR = 2 * LANES, DENSE_INPUTS = 2, DENSE_AHEAD = 2048 /* bytes */ };
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

/* PAIR weights. Of bfloat16 ones, the first vector gets the even and the second the odd: see run_dense(). */
ALWAYS_INLINE void load_pair(const char *from, Dtype dtype, vf *first, vf *second) {
    if (dtype == BF16) {
        vu words;
        memcpy(&words, from, sizeof words);
        *first = (vf)(words << 16), *second = (vf)(words & 0xffff0000);
        return;
    }
    float wide[PAIR];
    if (dtype == F16) read_floats(from, F16, 0, PAIR, wide), from = (const char *)wide;
    *first = load_f((const float *)from), *second = load_f((const float *)from + LANES);
}

/* Adds the PAIR weights at `offset` bytes into each row, times the inputs' values from number `at` on. */
ALWAYS_INLINE void dense_step(const char *const *rows, int64_t offset, const float *x, int64_t room, int64_t at, Dtype dtype, int inputs,
                              vf sums[][DENSE_ROWS]) {
    const float *even = x + (dtype == BF16 ? at / 2 : at), *odd = even + (dtype == BF16 ? room / 2 : LANES);
    UNROLL for (int r = 0; r < DENSE_ROWS; r++) {
        vf first, second;
        load_pair(rows[r] + offset, dtype, &first, &second);
        UNROLL for (int i = 0; i < inputs; i++) {
            sums[i][r] = fmadd(second, load_f(odd + i * room), fmadd(first, load_f(even + i * room), sums[i][r]));
        }
    }
}

/* Fills totals[inputs][DENSE_ROWS]. Meanwhile it fetches as many bytes as it reads, from `ahead` on. */
ALWAYS_INLINE void dense_as(const char *const *rows, const void *ahead, const float *x, int64_t width, Dtype dtype, int inputs,
                            float totals[][DENSE_ROWS]) {
    const Prefetch hint = current_prefetch();
    int64_t room = round_up(width, SLACK), size = dtype_size(dtype), at = 0;
    vf sums[DENSE_INPUTS][DENSE_ROWS] = {0};
    for (; at + PAIR <= width; at += PAIR) {
        UNROLL for (int line = 0; line < DENSE_ROWS * PAIR * size; line += 64) fetch(past_by(ahead, DENSE_ROWS * at * size + line), hint);
        dense_step(rows, at * size, x, room, at, dtype, inputs, sums);
    }
    if (at < width) {
        _Alignas(float) char padded[DENSE_ROWS][PAIR * sizeof(float)] = {0}; /* char, since it is read as any dtype */
        const char *rest[DENSE_ROWS];
        for (int r = 0; r < DENSE_ROWS; r++) rest[r] = memcpy(padded[r], rows[r] + at * size, (size_t)((width - at) * size));
        dense_step(rest, 0, x, room, at, dtype, inputs, sums);
    }
    UNROLL for (int i = 0; i < inputs; i++) sum_four(sums[i], totals[i]);
}

/* DENSE_ROWS columns of the output, from `first` on. */
static void dense_rows(const int64_t *shape, const View *v, const float *x, int64_t first) {
    int64_t count = smaller(DENSE_ROWS, shape[2] - first), width = shape[3];
    Dtype dtype = v[2].dtype;
    const char *rows[DENSE_ROWS];
    for (int r = 0; r < DENSE_ROWS; r++) rows[r] = element(&v[2], 0, 0, first + smaller(r, count - 1), 0);
    const void *ahead = past_by(rows[0], DENSE_ROWS * width * dtype_size(dtype) + DENSE_AHEAD);
    for (int64_t m = 0; m < shape[1]; m += DENSE_INPUTS, x += DENSE_INPUTS * round_up(width, SLACK)) {
        int64_t inputs = smaller(DENSE_INPUTS, shape[1] - m);
        float totals[DENSE_INPUTS][DENSE_ROWS];
#define CASE(kind) \
    case kind: \
        if (inputs == 1) \
            dense_as(rows, ahead, x, width, kind, 1, totals); \
        else \
            dense_as(rows, ahead, x, width, kind, DENSE_INPUTS, totals); \
        break;
        switch (dtype) {
            CASE(BF16)
            CASE(F16)
        default:
            CASE(F32)
        }
#undef CASE
        for (int64_t i = 0; i < inputs; i++) scatter(totals[i], count, element(&v[0], 0, 0, m + i, first), v[0].dtype, v[0].strides[3]);
    }
}
