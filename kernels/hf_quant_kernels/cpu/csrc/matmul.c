/* Rounds the inputs, groups them by expert, and shares the weight's tiles among threads. */
#include <stdlib.h>
#include <string.h>

#include "problem.h"

enum { TASK_WORK = 1 << 15 }; /* multiplications, below which handing a task out costs too large a share */
enum { ROUNDING_WORK = 16 };  /* multiplications that take as long as rounding one input */

int hfq_supported_isas(const Isa **isas) {
    const Isa *const built[MOST_ISAS] = {
#if defined(HFQ_X86)
        hfq_avx512_bf16(), &hfq_avx512_vnni, &hfq_avx2,
#elif defined(HFQ_ARM)
        &hfq_neon_dot,
#endif
        &hfq_portable};
    int count = 0;
    for (int i = 0; i < MOST_ISAS && built[i]; i++)
        if (built[i]->supported()) isas[count++] = built[i];
    return count;
}

static int64_t values_bytes(const Problem *p) { return round_up(is_fp8(p) ? 4 * p->k : p->k, 2 * SLACK); }
static int64_t scales_bytes(const Problem *p) { return round_up(4 * (p->k / (is_fp4(p) ? FP4_GROUP : BLOCK)) + SLACK, 64); }
static int64_t input_bytes(const Problem *p) { return values_bytes(p) + 2 * scales_bytes(p); }

static Input input_at(const Problem *p, char *inputs, int64_t token) {
    char *start = inputs + token * input_bytes(p), *scales = start + values_bytes(p);
    return (Input){(int8_t *)start, (float *)scales, (float *)(scales + scales_bytes(p))};
}

/* A counting sort: expert e gets pairs[ends[e - 1]..ends[e]). Returns how many experts `active` lists. */
static int64_t route(const Problem *p, char *inputs, RowTask *pairs, int64_t *ends, int64_t *active) {
    int64_t total = p->tokens * p->slots, out_bytes = p->n * dtype_size(p->dtype), count = 0;
    memset(ends, 0, (size_t)p->experts * sizeof *ends);
    for (int64_t i = 0; i < total; i++) {
        int64_t expert = p->ids ? p->ids[i] : 0;
        if (expert >= 0 && expert < p->experts) ends[expert]++;
    }
    for (int64_t expert = 0, start = 0; expert < p->experts; expert++) {
        int64_t size = ends[expert];
        if (size) active[count++] = expert;
        ends[expert] = start, start += size;
    }
    for (int64_t i = 0; i < total; i++) {
        int64_t expert = p->ids ? p->ids[i] : 0;
        char *out = (char *)p->out + i * out_bytes;
        if (expert >= 0 && expert < p->experts)
            pairs[ends[expert]++] = (RowTask){input_at(p, inputs, i / p->slots), out};
        else
            memset(out, 0, (size_t)out_bytes);
    }
    return count;
}

static Tile tile_at(const Problem *p, int64_t expert, int64_t first, int64_t rows) {
    int64_t groups = group_count(p), grid_bytes = p->n * groups * dtype_size(p->scale_dtype);
    int64_t zeros_bytes = p->zero_kind == ZEROS_INT ? round_up(p->n * p->bits, 32) / 8 * groups : grid_bytes;
    if (is_fp4(p)) grid_bytes = p->n * dtype_size(p->scale_dtype), zeros_bytes = p->n * block_scale_count(p);
    return (Tile){(const uint8_t *)p->codes + expert * p->n * row_bytes(p), (const char *)p->scales + expert * grid_bytes,
                  p->zeros ? (const char *)p->zeros + expert * zeros_bytes : NULL, first, smaller(rows, p->n - first)};
}

/* What the tasks of one call read. */
typedef struct {
    const Problem *problems;
    const Isa *isa;
    char *inputs, *scratches;
    size_t scratch_bytes;
    const RowTask *pairs;
    const int64_t *ends, *active;
    int64_t rows, parts[MOST_JOINED], all_parts; /* a task takes `rows` of a matrix, which is one of its parts */
} Job;

static void round_token(const void *job, int64_t token, int thread) {
    (void)thread;
    const Job *j = job;
    const Problem *p = j->problems;
    Input input = input_at(p, j->inputs, token);
    memset(input.values, 0, (size_t)input_bytes(p));
    int64_t expert = p->ids ? p->ids[token] : 0;
    float static_scale = p->input_scales && expert >= 0 && expert < p->experts ? p->input_scales[expert] : 1;
    j->isa->round_input(p, (const char *)p->x + token * p->k * dtype_size(p->dtype), static_scale, input);
}

/* Few inputs make a tile quick, so a task takes several. */
static int64_t task_rows(const Problem *p, const Isa *isa) {
    return isa->tile_rows * (1 + TASK_WORK / (isa->tile_rows * p->k * p->tokens));
}

static void prepare_scratch(const void *job, int thread) {
    const Job *j = job;
    j->isa->prepare(j->problems, j->scratches + (size_t)thread * j->scratch_bytes);
}

static void multiply_part(const void *job, int64_t task, int thread) {
    const Job *j = job;
    int64_t expert = j->active[task / j->all_parts], start = expert ? j->ends[expert - 1] : 0, part = task % j->all_parts, i = 0;
    while (part >= j->parts[i]) part -= j->parts[i++];
    const Problem *p = j->problems + i;
    j->isa->multiply(p, tile_at(p, expert, part * j->rows, j->rows), j->pairs + i * p->tokens * p->slots + start, j->ends[expert] - start,
                     j->scratches + (size_t)thread * j->scratch_bytes);
}

int hfq_matmul(const Problem *p, int count, const Isa *isa, int threads) {
    int64_t total = p->tokens * p->slots;
    Job j = {p, isa, .rows = total ? task_rows(p, isa) : 1, .scratch_bytes = (size_t)round_up((int64_t)isa->scratch_bytes(p), 64)};
    for (int i = 0; i < count; i++) j.all_parts += j.parts[i] = (p[i].n + j.rows - 1) / j.rows;
    if (!total || !j.all_parts) return 0;
    threads = threads_for(total * j.all_parts * j.rows * p->k, threads);
    size_t inputs_bytes = (size_t)(p->tokens * input_bytes(p)), scratches_bytes = (size_t)threads * j.scratch_bytes;
    void *memory =
        malloc(64 + inputs_bytes + scratches_bytes + (size_t)(count * total) * sizeof(RowTask) + 2 * (size_t)p->experts * sizeof(int64_t));
    if (!memory) return -1;
    j.inputs = on_cache_line(memory), j.scratches = j.inputs + inputs_bytes;
    RowTask *pairs = (RowTask *)(j.scratches + scratches_bytes);
    int64_t *ends = (int64_t *)(pairs + count * total), *active = ends + p->experts, active_count = 0;
    for (int i = 0; i < count; i++) active_count = route(p + i, j.inputs, pairs + i * total, ends, active);
    j.pairs = pairs, j.ends = ends, j.active = active;
    hfq_share((Tasks){NULL, round_token, &j, p->tokens}, threads_for(ROUNDING_WORK * p->tokens * p->k, threads));
    hfq_share((Tasks){prepare_scratch, multiply_part, &j, active_count * j.all_parts}, threads);
    free(memory);
    return 0;
}
