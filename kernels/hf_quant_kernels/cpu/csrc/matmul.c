/* Rounds the inputs, groups them by expert, and shares the weight's tiles among threads. */
#include <stdlib.h>
#include <string.h>

#include "problem.h"

#ifdef HFQ_X86
#include "x86.h"
#endif

enum { TASK_WORK = 1 << 15 }; /* multiplications, below which handing a task out costs too large a share */
enum { ROUNDING_WORK = 16 };  /* multiplications that take as long as rounding one input */
/* Of the codes that a thread fetches while it waits: at first, at each later turn, and in all, which its own cache must hold. */
enum { FIRST_BYTES = 4096, PIECE_BYTES = 1024, MOST_FETCHED = 256 << 10 };

int hfq_prefetch = PREFETCH_L1;

int hfq_known_prefetch(void) {
#ifdef HFQ_X86
    /* Zen 3 and 4 are one family, and only Zen 4 has AVX-512. Reading once keeps Python in Zen 3's last cache. */
    if (x86_is_amd() && x86_family() == 0x19) return hfq_avx512_vnni.supported() ? PREFETCH_L2 : PREFETCH_ONCE;
    if (x86_is_amd() && x86_family() == 0x1a) return PREFETCH_L1; /* Zen 5 */
#endif
    return -1;
}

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

static int64_t values_bytes(const Problem *p) { return round_up(is_fp8(p) ? 4 * p->k : is_trellis(p) ? 2 * p->k : p->k, 2 * SLACK); }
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

/* Of a matrix's first `rows` rows. */
static int64_t grid_bytes(const Problem *p, int64_t rows) { return rows * (is_fp4(p) ? 1 : group_count(p)) * dtype_size(p->scale_dtype); }
static int64_t zeros_bytes(const Problem *p, int64_t rows) {
    if (is_fp4(p)) return rows * block_scale_count(p);
    if (is_trellis(p)) return rows / TILE * (p->k / TILE) * dtype_size(p->scale_dtype);
    return p->zero_kind == ZEROS_INT ? round_up(rows * p->bits, 32) / 8 * group_count(p) : grid_bytes(p, rows);
}

static Tile tile_at(const Problem *p, int64_t expert, int64_t first, int64_t rows) {
    return (Tile){(const uint8_t *)p->codes + expert * p->n * row_bytes(p), (const char *)p->scales + expert * grid_bytes(p, p->n),
                  p->zeros ? (const char *)p->zeros + expert * zeros_bytes(p, p->n) : NULL, first, smaller(rows, p->n - first)};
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
    const Job *j = job;
    const Problem *p = j->problems;
    Input input = input_at(p, j->inputs, token);
    memset(input.values, 0, (size_t)input_bytes(p));
    int64_t expert = p->ids && p->ids[token] >= 0 && p->ids[token] < p->experts ? p->ids[token] : 0;
    const void *x = (const char *)p->x + token * p->k * dtype_size(p->dtype);
    if (transforms_inputs(p)) {
        float *spare = (float *)(j->scratches + (size_t)thread * j->scratch_bytes), *transformed = spare + 2 * p->k;
        j->isa->rotated->transform_input(p, x, expert, spare, transformed);
        x = transformed;
    }
    if (is_trellis(p))
        j->isa->rotated->round_for_trellis(p, x, input);
    else
        j->isa->round_input(p, x, p->input_scales ? p->input_scales[expert] : 1, input);
}

/* A thread's own memory, which first serves to transform the inputs. */
static size_t scratch_bytes(const Problem *p, const Isa *isa) {
    size_t to_multiply = is_trellis(p) ? isa->rotated->trellis_scratch_bytes : isa->scratch_bytes(p);
    size_t to_transform = transforms_inputs(p) ? 3 * (size_t)p->k * sizeof(float) : 0;
    return (size_t)round_up((int64_t)(to_multiply > to_transform ? to_multiply : to_transform), 64);
}

static int64_t tile_rows(const Problem *p, const Isa *isa) { return is_trellis(p) ? TILE : isa->tile_rows; }

/* Few inputs make a tile quick, so a task takes several. */
static int64_t task_rows(const Problem *p, const Isa *isa) {
    return tile_rows(p, isa) * (1 + TASK_WORK / (tile_rows(p, isa) * p->k * p->tokens));
}

static void prepare_scratch(const void *job, int thread) {
    const Job *j = job;
    if (!is_trellis(j->problems)) j->isa->prepare(j->problems, j->scratches + (size_t)thread * j->scratch_bytes);
}

