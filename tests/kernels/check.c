/* Runs every instruction set on random problems against double arithmetic, without Python, for sanitizers and emulators.
 * Each buffer is exactly as large as its tensor, so that any overrun is caught. */
#include "check.h"
#include "tile_sweep.h"

static uint8_t *random_bytes(int64_t count, int fp8) {
    uint8_t *bytes = malloc((size_t)count);
    for (int64_t i = 0; i < count; i++) bytes[i] = (uint8_t)(fp8 ? draw(127) | draw(2) << 7 : draw(256));
    return bytes;
}

/* Entry `index` of a bit stream whose words are `stride` apart. */
static int field(const uint32_t *words, int64_t stride, int64_t index, int64_t bits) {
    int value = 0;
    for (int64_t bit = 0; bit < bits; bit++)
        value |= (int)(words[(index * bits + bit) / 32 * stride] >> (index * bits + bit) % 32 & 1) << bit;
    return value;
}

static double e4m3(int code) {
    return (code >> 7 ? -1 : 1) * (code & 0x78 ? ldexp(8 + (code & 7), (code >> 3 & 15) - 10) : ldexp(code & 7, -9));
}

static uint8_t *random_block_scales(const Problem *p) {
    int64_t count = p->experts * p->n * block_scale_count(p);
    uint8_t *bytes = malloc((size_t)count);
    for (int64_t i = 0; i < count; i++) bytes[i] = (uint8_t)(p->number == NUMBER_MXFP4 ? 125 + draw(4) : 40 + draw(30));
    return bytes;
}

static double hadamard_entry(int64_t row, int64_t column, int64_t size) {
    return (__builtin_parityll((uint64_t)(row & column & (size - 1))) ? -1 : 1) / sqrt((double)size);
}

static int state_value(int state, int64_t bits) {
    uint32_t product = 16u * (uint32_t)state * (bits == 2 ? 62663 : bits == 3 ? 59651 : 60989);
    return (int)(product & 255) + (int)(product >> 8 & 255) - (int)(product >> 16 & 255) - (int)(product >> 24);
}

static int ring_value(const uint16_t *ring, int64_t row, int64_t bits) {
    int state = 0;
    for (int64_t bit = 0, at = row * bits; bit < STATE_BITS; bit++, at = (at + 1) % (TILE * bits))
        state |= (ring[at / 16 * TILE] >> at % 16 & 1) << bit;
    return state_value(state, bits);
}

/* What matrix `expert` sees of input row `token`. */
static double input(const Problem *p, int64_t token, int64_t expert, int64_t column) {
    if (p->order) return at(p->x, p->dtype, token * p->k + p->order[expert * p->k + column]);
    double sum = 0;
    for (int64_t size = p->rotation ? p->rotation : 1, first = column / size * size, i = first; i < first + size; i++)
        sum += at(p->x, p->dtype, token * p->k + i) * hadamard_entry(i, column, size) *
               (p->column_scales ? at(p->column_scales, p->scale_dtype, expert * p->k + i) : 1);
    return sum;
}

static double weight(const Problem *p, int64_t expert, int64_t row, int64_t column) {
    int64_t groups = group_count(p), group = column / p->group, place = (expert * p->n + row) * groups + group;
    int code = field((const uint32_t *)p->codes + (expert * p->n + row) * row_bytes(p) / 4, 1, column, p->bits);
    if (is_fp4(p)) {
        static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
        int is_mx = p->number == NUMBER_MXFP4,
            block = ((const uint8_t *)p->zeros)[((expert * p->n + row) * p->k + column) / (is_mx ? 32 : 16)];
        double scale = (is_mx ? ldexp(1, block - 127) : e4m3(block)) * at(p->scales, p->scale_dtype, expert * p->n + row);
        return (code >> 3 ? -1 : 1) * sizes[code & 7] * scale;
    }
    double value = code - (1 << (p->bits - 1));
    if (is_fp8(p))
        value = e4m3(code);
    else if (p->zero_kind == ZEROS_FLOAT)
        value = code - at(p->zeros, p->scale_dtype, place);
    else if (p->zero_kind == ZEROS_INT)
        value = code - field((const uint32_t *)p->zeros + expert * ((p->n * p->bits + 31) / 32) * groups + group, groups, row, p->bits);
    return value * at(p->scales, p->scale_dtype, place);
}

