/* Shares numbered tasks among torch's own threads. A second pool would fight with torch's for the cores. */
#ifndef HFQ_THREADS_H
#define HFQ_THREADS_H

#include <stdint.h>

#include "team.h"

enum { MOST_THREADS = 256 };

/* `torch_parallel_for`, of torch's stable C interface. Until it is set, the calling thread does everything. */
typedef int32_t ParallelFor(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t begin, int64_t end, void *), void *);
extern ParallelFor *hfq_parallel_for;

typedef struct {
    void (*start)(const void *job, int thread); /* if there is one, it runs before a thread's first task */
    void (*run)(const void *job, int64_t task, int thread);
    const void *job;
    int64_t count; /* below 2^31 */
} Tasks;

/* Returns when all are done. Threads may run one after another, so no task may wait for another. `team` may be NULL. */
void hfq_share(Tasks, int threads, Team *team);

/* Where a thread's own run of tasks starts. */
static inline int64_t first_task(int64_t count, int thread, int threads) { return count * thread / threads; }

/* How many threads really take part, when `most` are asked for. */
int hfq_count_threads(int most);

/* Below 65536 multiplications a thread, waking another costs more than it saves. */
static inline int threads_for(int64_t work, int most) {
    int64_t worthwhile = 1 + (work >> 16);
    most = most < MOST_THREADS ? most : MOST_THREADS;
    return worthwhile < most ? (int)worthwhile : most;
}

#endif
