/* Runs a recorded program, and shares its matmuls among threads. */
#include <stdlib.h>

#include "program.h"
#include "scalar.h"

typedef struct {
    Call *calls, *end;
    const Isa *isa;
    int threads, status;
} Run;

static const Operand *operands_of(const Step *step) { return (const Operand *)(step + 1); }
static const int64_t *numbers_of(const Step *step) { return (const int64_t *)(operands_of(step) + step->operands); }
static const int64_t *end_of(const Step *step) { return numbers_of(step) + step->numbers; }

/* A PACKED step's weights, without its operands. Returns how many there are. */
static int problems_of(const Step *step, Problem *problems) {
    int count = (int)step->numbers / WEIGHT_WORDS;
    for (int i = 0; i < count; i++) {
        problems[i] = problem_for(numbers_of(step) + i * WEIGHT_WORDS);
        problems[i].tokens = step->shape[2], problems[i].slots = step->shape[3];
    }
    return count;
}

static const Step *packed_after(const Run *run, const Call *call, const Step *step) {
    for (const int64_t *words = end_of(step);; words = end_of((const Step *)words)) {
        while (words >= call->end) {
            if (++call == run->end) return NULL;
            words = call->words;
        }
        if (((const Step *)words)->op == PACKED) return (const Step *)words;
    }
}

static int fetch_for(const void *step, const void *context, int thread, int64_t turn) {
    const Run *run = context;
    Problem problems[MOST_JOINED];
    return step && hfq_fetch_weights(problems, problems_of(step, problems), run->isa, run->threads, thread, turn);
}

/* A small matmul would spend a fifth of its time waiting for its first weights, so each has the next one's fetched. */
static int run_packed(const Run *run, const Call *call, const Step *step, const View *v, Team *team) {
    Problem problems[MOST_JOINED];
    int count = problems_of(step, problems);
    for (int i = 0; i < count; i++) {
        Problem *p = problems + i;
        p->x = v[0].start, p->ids = (const int64_t *)v[1].start, p->input_scales = (const float *)v[2].start;
        p->out = v[3 + 2 * i].start, p->bias = v[4 + 2 * i].start, p->dtype = v[0].dtype;
    }
    const Step *next = packed_after(run, call, step);
    if (team) hfq_set_prefetch_task(team, (PrefetchTask){fetch_for, next, run});
    int status = hfq_matmul(problems, count, run->isa, run->threads, team);
    fetch_for(next, run, 0, 0);
    return status;
}

typedef struct {
    const int64_t *shape;
    const View *views;
    const Steps *steps;
    float *x; /* the inputs, each padded with zeros to SLACK */
} Dense;

static void dense_task(const void *job, int64_t task, int thread) {
    (void)thread;
    const Dense *d = job;
    d->steps->dense_rows(d->shape, d->views, d->x, task * DENSE_ROWS);
}

static int run_dense(const Step *step, const View *v, const Steps *steps, int threads, Team *team) {
    int64_t m = step->shape[1], n = step->shape[2], k = step->shape[3], room = round_up(k, SLACK);
    void *memory = calloc((size_t)(64 + (m + 1) * room * 4), 1);
    if (!memory) return -1;
    float *x = (float *)on_cache_line(memory), *spare = x + m * room;
    for (int64_t i = 0; i < m; i++) {
        float *row = x + i * room;
        read_floats(element(&v[1], 0, 0, i, 0), v[1].dtype, 0, k, v[2].dtype == BF16 ? spare : row);
        /* A word of bfloat16 weights comes apart most cheaply as an even and an odd one, so the inputs are split alike. */
        for (int64_t at = 0; v[2].dtype == BF16 && at < room / 2; at++) row[at] = spare[2 * at], row[room / 2 + at] = spare[2 * at + 1];
    }
    Tasks tasks = {NULL, dense_task, &(Dense){step->shape, v, steps, x}, (n + DENSE_ROWS - 1) / DENSE_ROWS};
    hfq_share(tasks, threads_for(m * n * k, threads), team);
    free(memory);
    return 0;
}

static int run_reduce(const Step *step, const View *v, const int64_t *numbers, const Steps *steps) {
    float *row = malloc((size_t)round_up(step->shape[3], SLACK) * 4);
    if (!row) return -1;
    steps->reduce((Op)step->op, step->shape, v, step->numbers ? numbers[0] : 0, row);
    free(row);
    return 0;
}

/* Indices come from TOP. They are clamped all the same, so that none can reach outside its tensor. */
static void run_indexed(const Step *step, const View *v, const int64_t *numbers) {
    int64_t bytes = dtype_size(v[0].dtype), last = numbers[0] - 1, stride = numbers[1] * bytes;
    EACH_ROW (step->shape) {
        char *to = element(&v[0], i, j, k, 0), *from = element(&v[1], i, j, k, 0);
        const int64_t *indices = (const int64_t *)element(&v[2], i, j, k, 0);
        int is_whole_row = !v[2].strides[3] && v[0].strides[3] == 1 && v[1].strides[3] == 1;
        for (int64_t at = 0, run = is_whole_row ? step->shape[3] : 1; at < step->shape[3]; at += run) {
            int64_t index = indices[at * v[2].strides[3]], offset = (index < 0 ? 0 : smaller(index, last)) * stride;
            memcpy(to + at * v[0].strides[3] * bytes + (step->op == PUT ? offset : 0),
                   from + at * v[1].strides[3] * bytes + (step->op == TAKE ? offset : 0), (size_t)(run * bytes));
        }
    }
}

static int run_step(const Run *run, const Call *call, const Step *step, Team *team) {
    const Operand *operands = operands_of(step);
    const Steps *steps = run->isa->steps;
    View views[3 + 2 * MOST_JOINED];
    for (int64_t i = 0; i < step->operands; i++) {
        views[i].start = (char *)((uintptr_t)call->bases[operands[i].base] + (uintptr_t)operands[i].offset);
        views[i].dtype = (Dtype)operands[i].dtype;
        memcpy(views[i].strides, operands[i].strides, sizeof views[i].strides);
    }
    if (step->op <= SILU) {
        steps->map((Op)step->op, step->shape, views);
        return 0;
    }
    if (step->op <= TOP) return run_reduce(step, views, numbers_of(step), steps);
    if (step->op <= PUT) {
        run_indexed(step, views, numbers_of(step));
        return 0;
    }
    if (step->op == DENSE) return run_dense(step, views, steps, run->threads, team);
    if (step->op == PACKED) return run_packed(run, call, step, views, team);
    return hfq_attend(step, views, numbers_of(step), call->pasts, steps, run->threads, team);
}

static void run_steps(void *job, Team *team) {
    Run *run = job;
    int status = 0;
    for (const Call *call = run->calls; call < run->end; call++)
        for (const int64_t *words = call->words; words < call->end && !status; words = end_of((const Step *)words))
            status = run_step(run, call, (const Step *)words, team);
    run->status = status;
}

int hfq_run(Call *calls, int64_t count, const Isa *isa, int threads) {
    int64_t most = 0;
    for (int64_t i = 0; i < count; i++) most = calls[i].memory_bytes > most ? calls[i].memory_bytes : most;
    void *memory = malloc(64 + (size_t)most); /* they take turns with it */
    if (!memory) return -1;
    for (int64_t i = 0; i < count; i++)
        if (calls[i].memory_bytes) calls[i].bases[1] = on_cache_line(memory);
    Run run = {calls, calls + count, isa, threads_for(INT64_MAX, threads)};
    hfq_lead(run_steps, &run, run.threads);
    free(memory);
    return run.status;
}
