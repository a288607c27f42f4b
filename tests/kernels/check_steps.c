/* The steps of a program, other than packed matmuls, against double arithmetic. */
#include "check.h"
#include "program.h"

static void *held[12];
static int held_count;

/* Contiguous, or with its last two dimensions swapped. */
static View random_view(const int64_t *shape, Dtype dtype, float low, float high, int swapped) {
    View v = {random_floats(shape[0] * shape[1] * shape[2] * shape[3], dtype, low, high),
              dtype,
              {shape[1] * shape[2] * shape[3], shape[2] * shape[3], swapped ? 1 : shape[3], swapped ? shape[2] : 1}};
    held[held_count++] = v.start;
    return v;
}

static double value(const View *v, int64_t a, int64_t b, int64_t c, int64_t d) {
    return v->dtype == BOOL8 ? *element(v, a, b, c, d) : at(element(v, a, b, c, d), v->dtype, 0);
}

static int is_near(const View *v, int64_t a, int64_t b, int64_t c, int64_t d, double expected) {
    double error = fabs(value(v, a, b, c, d) - expected);
    return error <= 3e-6 + fabs(expected) * (v->dtype == F32 ? 3e-6 : v->dtype == F16 ? 6e-4 : 5e-3);
}

static void run(const Isa *isa, Op op, const int64_t *shape, const View *views, int count, const int64_t numbers[5], const Past *past) {
    int64_t words[64] = {op, count, 5, shape[0], shape[1], shape[2], shape[3]}, *next = words + 7;
    for (int i = 0; i < count; i++, next += 7) {
        next[1] = (int64_t)(uintptr_t)views[i].start, next[2] = views[i].dtype;
        memcpy(next + 3, views[i].strides, sizeof views[i].strides);
    }
    for (int i = 0; i < 5; i++) *next++ = numbers[i];
    Call call = {words, next};
    if (past) memcpy(call.pasts, past, sizeof call.pasts);
    if (hfq_run(&call, 1, isa, 1 + (int)draw(40))) abort();
}

#define EACH(index, count) for (int64_t index = 0; index < (count); index++)

static int map_passes(const Isa *isa) {
    Op op = (Op)draw(SILU + 1);
    int64_t shape[] = {1 + draw(2), 1 + draw(2), 1 + draw(3), 1 + draw(draw(4) ? 40 : 600)};
    View v[] = {random_view(shape, (Dtype)draw(3), 0, 0, !draw(3)),
                random_view(shape, (Dtype)draw(3), op == RSQRT ? 0.1f : -9, 9, !draw(3)), random_view(shape, (Dtype)draw(3), 0.5f, 3, 0)};
    if (op == KEEP_WHERE) {
        v[2].dtype = BOOL8;
        EACH(i, shape[0] * shape[1] * shape[2] * shape[3]) v[2].start[i] = (char)draw(2);
    }
    if (draw(2)) v[2].strides[draw(4)] = 0;
    run(isa, op, shape, v, 3, (int64_t[5]){0}, NULL);
    int good = 1;
    EACH(i, shape[0]) EACH(j, shape[1]) EACH(k, shape[2]) EACH(l, shape[3]) {
        double a = value(&v[1], i, j, k, l), b = value(&v[2], i, j, k, l);
        double results[] = {a,
                            a + b,
                            a - b,
                            a * b,
                            a / b,
                            b ? a : 0,
                            fmax(a, b),
                            fmin(a, b),
                            1 / sqrt(fabs(a)),
                            tanh(a),
                            erf(a),
                            1 / (1 + exp(-a)),
                            a / (1 + exp(-a))};
        good &= is_near(&v[0], i, j, k, l, results[op]);
    }
    return good;
}

