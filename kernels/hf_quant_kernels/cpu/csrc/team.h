/* Keeps torch's threads for a whole run of short steps. Between two of them, a thread fetches weights where it would wait. */
#ifndef HFQ_TEAM_H
#define HFQ_TEAM_H

#include <stdint.h>

typedef struct Team Team;

/* What threads do while they have no work, in turns from 0 on, until `run` returns 0. Both pointers must outlast the team. */
typedef struct {
    int (*run)(const void *subject, const void *context, int thread, int64_t turn);
    const void *subject, *context;
} PrefetchTask;

/* Calls `lead` once, on any thread. With one thread there is no team, and it gets NULL. */
void hfq_lead(void (*lead)(void *job, Team *), void *job, int threads);

/* Has work(job, i) run for each i below `threads`. The leader itself does 0, and any that its thread has not started by then. */
void hfq_assign(Team *, void (*work)(const void *job, int thread), const void *job, int threads);

/* Each thread starts it after its next work. */
void hfq_set_prefetch_task(Team *, PrefetchTask);

#endif
