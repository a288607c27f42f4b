/* Shares tasks among real threads, with and without a team. Its memory is plain, so the thread sanitizer sees any missing order. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#include "threads.h"

enum { THREADS = 7, MOST_TASKS = 100, ROUNDS = 400, TURNS = 3 };

typedef struct {
    void (*run)(int64_t, int64_t, void *);
    void *context;
    int64_t index;
} Part;

static void *run_part(void *given) {
    Part *part = given;
    part->run(part->index, part->index + 1, part->context);
    return NULL;
}

static int32_t on_new_threads(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *), void *context) {
    pthread_t threads[THREADS];
    Part parts[THREADS];
    for (int64_t i = begin; i < end; i++) parts[i] = (Part){run, context, i}, pthread_create(threads + i, NULL, run_part, parts + i);
    for (int64_t i = begin; i < end; i++) pthread_join(threads[i], NULL);
    return 0;
}

static int runs[MOST_TASKS], scratches[THREADS], prefetch_turns[THREADS], miscounts;

/* It gives up its core halfway, so that the others overtake it even on two cores. */
static void count_task(const void *job, int64_t task, int thread) {
    scratches[thread]++;
    if (task % 8 == 0) sched_yield();
    runs[task]++;
}

static int count_turn(const void *subject, const void *context, int thread, int64_t turn) {
    prefetch_turns[thread]++;
    return turn + 1 < TURNS;
}

static void share_rounds(void *job, Team *team) {
    static char subjects[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        int count = round * 37 % MOST_TASKS;
        if (team) hfq_set_prefetch_task(team, (PrefetchTask){count_turn, subjects + round});
        hfq_share((Tasks){NULL, count_task, NULL, count}, 1 + round % THREADS, team);
        for (int task = 0; task < MOST_TASKS; task++) miscounts += runs[task] != (task < count), runs[task] = 0;
    }
}

int main(void) {
    hfq_parallel_for = on_new_threads;
    share_rounds(NULL, NULL);
    hfq_lead(share_rounds, NULL, THREADS);
    int turns = 0;
    for (int i = 1; i < THREADS; i++) turns += prefetch_turns[i];
    printf("%d %s\n", miscounts, turns > 0 && turns <= TURNS * ROUNDS * THREADS ? "prefetched" : "no-prefetched");
    return 0;
}
