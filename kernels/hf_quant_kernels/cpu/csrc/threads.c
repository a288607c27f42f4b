#include "threads.h"

/* A thread that is done helps this many others. Asking all would cost a number of cache misses that grows as the square. */
enum { NEIGHBOURS = 3 };

ParallelFor *hfq_parallel_for;

typedef struct {
    _Alignas(8) uint32_t first;
    uint32_t end;
} Run;

/* What is left of a thread's own tasks. Processors fetch cache lines in pairs, so it has two to itself. */
typedef struct {
    _Alignas(128) Run left;
} Queue;

typedef struct {
    Tasks tasks;
    int threads;
    Queue *queues;
} Work;

/* Taking tasks stalls the processor, so this takes a quarter. A helper takes the last, which the owner has not prefetched. */
static Run take(Queue *queue, int is_own) {
    Run left, rest, taken;
    __atomic_load(&queue->left, &left, __ATOMIC_RELAXED);
    do {
        if (left.first == left.end) return left;
        uint32_t count = (left.end - left.first + 3) / 4, cut = is_own ? left.first + count : left.end - count;
        Run front = {left.first, cut}, back = {cut, left.end};
        taken = is_own ? front : back, rest = is_own ? back : front;
    } while (!__atomic_compare_exchange(&queue->left, &left, &rest, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return taken;
}

/* Its own run keeps a thread's reads sequential. Helping with the others' then evens out the finish. */
static void work(const void *context, int thread) {
    const Work *shared = context;
    const Tasks tasks = shared->tasks;
    if (tasks.start) tasks.start(tasks.job, thread);
    for (int turn = 0; turn <= NEIGHBOURS && turn < shared->threads; turn++) {
        Queue *queue = shared->queues + (thread + turn) % shared->threads;
        for (Run run = take(queue, !turn); run.first < run.end; run = take(queue, !turn))
            for (int64_t task = run.first; task < run.end; task++) tasks.run(tasks.job, task, thread);
    }
}

static void work_as_each(int64_t first, int64_t end, void *shared) {
    for (int64_t thread = first; thread < end; thread++) work(shared, (int)thread);
}

void hfq_share(Tasks tasks, int threads, Team *team) {
    if (tasks.count < threads) threads = (int)tasks.count;
    Queue queues[MOST_THREADS];
    for (int i = 0; i < threads; i++)
        queues[i].left = (Run){(uint32_t)first_task(tasks.count, i, threads), (uint32_t)first_task(tasks.count, i + 1, threads)};
    Work shared = {tasks, threads, queues};
    if (team && threads > 1) hfq_assign(team, work, &shared, threads);
    /* If torch cannot start its threads, the tasks are still in the queues. */
    else if (threads < 2 || !hfq_parallel_for || hfq_parallel_for(0, threads, 1, work_as_each, &shared))
        work_as_each(0, threads, &shared);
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
