#include "threads.h"

/* A thread that is done helps this many others. Asking all would cost a number of cache misses that grows as the square. */
enum { NEIGHBOURS = 3 };

ParallelFor *hfq_parallel_for;

/* A thread's own run of tasks. Processors fetch cache lines in pairs, so it has two to itself. */
typedef struct {
    _Alignas(128) int64_t next;
    int64_t end;
} Queue;

typedef struct {
    Tasks tasks;
    int threads;
    Queue *queues;
} Team;

/* Its own run keeps a thread's reads sequential. Helping with the others' then evens out the finish. */
static void work(const Team *team, int thread) {
    const Tasks tasks = team->tasks;
    if (tasks.start) tasks.start(tasks.job, thread);
    for (int turn = 0; turn <= NEIGHBOURS && turn < team->threads; turn++) {
        Queue *queue = team->queues + (thread + turn) % team->threads;
        /* Taking tasks stalls the processor, so a thread takes a quarter of what it last saw left. */
        for (int64_t left; (left = queue->end - __atomic_load_n(&queue->next, __ATOMIC_RELAXED)) > 0;) {
            int64_t taken = (left + 3) / 4, first = __atomic_fetch_add(&queue->next, taken, __ATOMIC_RELAXED);
            for (int64_t task = first; task < first + taken && task < queue->end; task++) tasks.run(tasks.job, task, thread);
        }
    }
}

static void work_as_each(int64_t first, int64_t end, void *team) {
    for (int64_t thread = first; thread < end; thread++) work(team, (int)thread);
}

void hfq_share(Tasks tasks, int threads) {
    if (tasks.count < threads) threads = (int)tasks.count;
    Queue queues[MOST_THREADS];
    for (int i = 0; i < threads; i++) queues[i] = (Queue){tasks.count * i / threads, tasks.count * (i + 1) / threads};
    Team team = {tasks, threads, queues};
    /* If torch cannot start its threads, the tasks are still in the queues. */
    if (threads < 2 || !hfq_parallel_for || hfq_parallel_for(0, threads, 1, work_as_each, &team)) work_as_each(0, threads, &team);
}

static void count_one(int64_t first, int64_t end, void *count) {
    (void)first, (void)end;
    __atomic_fetch_add((int *)count, 1, __ATOMIC_RELAXED);
}

int hfq_count_threads(int most) {
    int count = 0;
    if (hfq_parallel_for) hfq_parallel_for(0, threads_for(INT64_MAX, most), 1, count_one, &count);
    return count ? count : 1;
}
