/* What the C tests share. */
#include <stdio.h>
#include <stdlib.h>

#include "scalar.h"

static uint64_t state = 1;
static uint32_t draw(uint32_t below) { return (uint32_t)((state = state * 6364136223846793005u + 1) >> 33) % below; }

static void *random_floats(int64_t count, Dtype dtype, float low, float high) {
    void *values = malloc((size_t)(count * dtype_size(dtype)));
    for (int64_t i = 0; i < count; i++) write_floats(&(float){low + (high - low) * (float)draw(1000) / 1000}, 1, values, dtype, i);
    return values;
}

static double at(const void *values, Dtype dtype, int64_t index) {
    float value;
    read_floats(values, dtype, index, 1, &value);
    return value;
}

int steps_pass(const Isa *);
