/* Runs a recorded program, and shares its matmuls and attention among threads. */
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

static int run_dense(const Step *step, const View *v, const Steps *steps, int threads) {
    int64_t m = step->shape[1], n = step->shape[2], k = step->shape[3], room = round_up(k, SLACK);
    threads = threads_for(m * n * k, threads);
    float *x = calloc((size_t)((m + threads) * room), 4);
    if (!x) return -1;
    for (int64_t i = 0; i < m; i++) read_floats(element(&v[1], 0, 0, i, 0), v[1].dtype, 0, k, x + i * room);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t i = 0; i < n; i++) steps->dense_row(step->shape, v, x, i, x + (m + omp_get_thread_num()) * room);
    free(x);
    return 0;
}

static int run_reduce(const Step *step, const View *v, const int64_t *numbers, const Steps *steps) {
    float *row = malloc((size_t)round_up(step->shape[3], SLACK) * 4);
    if (!row) return -1;
    steps->reduce((Op)step->op, step->shape, v, step->numbers ? numbers[0] : 0, row);
    free(row);
    return 0;
}

static void append(View to, View from, int64_t batch, int64_t heads, int64_t position, int64_t size, const Steps *steps) {
    to.start = element(&to, 0, 0, position, 0);
    steps->map(COPY, (int64_t[]){batch, heads, 1, size}, (View[]){to, from});
}

/* The numbers are the size of a value, and the bits of the scale. Queries have adjacent elements. */
static int run_attention(const Step *step, const View *v, const int64_t *numbers, const Past *past, const Steps *steps, int threads) {
    int64_t batch = step->shape[0], key_size = step->shape[3], value_size = numbers[0];
    Attention a = {past,
                   step->shape[1],
                   step->shape[2],
                   key_size,
                   value_size,
                   round_up(key_size, WIDEST),
                   round_up(value_size, WIDEST),
                   (past->length + SPAN - 1) / SPAN,
                   NULL,
                   NULL};
    int64_t heads = batch * a.heads, scores_size = a.heads / a.key_heads * SPAN, parts_size = heads * a.spans * (a.value_room + 2);
    threads = threads_for(4 * heads * past->length * (key_size + value_size), threads); /* floats cost four integers */
    a.queries = malloc((size_t)(heads * a.key_room + threads * scores_size + parts_size) * 4);
    if (!a.queries) return -1;
    float *scores = a.queries + heads * a.key_room, scale = float_of((uint32_t)numbers[1]);
    a.parts = scores + threads * scores_size;
    for (int64_t head = 0; head < heads; head++) {
        float *query = a.queries + head * a.key_room;
        read_floats(element(&v[1], head / a.heads, head % a.heads, 0, 0), v[1].dtype, 0, key_size, query);
        for (int64_t i = 0; i < key_size; i++) query[i] *= scale;
        for (int64_t i = key_size; i < a.key_room; i++) query[i] = 0;
    }
    if (past->empty >= 0) {
        append(past->keys, v[2], batch, a.key_heads, past->empty, key_size, steps);
        append(past->values, v[3], batch, a.key_heads, past->empty, value_size, steps);
    }
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < batch * a.key_heads * a.spans; task++)
            steps->attend_span(&a, task / a.spans / a.key_heads, task / a.spans % a.key_heads, task % a.spans,
                               scores + omp_get_thread_num() * scores_size);
#pragma omp for schedule(static) nowait
        for (int64_t head = 0; head < heads; head++)
            steps->join_spans(&a, head, v[0].start + head * value_size * dtype_size(v[0].dtype), v[0].dtype);
    }
    free(a.queries);
    return 0;
}

int hfq_run(const int64_t *words, int64_t count, char *const *bases, const Past *past, const Isa *isa, int threads) {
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
        else if (step->op == DENSE)
            status = run_dense(step, views, isa->steps, threads);
        else if (step->op == PACKED)
            status = run_packed(step, views, numbers, isa, threads);
        else
            status = run_attention(step, views, numbers, past, isa->steps, threads);
    }
    return status;
}
