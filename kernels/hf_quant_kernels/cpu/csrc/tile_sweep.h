/* Finds the trellis codes of one column of tiles, as tile_sweep.py describes it. */
#ifndef HFQ_TILE_SWEEP_H
#define HFQ_TILE_SWEEP_H

#include "problem.h"

enum { CLOSING_ROWS = 32 };
/* The search holds targets and values as int16, so many times over. */
enum { SEARCH_UNIT = 56 };
/* The costs of a ring's every row, at the fewest bits, and room for a last vector to overrun them. */
enum { COST_COUNT = (TILE + 1) * (1 << (STATE_BITS - 2)) + SLACK };

typedef struct TileSweep {
    const float *targets; /* [TILE, rows], like the next */
    float *weights;       /* they become the errors */
    const float *ldl, *scales;
    const int16_t *book; /* each state's value, times SEARCH_UNIT */
    uint16_t *words;     /* [rows / TILE, a ring's words, TILE] */
    int64_t rows, ldl_stride, bits;
} TileSweep;

/* Returns 0, or -1 when memory ran out. */
int hfq_sweep_tiles(const TileSweep *, const Isa *, int threads);

#endif
