/* `search` of trellis.py, on 16-bit costs. A lane is one edge: the bits that a row's state shares with the row before. */
#include "tile_sweep.h"

/* Costs are held to this, so that adding a square cannot overflow. It also stands for a way that is closed. */
enum { MOST_COST = INT16_MAX };

static inline int edge_count(int bits) { return 1 << (STATE_BITS - bits); }

/* One row's costs, from those of the row `after`. They are lowered by the least of those, and their own least is returned. */
ALWAYS_INLINE uint16_t step_up(const int16_t *book, int16_t target, const uint16_t *after, uint16_t least, uint16_t *costs, int bits) {
    int branches = 1 << bits;
    vh places, lowest = splat_h(MOST_COST); /* neighbouring states lead to one edge, so each cost is read into several lanes */
    for (int lane = 0; lane < HALVES; lane++) places[lane] = (uint16_t)((lane >> bits) * 0x0202 + 0x0100);
    for (int64_t edge = 0; edge < edge_count(bits); edge += HALVES) {
        vi best = (vi)splat_h(MOST_COST);
        UNROLL for (int branch = 0; branch < branches; branch++) {
            int first = branch * edge_count(bits);
            vi square = rounded_square(saturated_difference((vi)splat_h((uint16_t)target), (vi)load_h(book + first + edge)));
            best = lesser(best, (vi)((vh)square + (vh)pick_bytes(after + (first >> bits) + (edge >> bits), (vi)places)));
        }
        store_h(costs + edge, (vh)best - least);
        lowest = (vh)lesser((vi)lowest, best);
    }
    uint16_t lanes[HALVES], found = MOST_COST;
    store_h(lanes, lowest);
    for (int lane = 0; lane < HALVES; lane++) found = lanes[lane] < found ? lanes[lane] : found;
    return (uint16_t)(found - least);
}

/* The best state that starts with `edge`. Finding it again is cheaper than noting it for every edge. */
ALWAYS_INLINE int step_down(const int16_t *book, int16_t target, const uint16_t *after, int edge, int bits) {
    uint32_t best = UINT32_MAX;
    int branches = 1 << bits;
    UNROLL for (int branch = 0; branch < branches; branch++) {
        int state = branch * edge_count(bits) + edge, difference = saturated(target - book[state]);
        uint32_t ranked = (uint32_t)(after[state >> bits] + ((difference * difference + (1 << 14)) >> 15)) << STATE_BITS | (uint32_t)state;
        best = ranked < best ? ranked : best;
    }
    return (int)(best & ((1 << STATE_BITS) - 1));
}

/* Fills the costs of each row from `first` around the ring, after those of the last. Returns the least of the first row's. */
ALWAYS_INLINE uint16_t pass_up(const int16_t *book, const int16_t *targets, int first, uint16_t *costs, int bits) {
    uint16_t least = 0;
    for (int row = TILE - 1; row >= 0; row--)
        least =
            step_up(book, targets[(first + row) % TILE], costs + (row + 1) * edge_count(bits), least, costs + row * edge_count(bits), bits);
    return least;
}

ALWAYS_INLINE void search_as(const int16_t *book, const int16_t *targets, uint16_t *costs, int *states, int bits) {
    _Static_assert(2 * CLOSING_ROWS == TILE, "both passes go once around the ring");
    int edges = edge_count(bits), edge = 0;
    uint16_t *last = costs + TILE * edges;
    memset(last, 0, (size_t)edges * sizeof *last);
    for (uint16_t least = pass_up(book, targets, TILE - CLOSING_ROWS, costs, bits); costs[edge] != least;) edge++;
    for (int row = 0; row < CLOSING_ROWS; row++)
        edge = step_down(book, targets[TILE - CLOSING_ROWS + row], costs + (row + 1) * edges, edge, bits) >> bits;
    for (int other = 0; other < edges; other++) last[other] = other == edge ? 0 : MOST_COST;
    pass_up(book, targets, 0, costs, bits);
    for (int row = 0; row < TILE; row++)
        edge = (states[row] = step_down(book, targets[row], costs + (row + 1) * edges, edge, bits)) >> bits;
}

/* Writes a ring's words, which are TILE apart, and then reads each state back. So errors are those of what is stored. */
static inline void close_ring(int *states, int bits, uint16_t *words) {
    uint32_t ring[TILE * 4 / 16] = {0};
    int count = TILE * bits / 16;
    for (int row = 0; row < TILE; row++) {
        uint32_t own = (uint32_t)(states[row] & ((1 << bits) - 1)) << row * bits % 16;
        ring[row * bits / 16] |= own & 0xffff, ring[(row * bits / 16 + 1) % count] |= own >> 16;
    }
    for (int word = 0; word < count; word++) words[word * TILE] = (uint16_t)ring[word];
    for (int row = 0; row < TILE; row++)
        states[row] =
            (int)((ring[row * bits / 16] | ring[(row * bits / 16 + 1) % count] << 16) >> row * bits % 16 & ((1 << STATE_BITS) - 1));
}

ALWAYS_INLINE void sweep_as(const TileSweep *s, int64_t tile, uint16_t *costs, int bits) {
    float errors[TILE][TILE], step = s->scales[tile] / SEARCH_UNIT;
    for (int column = 0; column < TILE; column++) {
        float aims[TILE], *weights = s->weights + column * s->rows + tile * TILE;
        int16_t targets[TILE];
        int states[TILE];
        memcpy(aims, s->targets + column * s->rows + tile * TILE, sizeof aims);
        for (int earlier = 0; earlier < column; earlier++)
            for (int row = 0; row < TILE; row++) aims[row] += s->ldl[column * s->ldl_stride + earlier] * errors[earlier][row];
        for (int row = 0; row < TILE; row++) targets[row] = (int16_t)nearest_integer(within(aims[row] / step, -INT16_MAX, INT16_MAX));
        search_as(s->book, targets, costs, states, bits);
        close_ring(states, bits, s->words + tile * (TILE * TILE * bits / 16) + column);
        for (int row = 0; row < TILE; row++) weights[row] = errors[column][row] = weights[row] - s->book[states[row]] * step;
    }
}

static void sweep_tile(const TileSweep *s, int64_t tile, uint16_t *costs) {
    if (s->bits == 2)
        sweep_as(s, tile, costs, 2);
    else if (s->bits == 3)
        sweep_as(s, tile, costs, 3);
    else
        sweep_as(s, tile, costs, 4);
}
