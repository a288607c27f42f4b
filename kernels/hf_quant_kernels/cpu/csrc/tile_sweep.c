/* Shares the tiles among threads. Each instruction set has its own search, in viterbi.h. */
#include "tile_sweep.h"

#include <stdlib.h>

typedef struct {
    const TileSweep *sweep;
    const Isa *isa;
    uint16_t *costs;
} Job;

static void sweep_one(const void *job, int64_t tile, int thread) {
    const Job *j = job;
    j->isa->rotated->sweep_tile(j->sweep, tile, j->costs + thread * COST_COUNT);
}

int hfq_sweep_tiles(const TileSweep *s, const Isa *isa, int threads) {
    threads = (int)smaller(threads, s->rows / TILE);
    void *memory = calloc(64 + (size_t)threads * COST_COUNT * sizeof(uint16_t), 1);
    if (!memory) return -1;
    hfq_share((Tasks){NULL, sweep_one, &(Job){s, isa, (uint16_t *)on_cache_line(memory)}, s->rows / TILE}, threads, NULL);
    free(memory);
    return 0;
}