static void multiply_part(const void *job, int64_t task, int thread) {
    const Job *j = job;
    int64_t expert = j->active[task / j->all_parts], start = expert ? j->ends[expert - 1] : 0, part = task % j->all_parts, i = 0;
    while (part >= j->parts[i]) part -= j->parts[i++];
    const Problem *p = j->problems + i;
    (is_trellis(p) ? j->isa->rotated->multiply_trellis : j->isa->multiply)(
        p, tile_at(p, expert, part * j->rows, j->rows), j->pairs + i * p->tokens * p->slots + start, j->ends[expert] - start,
        j->scratches + (size_t)thread * j->scratch_bytes);
}

static Job divide(const Problem *p, int count, const Isa *isa) {
    Job j = {p, isa, .rows = p->tokens ? task_rows(p, isa) : 1};
    for (int i = 0; i < count; i++) j.all_parts += j.parts[i] = (p[i].n + j.rows - 1) / j.rows;
    return j;
}

static int64_t multiplications(const Job *j) { return j->problems->tokens * j->problems->slots * j->all_parts * j->rows * j->problems->k; }

static void fetch_bytes(const void *start, int64_t first, int64_t end) {
    for (int64_t at = first; start && at < end; at += 64) __builtin_prefetch(past_by(start, at));
}

int hfq_fetch_weights(const Problem *p, int count, const Isa *isa, int threads, int thread, int64_t turn) {
    Job j = divide(p, count, isa);
    threads = (int)smaller(threads_for(multiplications(&j), threads), j.all_parts);
    int64_t rows = 1 + PIECE_BYTES / row_bytes(p);                                                   /* of a piece */
    if (p->experts > 1 || thread >= threads || turn * rows * row_bytes(p) >= MOST_FETCHED) return 0; /* experts are yet to be chosen */
    int64_t row = first_task(j.all_parts, thread, threads) * j.rows + turn * rows;
    if (row >= first_task(j.all_parts, thread + 1, threads) * j.rows) return 0;
    for (const int64_t *parts = j.parts; row >= *parts * j.rows; parts++, p++) row -= *parts * j.rows;
    /* A kernel reads a whole tile's scales before any of its codes, and then prefetches by itself. */
    int64_t end = row + (turn ? rows : tile_rows(p, isa));
    fetch_bytes(p->scales, grid_bytes(p, row), grid_bytes(p, end));
    fetch_bytes(p->zeros, zeros_bytes(p, row), zeros_bytes(p, end));
    fetch_bytes(p->codes, row * row_bytes(p), row * row_bytes(p) + (turn ? rows * row_bytes(p) : FIRST_BYTES));
    return 1;
}

static int are_equal(const uint8_t *a, const uint8_t *b, int64_t count) {
    if (!a || !b) return a == b;
    uint8_t differences = 0;
    for (int64_t i = 0; i < count; i++) differences |= a[i] ^ b[i];
    return !differences;
}

/* Compared at each call, since a recording follows tensors that are edited in place. */
static int transform_alike(const Problem *a, const Problem *b) {
    if (a->column_scales && a->scale_dtype != b->scale_dtype) return 0;
    return are_equal((const uint8_t *)a->order, (const uint8_t *)b->order, a->experts * a->k * 4) &&
           are_equal(a->column_scales, b->column_scales, a->experts * a->k * dtype_size(a->scale_dtype));
}

int hfq_matmul(const Problem *p, int count, const Isa *isa, int threads, Team *team) {
    for (int i = 1; i < count; i++)
        if (!transform_alike(p, p + i)) return hfq_matmul(p, i, isa, threads, team) | hfq_matmul(p + i, count - i, isa, threads, team);
    int64_t total = p->tokens * p->slots;
    Job j = divide(p, count, isa);
    if (!total || !j.all_parts) return 0;
    threads = threads_for(multiplications(&j), threads);
    j.scratch_bytes = scratch_bytes(p, isa);
    size_t inputs_bytes = (size_t)(p->tokens * input_bytes(p)), scratches_bytes = (size_t)threads * j.scratch_bytes;
    void *memory =
        malloc(64 + inputs_bytes + scratches_bytes + (size_t)(count * total) * sizeof(RowTask) + 2 * (size_t)p->experts * sizeof(int64_t));
    if (!memory) return -1;
    j.inputs = on_cache_line(memory), j.scratches = j.inputs + inputs_bytes;
    RowTask *pairs = (RowTask *)(j.scratches + scratches_bytes);
    int64_t *ends = (int64_t *)(pairs + count * total), *active = ends + p->experts, active_count = 0;
    for (int i = 0; i < count; i++) active_count = route(p + i, j.inputs, pairs + i * total, ends, active);
    j.pairs = pairs, j.ends = ends, j.active = active;
    hfq_share((Tasks){NULL, round_token, &j, p->tokens}, threads_for(ROUNDING_WORK * p->tokens * p->k, threads), team);
    hfq_share((Tasks){prepare_scratch, multiply_part, &j, active_count * j.all_parts}, threads, team);
    free(memory);
    return 0;
}
