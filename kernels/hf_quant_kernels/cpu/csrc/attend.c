/* Sets an attention step up, and shares it among threads. attention.h has its arithmetic. */
#include <stdlib.h>

#include "program.h"
#include "scalar.h"

enum { OUT, QUERIES, NEW_KEYS, NEW_VALUES, SINKS }; /* the step's operands */

typedef struct {
    Attention attention;
    const Steps *steps;
    float *scores; /* `scores_size` for each thread */
    int64_t scores_size;
    const View *out;
} Job;

/* A sequence's tokens follow one another, while their span is in the cache. */
static void span_task(const void *job, int64_t task, int thread) {
    const Job *j = job;
    const Attention *a = &j->attention;
    int64_t token = task % a->tokens, span = task / a->tokens % a->spans, head = task / a->tokens / a->spans;
    j->steps->attend_span(a, head / a->key_heads * a->tokens + token, head % a->key_heads, span, j->scores + thread * j->scores_size);
}

static void join_task(const void *job, int64_t head, int thread) {
    (void)thread;
    const Job *j = job;
    j->steps->join_spans(&j->attention, head, j->out->start + head * j->attention.value_size * dtype_size(j->out->dtype), j->out->dtype);
}

/* Each view starts at one token. */
static void encode(const int64_t *shape, const View *to, const View *from, float scale) {
    EACH_ROW (shape) {
        uint8_t *codes = (uint8_t *)element(to, i, j, k, 0);
        for (int64_t at = 0; at < shape[3]; at++) {
            float value;
            read_floats(element(from, i, j, k, at), from->dtype, 0, 1, &value);
            codes[at] = to_fp8(value / scale);
        }
    }
}

static void append(const Attention *a, int64_t batch, View to, View from, int64_t size, float scale, const Steps *steps) {
    const Past *past = a->past;
    for (int64_t token = 0; token < a->tokens; token++) {
        View views[] = {to, from};
        views[0].start = element(&to, 0, 0, past->write_slots ? past->write_slots[token] : past->empty + token, 0);
        views[1].start = element(&from, 0, 0, token, 0);
        int64_t shape[] = {batch, a->key_heads, 1, size};
        if (to.dtype == E4M3)
            encode(shape, &views[0], &views[1], scale);
        else
            steps->map(COPY, shape, views);
    }
}

/* A mask of floats hides a position with its dtype's lowest number. That hides nothing if the row shows no other. */
static float floor_of(const Past *past, int64_t batch, int64_t token) {
    if (past->mask.start && past->mask.dtype != BOOL8)
        for (int64_t at = past->length - 1; at >= 0; at--) {
            float added;
            read_floats(element(&past->mask, batch, 0, token, at), past->mask.dtype, 0, 1, &added);
            if (added > -1000) return -65000;
        }
    return -INFINITY;
}

/* Queries have adjacent elements. */
static void read_operands(const Attention *a, const View *v, int64_t rows, float scale) {
    for (int64_t row = 0; row < rows; row++) {
        a->floors[row] = floor_of(a->past, row / a->tokens, row % a->tokens);
        for (int64_t head = 0; head < a->heads; head++) {
            float *query = a->queries + (row * a->heads + head) * a->key_room;
            read_floats(element(&v[QUERIES], row / a->tokens, head, row % a->tokens, 0), v[QUERIES].dtype, 0, a->key_size, query);
            for (int64_t i = 0; i < a->key_size; i++) query[i] *= scale;
            for (int64_t i = a->key_size; i < a->key_room; i++) query[i] = 0;
        }
    }
    for (int64_t head = 0; head < a->heads; head++) {
        a->sinks[head] = -INFINITY;
        if (v[SINKS].start) read_floats(element(&v[SINKS], 0, 0, 0, head), v[SINKS].dtype, 0, 1, a->sinks + head);
    }
}

int hfq_attend(const Step *step, const View *v, const int64_t *numbers, const Past *pasts, const Steps *steps, int threads, Team *team) {
    const Past *past = pasts + numbers[WHICH_PAST];
    Attention a = {past, numbers[NEW_TOKENS], step->shape[1], step->shape[2], step->shape[3], numbers[VALUE_SIZE]};
    a.key_room = round_up(a.key_size, WIDEST), a.value_room = round_up(a.value_size, WIDEST), a.spans = (past->length + SPAN - 1) / SPAN;
    a.cap = float_of((uint32_t)numbers[SCORE_CAP]);
    int64_t batch = step->shape[0], rows = batch * a.tokens, heads = rows * a.heads;
    int64_t scores_size = a.heads / a.key_heads * SPAN, parts_size = heads * a.spans * (a.value_room + 2);
    threads = threads_for(4 * heads * past->length * (a.key_size + a.value_size), threads); /* floats cost four integers */
    void *memory = malloc(64 + (size_t)(heads * a.key_room + threads * scores_size + parts_size + a.heads + rows) * 4);
    if (!memory) return -1;
    a.queries = (float *)on_cache_line(memory);
    float *scores = a.queries + heads * a.key_room;
    a.parts = scores + threads * scores_size, a.sinks = a.parts + parts_size, a.floors = a.sinks + a.heads;
    float key_unit = past->keys.dtype == E4M3 ? past->key_scale * FP8_AS_HALF : 1;
    read_operands(&a, v, rows, float_of((uint32_t)numbers[SCORE_SCALE]) * key_unit);
    if (past->empty >= 0) {
        append(&a, batch, past->keys, v[NEW_KEYS], a.key_size, past->key_scale, steps);
        append(&a, batch, past->values, v[NEW_VALUES], a.value_size, past->value_scale, steps);
    }
    Job job = {a, steps, scores, scores_size, &v[OUT]};
    hfq_share((Tasks){NULL, span_task, &job, rows * a.key_heads * a.spans}, threads, team);
    hfq_share((Tasks){NULL, join_task, &job, heads}, threads_for(16 * parts_size, threads), team);
    free(memory);
    return 0;
}
