/* The solvers' inner loops on an integer grid, as gptq.py and grid_errors.py describe them. */
#ifndef HFQ_SWEEP_H
#define HFQ_SWEEP_H

#include <stdint.h>

enum { MOST_COLUMNS = 64 };

/* One matrix. All but `ldl` are [columns, rows], and contiguous. */
typedef struct {
    float *targets, *weights; /* they become the codes, and the errors */
    const float *scales, *zeros, *ldl;
    int64_t columns, rows, carry_stride, largest_code;
} Sweep;

void hfq_sweep(const Sweep *, int threads);

typedef struct {
    const float *values;         /* [groups, size, rows] */
    const float *costs;          /* [groups, size] */
    const float *scales, *zeros; /* [grids, groups, rows] */
    float *errors;               /* likewise */
    int64_t grids, groups, size, rows, largest_code;
} GridTrial;

void hfq_grid_errors(const GridTrial *, int threads);

#endif