static double error_of(const Problem *p) {
    double error = 0, size = 1e-30, *x = malloc((size_t)p->k * sizeof *x);
    for (int64_t pair = 0; pair < p->tokens * p->slots; pair++) {
        int64_t expert = p->ids ? p->ids[pair] : 0;
        for (int64_t column = 0; expert < p->experts && column < p->k; column++) x[column] = input(p, pair / p->slots, expert, column);
        for (int64_t row = 0; row < p->n; row++) {
            double sum = p->bias ? at(p->bias, p->dtype, row) : 0;
            for (int64_t column = 0; expert < p->experts && column < p->k; column++) {
                double term = weight(p, expert, row, column) * x[column];
                sum += term, size += term * term;
            }
            error += pow(at(p->out, p->dtype, pair * p->n + row) - sum, 2);
        }
    }
    free(x);
    return sqrt(error / size);
}

static int matmul_passes(const Isa *isa) {
    int kind = (int)draw(5), routed = !draw(3); /* 0 and 1: weight-only; 2: int8 activations; 3: FP8; 4: FP4 */
    Problem p = {.tokens = 1 + draw(draw(2) ? 3 : 20),
                 .n = 8 + draw(draw(8) ? 60 : 400),
                 .k = 32 * (1 + draw(9)),
                 .bits = 8,
                 .number = kind == 3 ? NUMBER_FP8 : NUMBER_INT};
    p.dtype = (Dtype)draw(3), p.scale_dtype = (Dtype)draw(3), p.experts = routed ? 3 : 1;
    p.rounds = kind == 2 || (is_fp8(&p) && draw(2)), p.group = is_fp8(&p) && draw(2) ? 128 : p.k;
    if (kind < 2) p.bits = 1 + draw(8), p.zero_kind = (Zeros)draw(3), p.group = 32 * (1 + draw(3)), p.k = p.group * (1 + draw(6));
    if (kind == 4) p.bits = 4, p.group = FP4_GROUP, p.number = draw(2) ? NUMBER_NVFP4 : NUMBER_MXFP4;
    int is_static = p.rounds && draw(2);
    int transform = (int)draw(6), is_reordered = transform == 0 && kind < 2;
    p.slots = routed && !is_static && !is_reordered ? 2 : 1;
    p.rotation = transform == 1 && !is_static ? smaller(2 << draw(7), p.k & -p.k) : 0;
    int32_t *order = is_reordered ? malloc((size_t)(p.experts * p.k) * 4) : NULL;
    for (int64_t i = 0; order && i < p.experts * p.k; i++) order[i] = (int32_t)draw((uint32_t)p.k);
    int64_t grid = p.experts * p.n * (is_fp4(&p) ? 1 : group_count(&p)), pairs = p.tokens * p.slots;
    int64_t *ids = routed ? malloc((size_t)pairs * 8) : NULL;
    for (int64_t i = 0; ids && i < pairs; i++) ids[i] = draw(4); /* 3 is outside the stack */
    float peak = is_fp8(&p) ? 448 : 127;
    void *buffers[] = {
        random_floats(p.tokens * p.k, p.dtype, -1, 1),
        random_bytes(p.experts * p.n * row_bytes(&p), is_fp8(&p)),
        random_floats(grid, p.scale_dtype, 0.1f, 0.2f),
        p.zero_kind == ZEROS_FLOAT ? random_floats(grid, p.scale_dtype, 0, (float)(1 << p.bits))
        : p.zero_kind == ZEROS_INT ? random_bytes(p.experts * ((p.n * p.bits + 31) / 32) * group_count(&p) * 4, 0)
        : is_fp4(&p)               ? random_block_scales(&p)
                                   : NULL,
        is_static ? random_floats(p.experts, F32, 1 / peak, 1.2f / peak) : NULL,
        routed ? NULL : random_floats(p.n, p.dtype, -1, 1),
        ids,
        random_floats(pairs * p.n, p.dtype, 9, 10),
        order,
    };
    p.x = buffers[0], p.codes = buffers[1], p.scales = buffers[2], p.zeros = buffers[3];
    p.input_scales = buffers[4], p.bias = buffers[5], p.ids = ids, p.out = buffers[7], p.order = order;
    int good = !hfq_matmul(&p, 1, isa, 1 + (int)draw(40), NULL) && error_of(&p) < (is_fp8(&p) && p.rounds ? 0.06 : 0.015);
    if (!good) printf("%s is off by %g at kind %d, %d bits\n", isa->name, error_of(&p), kind, (int)p.bits);
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i]);
    return good;
}

