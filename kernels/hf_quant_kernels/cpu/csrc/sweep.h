/* GPTQ's inner loop on an integer grid, as gptq.py describes it. */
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

#endif