static int reduction_passes(const Isa *isa) {
    Op op = (Op)(SUM + draw(4));
    int64_t length = 1 + draw(70), count = op == TOP ? 1 + draw((uint32_t)length) : op == SOFTMAX ? length : 1;
    int64_t rows = op == SUM && !draw(4) ? 300 : 3;
    int64_t shape[] = {1, 1, rows, length}, *chosen = held[held_count++] = malloc((size_t)(rows * count * 8));
    View v[] = {random_view((int64_t[]){1, 1, rows, count}, (Dtype)draw(3), 0, 0, draw(2)),
                random_view(shape, (Dtype)draw(3), 0, 4, draw(2)),
                {(char *)chosen, F32, {0}}};
    run(isa, op, shape, v, 3, (int64_t[5]){count}, NULL);
    int good = 1;
    EACH(row, rows) EACH(n, count) {
        double sum = 0, weights = 0, own = value(&v[1], 0, 0, row, op == TOP ? chosen[row * count + n] : n);
        int64_t rank = 0;
        EACH(i, length) {
            double other = value(&v[1], 0, 0, row, i);
            sum += other, weights += exp(other - own);
            rank += other > own || (op == TOP && other == own && i < chosen[row * count + n]);
        }
        good &= is_near(&v[0], 0, 0, row, n, op == SUM ? sum : op == MEAN ? sum / (double)length : op == TOP ? own : 1 / weights);
        good &= op != TOP || rank == n;
    }
    return good;
}

static int dense_passes(const Isa *isa) {
    int64_t m = 1 + draw(5), n = 1 + draw(9), k = 1 + draw(100);
    Dtype dtype = (Dtype)draw(3);
    View v[] = {random_view((int64_t[]){1, 1, m, n}, dtype, 0, 0, 0), random_view((int64_t[]){1, 1, m, k}, dtype, 0, 1, 0),
                random_view((int64_t[]){1, 1, n, k}, dtype, 0, 1, 0)};
    run(isa, DENSE, (int64_t[]){1, m, n, k}, v, 3, (int64_t[5]){0}, NULL);
    int good = 1;
    EACH(i, m) EACH(j, n) {
        double sum = 0;
        EACH(l, k) sum += value(&v[1], 0, 0, i, l) * value(&v[2], 0, 0, j, l);
        good &= is_near(&v[0], 0, 0, i, j, sum);
    }
    return good;
}

/* Whole rows of a table, single entries of each row, and the reverse of that. */
static int indexing_passes(const Isa *isa) {
    int64_t kind = draw(3), rows = 1 + draw(4), width = 1 + draw(9), *ids = held[held_count++] = malloc((size_t)rows * 8);
    Dtype dtype = (Dtype)draw(3);
    View table = random_view((int64_t[]){1, 1, rows, width}, dtype, 0, 1, 0), indices = {(char *)ids, I64, {0, 0, 1, 0}}, spread = table;
    int64_t shape[] = {1, 1, rows, kind ? 1 : width}, size = kind ? width : rows;
    View picked = random_view(shape, dtype, 2, 3, 0);
    EACH(i, rows) ids[i] = (int64_t)draw((uint32_t)size + 2) - 1;
    spread.strides[kind ? 3 : 2] = kind ? 1 : 0;
    View v[] = {kind == 2 ? spread : picked, kind == 2 ? picked : spread, indices};
    run(isa, kind == 2 ? PUT : TAKE, shape, v, 3, (int64_t[5]){size, kind ? 1 : width}, NULL);
    int good = 1;
    EACH(i, rows) EACH(j, shape[3]) {
        int64_t id = ids[i] < 0 ? 0 : smaller(ids[i], size - 1);
        good &= value(&picked, 0, 0, i, j) == value(&table, 0, 0, kind ? i : id, kind ? id : j);
    }
    return good;
}

static View random_mask(int64_t batch, int64_t tokens, int64_t length) {
    View mask = random_view((int64_t[]){batch, 1, tokens, length}, (Dtype)draw(3), -3, 0, 0);
    int64_t is_boolean = draw(2), padding = draw((uint32_t)length + 1);
    if (is_boolean) mask.dtype = BOOL8;
    EACH(i, batch * tokens * length) {
        int is_shown = i >= padding && draw(20);
        if (is_boolean)
            mask.start[i] = (char)is_shown;
        else if (!is_shown && i % length < length - 1)
            write_floats(&(float){-65504}, 1, mask.start, mask.dtype, i);
    }
    return mask;
}

