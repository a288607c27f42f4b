/* Attention for a new token. Each span of positions gives a part, and the parts are joined in order, so the result
 * does not depend on the number of threads. */

enum { AT_ONCE = 8 }; /* positions that are converted together, for all the heads that share them */

/* Lists the positions from `start` that the mask leaves, with what it adds to their scores. */
static inline int64_t live_positions(const Attention *a, int64_t row, int64_t start, int64_t *positions, float *biases) {
    const View *mask = &a->past->mask;
    int64_t size = smaller(SPAN, a->past->length - start), count = 0;
    if (!mask->start) {
        for (int64_t at = 0; at < size; at++) positions[at] = start + at, biases[at] = 0;
        return size;
    }
    gather(element(mask, row / a->tokens, 0, row % a->tokens, start), mask->dtype, mask->strides[3], size, 0, biases);
    int is_boolean = mask->dtype == BOOL8, shown = 0;
    float floor = is_boolean ? 0 : a->floors[row];
    for (int64_t at = 0; at < size; at++) shown |= !(biases[at] <= floor); /* in a paged cache, most spans are others' */
    for (int64_t at = 0; shown && at < size; at++)
        if (!(biases[at] <= floor)) positions[count] = start + at, biases[count++] = is_boolean ? 0 : biases[at];
    return count;
}

/* Caps a head's scores, and adds what the mask and the head's own bias have for their positions. */
static inline void adjust_scores(const Attention *a, int64_t row, int64_t head, const int64_t *positions, const float *biases,
                                 int64_t count, float *scores) {
    const View *bias = &a->past->bias;
    for (int64_t t = count; t < round_up(count, WIDEST); t++) scores[t] = 0;
    for (int64_t t = 0; a->cap != 0 && t < count; t += LANES) store_f(scores + t, a->cap * hyperbolic_tangent(load_f(scores + t) / a->cap));
    for (int64_t t = 0; t < count; t++) scores[t] += biases[t];
    for (int64_t t = 0; bias->start && t < count; t++) {
        float added;
        read_floats(element(bias, row / a->tokens, head, row % a->tokens, positions[t]), bias->dtype, 0, 1, &added);
        scores[t] += added;
    }
    for (int64_t t = count; t < round_up(count, WIDEST); t++) scores[t] = -INFINITY;
}

/* Adjacent keys or values. E4M3 codes come out without their scale, and over FP8_AS_HALF. */
static inline void read_cached(const char *from, Dtype dtype, int64_t count, float *to) {
    if (dtype != E4M3) {
        read_floats(from, dtype, 0, count, to);
        return;
    }
    const uint8_t *codes = (const uint8_t *)from;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store_f(to + i, load_fp8(codes + i));
    for (; i < count; i++) to[i] = from_half(fp8_as_half(codes[i]));
}

/* AT_ONCE rows as floats, `room` apart. Past the last of `count` positions they are zero. */
static inline void read_rows(const View *from, const int64_t *slots, int64_t batch, int64_t head, const int64_t *positions, int64_t count,
                             int64_t size, int64_t room, float *rows) {
    const char *first = element(from, batch, head, positions[0], 0);
    int adjacent = !slots && count >= AT_ONCE && positions[AT_ONCE - 1] == positions[0] + AT_ONCE - 1;
    if (adjacent && size == room && from->strides[2] == size && from->strides[3] == 1) {
        int64_t bytes = AT_ONCE * size * dtype_size(from->dtype);
        for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(past_by(first, 2 * bytes + line));
        read_cached(first, from->dtype, AT_ONCE * size, rows);
        return;
    }
    memset(rows, 0, (size_t)(AT_ONCE * room) * 4);
    for (int64_t t = AT_ONCE; slots && t < smaller(count, 2 * AT_ONCE); t++)
        for (int64_t line = 0; line < size * dtype_size(from->dtype); line += 64)
            __builtin_prefetch(past_by(element(from, batch, head, slots[positions[t]], 0), line));
    for (int64_t t = 0; t < smaller(count, AT_ONCE); t++) {
        const char *row = element(from, batch, head, slots ? slots[positions[t]] : positions[t], 0);
        if (from->dtype == E4M3)
            read_cached(row, E4M3, size, rows + t * room);
        else
            gather(row, from->dtype, from->strides[3], size, 0, rows + t * room);
    }
}

