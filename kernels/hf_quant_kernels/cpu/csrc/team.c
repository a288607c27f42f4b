#include "team.h"

#include <stddef.h>

#include "threads.h"

#ifdef _WIN32
__declspec(dllimport) int __stdcall SwitchToThread(void); /* without windows.h, whose macros take some of our names */
#define yield_core SwitchToThread
#else
int sched_yield(void);
#define yield_core sched_yield
#endif

enum { SPINS_A_YIELD = 512 }; /* about 10 microseconds */

typedef enum { IDLE, OFFERED, TAKEN, DISMISSED } State;

/* Only the leader and one thread touch it. Processors fetch cache lines in pairs, so it has two to itself. */
typedef struct {
    _Alignas(128) int state;
    void (*work)(const void *job, int thread);
    const void *job;
    PrefetchTask prefetch;
} Post;

struct Team {
    void (*lead)(void *job, Team *);
    void *job;
    int threads, arrivals;
    PrefetchTask prefetch;
    Post posts[MOST_THREADS];
};

static int state_of(const Post *post) { return __atomic_load_n(&post->state, __ATOMIC_ACQUIRE); }
static void set_state(Post *post, State state) { __atomic_store_n(&post->state, (int)state, __ATOMIC_RELEASE); }

/* The thread and the leader may both try to take an offer, and one succeeds. */
static int takes_offer(Post *post) {
    int offered = OFFERED;
    return state_of(post) == OFFERED && __atomic_compare_exchange_n(&post->state, &offered, TAKEN, 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

/* With more threads than cores, the one that is waited for may need this core. */
static void wait_a_little(unsigned *spins) {
    if (++*spins % SPINS_A_YIELD == 0) yield_core();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void follow(Post *post, int thread) {
    PrefetchTask prefetch = {0};
    int64_t turn = 0;
    for (unsigned spins = 0; state_of(post) != DISMISSED;) {
        if (takes_offer(post)) {
            if (post->prefetch.subject != prefetch.subject) prefetch = post->prefetch, turn = 0;
            post->work(post->job, thread);
            set_state(post, IDLE);
            spins = 0;
        } else if (!prefetch.run) {
            wait_a_little(&spins);
        } else if (!prefetch.run(prefetch.subject, prefetch.context, thread, turn++)) {
            prefetch.run = NULL;
        }
    }
}

/* The first to arrive leads, and waits for none that has not arrived. So threads may run in any order, or one after another. */
static void arrive(int64_t first, int64_t end, void *context) {
    (void)first, (void)end;
    Team *team = context;
    int thread = __atomic_fetch_add(&team->arrivals, 1, __ATOMIC_RELAXED);
    if (thread) {
        follow(team->posts + thread, thread);
        return;
    }
    team->lead(team->job, team);
    for (int i = 1; i < team->threads; i++) set_state(team->posts + i, DISMISSED);
}

void hfq_lead(void (*lead)(void *job, Team *), void *job, int threads) {
    Team team; /* no initializer, which would clear the posts that are not used */
    team.lead = lead, team.job = job, team.threads = threads, team.arrivals = 0, team.prefetch = (PrefetchTask){0};
    for (int i = 1; i < threads; i++) team.posts[i].state = IDLE;
    if (threads > 1 && hfq_parallel_for) hfq_parallel_for(0, threads, 1, arrive, &team);
    if (!team.arrivals) lead(job, NULL);
}

void hfq_assign(Team *team, void (*work)(const void *job, int thread), const void *job, int threads) {
    for (Post *post = team->posts + 1; post < team->posts + threads; post++) {
        post->work = work, post->job = job, post->prefetch = team->prefetch;
        set_state(post, OFFERED);
    }
    work(job, 0);
    for (int i = 1; i < threads; i++) {
        Post *post = team->posts + i;
        if (takes_offer(post)) work(job, i), set_state(post, IDLE);
        for (unsigned spins = 0; state_of(post) != IDLE;) wait_a_little(&spins);
    }
}

void hfq_set_prefetch_task(Team *team, PrefetchTask prefetch) { team->prefetch = prefetch; }
