/* Runs a recorded program, and shares its matmuls among threads. */
#include <stdlib.h>

#include "program.h"
#include "scalar.h"

static int run_packed(const Step *step, const View *v, const int64_t *weights, const Isa *isa, int threads) {
    Problem problems[MOST_JOINED];
    int count = (int)step->numbers / WEIGHT_WORDS;
    for (int i = 0; i < count; i++) {
        Problem *p = problems + i;
        *p = problem_for(weights + i * WEIGHT_WORDS);
        p->x = v[0].start, p->ids = (const int64_t *)v[1].start, p->input_scales = (const float *)v[2].start;
        p->out = v[3 + 2 * i].start, p->bias = v[4 + 2 * i].start;
        p->dtype = v[0].dtype, p->tokens = step->shape[2], p->slots = step->shape[3];
    }
    return hfq_matmul(problems, count, isa, threads);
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

static int run_dense(const Step *step, const View *v, const Steps *steps, int threads) {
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
    hfq_share(tasks, threads_for(m * n * k, threads));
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

int hfq_run(const int64_t *words, int64_t count, char *const *bases, const Past *pasts, const Isa *isa, int threads) {
    int status = 0;
    for (const int64_t *end = words + count; words < end && !status;) {
        const Step *step = (const Step *)words;
        const Operand *operands = (const Operand *)(step + 1);
        const int64_t *numbers = (const int64_t *)(operands + step->operands);
        words = numbers + step->numbers;
        View views[3 + 2 * MOST_JOINED];
        for (int64_t i = 0; i < step->operands; i++) {
            views[i].start = (char *)((uintptr_t)bases[operands[i].base] + (uintptr_t)operands[i].offset);
            views[i].dtype = (Dtype)operands[i].dtype;
            memcpy(views[i].strides, operands[i].strides, sizeof views[i].strides);
        }
        if (step->op <= SILU)
            isa->steps->map((Op)step->op, step->shape, views);
        else if (step->op <= TOP)
            status = run_reduce(step, views, numbers, isa->steps);
        else if (step->op <= PUT)
            run_indexed(step, views, numbers);
        else if (step->op == DENSE)
            status = run_dense(step, views, isa->steps, threads);
        else if (step->op == PACKED)
            status = run_packed(step, views, numbers, isa, threads);
        else
            status = hfq_attend(step, views, numbers, pasts, isa->steps, threads);
    }
    return status;
}