static int attention_passes(const Isa *isa) {
    int64_t batch = 1 + draw(2), shared = 1 + draw(2), heads = shared * (1 + draw(3)), tokens = draw(3) ? 1 : 3;
    int64_t length = tokens + draw(draw(4) ? 20 : 300), size = draw(2) ? 16 : 1 + draw(40), value_size = draw(2) ? size : 1 + draw(40);
    Dtype dtype = (Dtype)draw(3);
    float cap = draw(3) ? 0 : 0.5f;
    View v[] = {random_view((int64_t[]){batch, tokens, heads, value_size}, dtype, 9, 9, 0),
                random_view((int64_t[]){batch, heads, tokens, size}, dtype, -2, 2, 0),
                random_view((int64_t[]){batch, shared, tokens, size}, dtype, -1, 1, 0),
                random_view((int64_t[]){batch, shared, tokens, value_size}, dtype, 0, 1, 0),
                draw(3) ? (View){0} : random_view((int64_t[]){1, 1, 1, heads}, (Dtype)draw(3), -1, 5, 0)};
    Past past = {random_view((int64_t[]){batch, shared, length, size}, dtype, -1, 1, !draw(4)),
                 random_view((int64_t[]){batch, shared, length, value_size}, dtype, 0, 1, 0), .length = length,
                 .empty = (int64_t)draw((uint32_t)(length - tokens) + 2) - 1};
    int64_t read[304], write[3], turn = draw(300);
    if (past.empty >= 0 && !draw(3)) past.read_slots = read, past.write_slots = write;
    EACH(t, length) read[t] = past.read_slots ? (length - t + turn) % length : t;
    EACH(token, tokens) write[token] = past.read_slots ? read[token] : past.empty + token;
    if (draw(3)) past.mask = random_mask(batch, tokens, length);
    if (!draw(3)) past.bias = random_view((int64_t[]){batch, heads, tokens, length}, (Dtype)draw(3), -2, 2, 0);
    int64_t numbers[] = {1, tokens, value_size, bits_of(0.25f), bits_of(cap)};
    run(isa, ATTEND, (int64_t[]){batch, heads, shared, size}, v, 5, numbers, (Past[]){{.length = 0}, past});
    int good = 1;
    EACH(b, batch) EACH(h, heads) EACH(token, tokens) {
        double total = v[4].start ? exp(value(&v[4], 0, 0, 0, h)) : 0, sums[40] = {0};
        int64_t own = h / (heads / shared);
        EACH(t, length) {
            double score = 0, masked = past.mask.start ? value(&past.mask, b, 0, token, t) : 0;
            EACH(i, size) score += 0.25 * value(&v[1], b, h, token, i) * value(&past.keys, b, own, read[t], i);
            score = cap ? cap * tanh(score / cap) : score;
            score += (past.mask.dtype == BOOL8 ? log(masked) : masked) + (past.bias.start ? value(&past.bias, b, h, token, t) : 0);
            total += exp(score);
            EACH(i, value_size) sums[i] += exp(score) * value(&past.values, b, own, read[t], i);
        }
        EACH(i, value_size) good &= is_near(&v[0], b, token, h, i, total ? sums[i] / total : 0);
        if (past.empty < 0) continue;
        EACH(i, size) good &= value(&past.keys, b, own, write[token], i) == value(&v[2], b, own, token, i);
        EACH(i, value_size) good &= value(&past.values, b, own, write[token], i) == value(&v[3], b, own, token, i);
    }
    return good;
}

int steps_pass(const Isa *isa) {
    int (*const checks[])(const Isa *) = {map_passes, reduction_passes, dense_passes, indexing_passes, attention_passes};
    EACH(i, 5) {
        int good = checks[i](isa);
        while (held_count) free(held[--held_count]);
        if (!good) return printf("%s fails the check of steps %d\n", isa->name, (int)i), 0;
    }
    return 1;
}
