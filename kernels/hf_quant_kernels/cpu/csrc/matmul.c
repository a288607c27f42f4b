/* Rounds the inputs, groups them by expert, and shares the weight's tiles among threads. */
#include <stdlib.h>
#include <string.h>

#include "problem.h"

enum { TASK_WORK = 1 << 15 }; /* multiplications, below which handing a task out costs too large a share */

int hfq_supported_isas(const Isa **isas) {
    const Isa *const built[MOST_ISAS] = {
#if defined(HFQ_X86)
        &hfq_avx512_vnni, &hfq_avx2,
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

static void round_token(const Problem *p, const Isa *isa, char *inputs, int64_t token) {
    Input input = input_at(p, inputs, token);
    memset(input.values, 0, (size_t)input_bytes(p));
    int64_t expert = p->ids ? p->ids[token] : 0;
    float static_scale = p->input_scales && expert >= 0 && expert < p->experts ? p->input_scales[expert] : 1;
    isa->round_input(p, (const char *)p->x + token * p->k * dtype_size(p->dtype), static_scale, input);
}

/* Few inputs make a tile quick, so a task takes several. */
static int64_t task_rows(const Problem *p, const Isa *isa) {
    return isa->tile_rows * (1 + TASK_WORK / (isa->tile_rows * p->k * p->tokens));
}

/* A thread's own run of tasks, on a cache line of its own. */
typedef struct {
    int64_t next, end, padding[6];
} Queue;

int hfq_matmul(const Problem *p, int count, const Isa *isa, int threads) {
    int64_t total = p->tokens * p->slots, rows = total ? task_rows(p, isa) : 1, each[MOST_JOINED], tiles = 0;
    for (int i = 0; i < count; i++) tiles += each[i] = (p[i].n + rows - 1) / rows;
    if (!total || !tiles) return 0;
    threads = threads_for(total * tiles * rows * p->k, threads);
    size_t scratch_bytes = (size_t)round_up((int64_t)isa->scratch_bytes(p), 64);
    size_t inputs_bytes = (size_t)(p->tokens * input_bytes(p));
    char *memory = malloc(64 + inputs_bytes + (size_t)threads * (scratch_bytes + sizeof(Queue)) +
                          (size_t)(count * total) * sizeof(RowTask) + 2 * (size_t)p->experts * sizeof(int64_t));
    if (!memory) return -1;
    char *inputs = memory + (64 - (uintptr_t)memory % 64), *scratches = inputs + inputs_bytes;
    Queue *queues = (Queue *)(scratches + (size_t)threads * scratch_bytes);
    RowTask *pairs = (RowTask *)(queues + threads);
    int64_t *ends = (int64_t *)(pairs + count * total), *active = ends + p->experts, tasks = 0;
    for (int i = 0; i < count; i++) tasks = route(p + i, inputs, pairs + i * total, ends, active) * tiles;
    for (int i = 0; i < threads; i++) queues[i].next = tasks * i / threads, queues[i].end = tasks * (i + 1) / threads;
    if (p->tokens == 1) round_token(p, isa, inputs, 0); /* which spares the threads a barrier */

#pragma omp parallel num_threads(threads)
    {
        int me = omp_get_thread_num();
        void *scratch = scratches + (size_t)me * scratch_bytes;
        isa->prepare(p, scratch);
        if (p->tokens > 1) {
#pragma omp for schedule(static)
            for (int64_t token = 0; token < p->tokens; token++) round_token(p, isa, inputs, token);
        }
        /* Its own run keeps a thread's reads sequential. Helping with the others' then evens out the finish. */
        for (int turn = 0; turn < threads; turn++) {
            Queue *queue = queues + (me + turn) % threads;
            for (int64_t task; (task = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->end;) {
                int64_t expert = active[task / tiles], start = expert ? ends[expert - 1] : 0, number = task % tiles, i = 0;
                while (number >= each[i]) number -= each[i++];
                isa->multiply(p + i, tile_at(p + i, expert, number * rows, rows), pairs + i * total + start, ends[expert] - start, scratch);
            }
        }
    }
    free(memory);
    return 0;
}