/* `scores` has room for SPAN of each head that shares this key head. */
static void attend_span(const Attention *a, int64_t row, int64_t key_head, int64_t span, float *scores) {
    float rows[AT_ONCE * MOST_HEAD_SIZE] __attribute__((aligned(64))), biases[SPAN];
    int64_t positions[SPAN], count = live_positions(a, row, span * SPAN, positions, biases), batch = row / a->tokens;
    int64_t sharing = a->heads / a->key_heads, first = row * a->heads + key_head * sharing;
    int64_t part_size = a->value_room + 2, part_stride = a->spans * part_size;
    float *parts = a->parts + first * part_stride + span * part_size;
    for (int64_t done = 0; done < count; done += AT_ONCE) {
        read_rows(&a->past->keys, a->past->read_slots, batch, key_head, positions + done, count - done, a->key_size, a->key_room, rows);
        for (int64_t h = 0; h < sharing; h++) {
            vf dots[AT_ONCE];
            UNROLL for (int t = 0; t < AT_ONCE; t++) dots[t] = splat_f(0);
            for (int64_t at = 0; at < a->key_size; at += LANES) {
                vf query = load_f(a->queries + (first + h) * a->key_room + at);
                UNROLL for (int t = 0; t < AT_ONCE; t++) dots[t] = fmadd(load_f(rows + t * a->key_room + at), query, dots[t]);
            }
            UNROLL for (int t = 0; t < AT_ONCE; t += 4) sum_four(dots + t, scores + h * SPAN + done + t);
        }
    }
    for (int64_t h = 0; h < sharing; h++) {
        float *own = scores + h * SPAN, *part = parts + h * part_stride;
        int64_t padded = round_up(count, WIDEST);
        adjust_scores(a, row, key_head * sharing + h, positions, biases, count, own);
        memset(part, 0, (size_t)a->value_room * 4);
        part[a->value_room] = to_weights(own, padded), part[a->value_room + 1] = total_of(own, padded);
    }
    for (int64_t done = 0; done < count; done += AT_ONCE) {
        read_rows(&a->past->values, a->past->read_slots, batch, key_head, positions + done, count - done, a->value_size, a->value_room,
                  rows);
        for (int64_t h = 0; h < sharing; h++) {
            vf weights[AT_ONCE];
            UNROLL for (int t = 0; t < AT_ONCE; t++) weights[t] = splat_f(scores[h * SPAN + done + t]);
            for (int64_t at = 0; at < a->value_size; at += LANES) {
                vf sum = load_f(parts + h * part_stride + at);
                UNROLL for (int t = 0; t < AT_ONCE; t++) sum = fmadd(load_f(rows + t * a->value_room + at), weights[t], sum);
                store_f(parts + h * part_stride + at, sum);
            }
        }
    }
}

/* `head` counts through all the rows. One that may attend to nothing gives zeros, as in torch. */
static void join_spans(const Attention *a, int64_t head, void *out, Dtype dtype) {
    int64_t room = a->value_room;
    const float *first = a->parts + head * a->spans * (room + 2), *end = first + a->spans * (room + 2);
    float sink = a->sinks[head % a->heads], top = sink, sums[MOST_HEAD_SIZE];
    memset(sums, 0, (size_t)room * 4);
    for (const float *part = first; part < end; part += room + 2) top = part[room] > top ? part[room] : top;
    float total = sink == -INFINITY ? 0 : exponential(splat_f(sink - top))[0];
    for (const float *part = first; part < end; part += room + 2) {
        if (part[room + 1] == 0) continue;
        vf weight = exponential(splat_f(part[room] - top));
        total += weight[0] * part[room + 1];
        for (int64_t at = 0; at < a->value_size; at += LANES) store_f(sums + at, fmadd(load_f(part + at), weight, load_f(sums + at)));
    }
    if (a->past->values.dtype == E4M3) total /= a->past->value_scale * FP8_AS_HALF;
    for (int64_t at = 0; total != 0 && at < a->value_size; at += LANES) store_f(sums + at, load_f(sums + at) / total);
    write_floats(sums, a->value_size, out, dtype, 0);
}