static int trellis_passes(const Isa *isa) {
    Problem p = {.tokens = 1 + draw(draw(2) ? 2 : 40), .slots = 1, .experts = 2, .n = TILE * (1 + draw(2)), .k = TILE * (1 + draw(3))};
    p.number = NUMBER_TRELLIS, p.bits = 2 + draw(3), p.group = p.k, p.rotation = TILE, p.dtype = (Dtype)draw(3),
    p.scale_dtype = (Dtype)draw(3);
    int64_t tiles = p.k / TILE, *ids = malloc((size_t)p.tokens * 8);
    for (int64_t i = 0; i < p.tokens; i++) ids[i] = draw(2);
    void *buffers[] = {random_floats(p.tokens * p.k, p.dtype, -1, 1),
                       random_bytes(2 * p.n * row_bytes(&p), 0),
                       random_floats(2 * p.n, p.scale_dtype, -1, 1),
                       random_floats(2 * p.n / TILE * tiles, p.scale_dtype, 0.01f, 0.02f),
                       random_floats(2 * p.k, p.scale_dtype, -2, 2),
                       random_floats(p.tokens * p.n, p.dtype, 9, 10),
                       ids};
    p.x = buffers[0], p.codes = buffers[1], p.scales = buffers[2], p.zeros = buffers[3], p.column_scales = buffers[4], p.out = buffers[5],
    p.ids = ids;
    int status = hfq_matmul(&p, 1, isa, 1 + (int)draw(5), NULL);
    double error = 0, size = 0;
    for (int64_t token = 0; token < p.tokens; token++)
        for (int64_t first = 0, strip = ids[token] * p.n / TILE; first < p.n; first += TILE, strip++) {
            double sums[TILE] = {0};
            for (int64_t column = 0; column < p.k; column++) {
                int64_t tile = strip * tiles + column / TILE;
                const uint16_t *ring = (const uint16_t *)p.codes + tile * 4 * p.bits * TILE + column % TILE;
                double x = input(&p, token, ids[token], column) * at(p.zeros, p.scale_dtype, tile);
                for (int row = 0; row < TILE; row++) sums[row] += x * ring_value(ring, row, p.bits);
            }
            for (int row = 0; row < TILE; row++) {
                double sum = 0;
                for (int i = 0; i < TILE; i++)
                    sum += sums[i] * hadamard_entry(i, row, TILE) * at(p.scales, p.scale_dtype, strip * TILE + row);
                error += pow(at(p.out, p.dtype, token * p.n + first + row) - sum, 2), size += sum * sum;
            }
        }
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i]);
    if (!(error < 1e-4 * size)) printf("%s is off by %g on a trellis of %d bits\n", isa->name, sqrt(error / size), (int)p.bits);
    return !status && error < 1e-4 * size;
}

/* Targets that lie exactly on rings must be found again. */
static int search_passes(const Isa *isa, int64_t bits) {
    uint16_t *given = (uint16_t *)random_bytes(8 * bits * TILE, 0), *found = malloc((size_t)(8 * bits * TILE));
    float *targets = malloc(TILE * TILE * 4), *weights = malloc(TILE * TILE * 4), *ldl = calloc(TILE * TILE, 4), scale = 1;
    int16_t *book = malloc(2 << STATE_BITS);
    for (int state = 0; state < 1 << STATE_BITS; state++) book[state] = (int16_t)(state_value(state, bits) * SEARCH_UNIT);
    for (int i = 0; i < TILE * TILE; i++) targets[i] = weights[i] = (float)ring_value(given + i / TILE, i % TILE, bits);
    int good = !hfq_sweep_tiles(&(TileSweep){targets, weights, ldl, &scale, book, found, TILE, TILE, bits}, isa, 2);
    good &= !memcmp(given, found, (size_t)(8 * bits * TILE));
    if (!good) printf("%s does not find rings of %d bits\n", isa->name, (int)bits);
    free(given), free(found), free(targets), free(weights), free(ldl), free(book);
    return good;
}

/* Threads may run in any order, and one may do the work of several. */
static int32_t backwards(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *), void *context) {
    for (int64_t first; end > begin; end = first) run(first = end - smaller(grain + draw(2), end - begin), end, context);
    return 0;
}

/* An argument names the one instruction set to run. */
int main(int given, char **arguments) {
    const Isa *isas[MOST_ISAS];
    hfq_parallel_for = backwards;
    for (int i = 0, count = hfq_supported_isas(isas); i < count; i++) {
        if (given > 1 && strcmp(arguments[1], isas[i]->name)) continue;
        for (int trial = 0; trial < 200; trial++)
            if (!matmul_passes(isas[i]) || !steps_pass(isas[i])) return 1;
        for (int trial = 0; trial < 12; trial++)
            if (!trellis_passes(isas[i]) || (trial < 3 && !search_passes(isas[i], 2 + trial))) return 1;
        puts(isas[i]->name);
    }
    return 0;
}
