/* Runs every instruction set on random problems against double arithmetic, without Python, for sanitizers and emulators.
 * Each buffer is exactly as large as its tensor, so that any overrun is caught. */
#include "check.h"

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
    double error = 0, size = 1e-30;
    for (int64_t pair = 0; pair < p->tokens * p->slots; pair++)
        for (int64_t row = 0; row < p->n; row++) {
            int64_t expert = p->ids ? p->ids[pair] : 0;
            double sum = p->bias ? at(p->bias, p->dtype, row) : 0;
            for (int64_t column = 0; expert < p->experts && column < p->k; column++) {
                double term = weight(p, expert, row, column) * at(p->x, p->dtype, pair / p->slots * p->k + column);
                sum += term, size += term * term;
            }
            error += pow(at(p->out, p->dtype, pair * p->n + row) - sum, 2);
        }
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
    p.slots = routed && !is_static ? 2 : 1;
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
    };
    p.x = buffers[0], p.codes = buffers[1], p.scales = buffers[2], p.zeros = buffers[3];
    p.input_scales = buffers[4], p.bias = buffers[5], p.ids = ids, p.out = buffers[7];
    int good = !hfq_matmul(&p, 1, isa, 1 + (int)draw(40), NULL) && error_of(&p) < (is_fp8(&p) && p.rounds ? 0.06 : 0.015);
    if (!good) printf("%s is off by %g at kind %d, %d bits\n", isa->name, error_of(&p), kind, (int)p.bits);
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i]);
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
        puts(isas[i]->name);
    }
    return 0;
}
