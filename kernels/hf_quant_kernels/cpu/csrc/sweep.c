/* Plain loops, which the compiler vectorizes. They take so little of a calibration that one version serves every processor. */
#include "sweep.h"

#include <string.h>

#include "problem.h"

enum { STRIP = 32 }; /* rows that are rounded side by side; their sums fit in registers */

static inline float nearest_code(float value, float largest) {
    const float no_fraction = 1 << 23; /* adding it rounds half to even, as torch does, with no call into libm */
    value = value > 0 ? value : 0;
    value = value < largest ? value : largest;
    return (value + no_fraction) - no_fraction;
}

static void sweep_strip(const void *sweep, int64_t strip, int thread) {
    (void)thread;
    const Sweep *s = sweep;
    int64_t first = strip * STRIP, rows = smaller(STRIP, s->rows - first);
    float errors[MOST_COLUMNS][STRIP] = {{0}}, largest = (float)s->largest_code;
    for (int64_t column = 0; column < s->columns; column++) {
        const float *ldl = s->ldl + column * s->carry_stride;
        float owed[STRIP] = {0};
        for (int64_t earlier = 0; earlier < column; earlier++)
            for (int r = 0; r < STRIP; r++) owed[r] += ldl[earlier] * errors[earlier][r];
        int64_t at = column * s->rows + first;
        for (int64_t r = 0; r < rows; r++) {
            float scale = s->scales[at + r], zero = s->zeros[at + r];
            float code = nearest_code(zero + (s->targets[at + r] + owed[r]) / scale, largest);
            s->targets[at + r] = code;
            errors[column][r] = s->weights[at + r] + (zero - code) * scale;
        }
        memcpy(s->weights + at, errors[column], (size_t)rows * sizeof(float));
    }
}

void hfq_sweep(const Sweep *s, int threads) {
    threads = threads_for(s->columns * s->columns * s->rows / 2, threads);
    hfq_share((Tasks){NULL, sweep_strip, s, (s->rows + STRIP - 1) / STRIP}, threads, NULL);
}

static void try_strip(const void *trial, int64_t task, int thread) {
    (void)thread;
    const GridTrial *t = trial;
    int64_t group = task % t->groups, first = task / t->groups * STRIP, rows = smaller(STRIP, t->rows - first);
    float values[MOST_COLUMNS][STRIP] = {{0}}, largest = (float)t->largest_code;
    for (int64_t column = 0; column < t->size; column++)
        memcpy(values[column], t->values + (group * t->size + column) * t->rows + first, (size_t)rows * sizeof(float));
    for (int64_t grid = 0; grid < t->grids; grid++) {
        int64_t at = (grid * t->groups + group) * t->rows + first;
        float inverses[STRIP] = {0}, zeros[STRIP] = {0}, sums[STRIP] = {0};
        for (int64_t r = 0; r < rows; r++) inverses[r] = 1 / t->scales[at + r], zeros[r] = t->zeros[at + r];
        for (int64_t column = 0; column < t->size; column++) {
            float cost = t->costs[group * t->size + column];
            for (int r = 0; r < STRIP; r++) {
                float exact = zeros[r] + values[column][r] * inverses[r], miss = nearest_code(exact, largest) - exact;
                sums[r] += cost * miss * miss;
            }
        }
        memcpy(t->errors + at, sums, (size_t)rows * sizeof(float));
    }
}

void hfq_grid_errors(const GridTrial *t, int threads) {
    threads = threads_for(t->grids * t->groups * t->size * t->rows, threads);
    hfq_share((Tasks){NULL, try_strip, t, (t->rows + STRIP - 1) / STRIP * t->groups}, threads, NULL);
}
