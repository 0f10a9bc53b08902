/* Placement against simulated histories: several runs, jobs that allocate late, cards that give
 * memory back late, other people's memory, and readings that are unknown. */
#include "harness.h"
#include "jobs/common/units.h"
#include "jobs/placement.h"

#include <stdlib.h>

#define GB ((int64_t)1000 * 1000 * 1000)

enum {
    HISTORIES = 5000,
    TICKS = 300,
    CARDS = 4,
    RUNS = 3,
    MOST_JOBS = 128,
    LONGEST_JOB = 12,
    LATEST_RELEASE = 3,
    /* A job waits for one turn of each older one, and then for the cards that it claimed to empty.
     */
    LONGEST_WAIT = 2 * RUNS * (LONGEST_JOB + LATEST_RELEASE + 1),
};

typedef struct sim_job {
    request wanted;
    card_set cards;
    int since, allocates_at, ends_at, releases_at;
    bool is_released; /* by covey, whatever the card says */
    int64_t use[CARDS], others[CARDS];
} sim_job;

typedef struct world {
    card_state cards[CARDS];
    int64_t sizes[CARDS], strangers[CARDS];
    int card_count, cores, tick, started;
    bool knows_use;
    sim_job jobs[MOST_JOBS], heads[RUNS];
    int job_count;
    holding holdings[MOST_JOBS * CARDS];
} world;

static int64_t use_now(const world *w, const sim_job *job, int card)
{
    bool holds = w->tick >= job->allocates_at && w->tick < job->releases_at;
    return has_card(job->cards, card) && holds ? job->use[card] : 0;
}

static holding holding_of(const world *w, const sim_job *job, int card)
{
    bool is_listed = w->knows_use && w->tick < job->ends_at;
    return (holding){card,
                     job->wanted.portion,
                     is_listed ? use_now(w, job, card) : UNKNOWN,
                     job->others[card],
                     job->since,
                     true};
}

static machine_view look(world *w, bool omits_ended)
{
    machine_view view = {.card_count = w->card_count,
                         .holdings = w->holdings,
                         .cores = w->cores,
                         .host_free = 1000 * GB};
    for (int card = 0; card < w->card_count; card++) {
        int64_t free = w->sizes[card] - w->strangers[card];
        for (sim_job *job = w->jobs; job < w->jobs + w->job_count; job++) {
            free -= use_now(w, job, card);
            if (!(omits_ended && w->tick >= job->ends_at) && !job->is_released &&
                has_card(job->cards, card))
                w->holdings[view.holding_count++] = holding_of(w, job, card);
        }
        assert_true(free >= 0);
        view.cards[card] = w->cards[card];
        view.cards[card].free = w->cards[card].total == UNKNOWN ? UNKNOWN : free;
    }
    for (int i = 0; i < w->job_count; i++)
        view.cores_ours += w->tick < w->jobs[i].ends_at ? w->jobs[i].wanted.cores : 0;
    return view;
}

static void open_world(world *w)
{
    static const int64_t sizes[] = {8 * GB, 16 * GB, 24 * GB, 80 * GB};
    *w = (world){.card_count = random_int(1, CARDS),
                 .cores = random_int(1, 16),
                 .knows_use = random_int(0, 1)};
    for (int i = 0; i < w->card_count; i++) {
        w->sizes[i] = sizes[random_int(0, COUNT(sizes) - 1)];
        bool is_readable = random_int(0, 9);
        w->strangers[i] =
            is_readable && !random_int(0, 2) ? w->sizes[i] * random_int(1, 9) / 10 : 0;
        w->cards[i] = (card_state){.total = is_readable ? w->sizes[i] : UNKNOWN,
                                   .is_usable = i == 0 || random_int(0, 9),
                                   .takes_one_process = !random_int(0, 9)};
    }
}

/* One that could start if covey's jobs left; others may wait for ever, rightly. */
static sim_job next_job(world *w)
{
    world idle = *w;
    idle.job_count = 0;
    machine_view view = look(&idle, false);
    for (;;) {
        request wanted = {.gpus = random_int(0, 3) ? 1 : random_int(1, w->card_count),
                          .cores = random_int(0, 3) ? 0 : random_int(1, w->cores)};
        int kind = random_int(0, 3);
        wanted.portion.per_gpu = kind == 0 ? 1 : kind == 1 ? 0 : random_int(2, 5);
        wanted.portion.memory = kind % 2 ? random_int(1, 16) * GB / 2 : 0;
        if (place(&view, &wanted, 0).verdict == PLACE_START)
            return (sim_job){.wanted = wanted, .since = w->tick};
    }
}

static void check_not_overcommitted(const world *w, int card)
{
    int jobs = 0, counted = 0;
    int64_t reserved = 0;
    bool has_exclusive = w->cards[card].takes_one_process;
    for (const sim_job *job = w->jobs; job < w->jobs + w->job_count; job++) {
        if (!has_card(job->cards, card) || job->is_released)
            continue;
        portion p = job->wanted.portion;
        jobs++;
        counted += p.per_gpu ? 60 / p.per_gpu : 0;
        reserved += p.memory;
        has_exclusive |= p.per_gpu == 1;
    }
    assert_true(w->cards[card].is_usable);
    assert_true(jobs == 1 || !has_exclusive);
    assert_true(counted <= 60);
    assert_true(reserved <= w->sizes[card] - w->strangers[card]);
}

static void start(world *w, const sim_job *head, card_set cards, const machine_view *view)
{
    assert_int_equal(__builtin_popcountll(cards), head->wanted.gpus);
    assert_true(view->cores_ours + head->wanted.cores <= w->cores);
    assert_true(w->job_count < MOST_JOBS);
    int length = random_int(1, LONGEST_JOB);
    sim_job job = {head->wanted, cards, w->started++, w->tick + random_int(0, length - 1),
                   .ends_at = w->tick + length};
    /* Late memory shows only in readings; and where each job's use is unknown, only on a card that
     * the job had to itself. */
    bool can_be_late = w->knows_use || job.wanted.portion.per_gpu == 1;
    job.releases_at = job.ends_at + (can_be_late ? random_int(0, LATEST_RELEASE) : 0);
    for (int card = 0; card < w->card_count; card++) {
        job.others[card] = others_memory(view, card);
        job.use[card] = job.wanted.portion.per_gpu == 1 ? w->sizes[card] - w->strangers[card]
                                                        : job.wanted.portion.memory;
        if (has_card(cards, card) && w->cards[card].total == UNKNOWN)
            job.releases_at = job.ends_at;
    }
    w->jobs[w->job_count++] = job;
    for (int card = 0; card < w->card_count; card++)
        if (has_card(cards, card))
            check_not_overcommitted(w, card);
}

static void release_drained(world *w)
{
    for (int i = w->job_count - 1; i >= 0; i--) {
        const sim_job *job = &w->jobs[i];
        if (w->tick < job->ends_at)
            continue;
        machine_view view = look(w, true);
        bool is_back = true;
        for (int card = 0; !job->is_released && card < w->card_count; card++) {
            holding ended = holding_of(w, job, card);
            is_back &= !has_card(job->cards, card) || memory_is_back(&view, &ended);
        }
        if (is_back)
            w->jobs[i].is_released = true;
        if (is_back && w->tick >= job->releases_at)
            w->jobs[i] = w->jobs[--w->job_count];
    }
}

/* The heads are in the order of their waits. */
static void place_heads(world *w)
{
    card_set claimed = 0;
    int claimed_cores = 0;
    for (int i = 0; i < RUNS;) {
        sim_job *head = &w->heads[i];
        machine_view view = look(w, false);
        view.claimed = claimed;
        view.cores_others = claimed_cores;
        decision d = place(&view, &head->wanted, head->cards);
        assert_int_not_equal(d.verdict, PLACE_NEVER);
        if (d.verdict == PLACE_WAIT) {
            assert_true(*d.reason);
            assert_in_range(w->tick - head->since, 0, LONGEST_WAIT);
            claimed |= head->cards = d.cards;
            claimed_cores += d.blocks_all ? head->wanted.cores : 0;
            i++;
            continue;
        }
        assert_false(d.cards & claimed);
        start(w, head, d.cards, &view);
        for (int later = i; later < RUNS - 1; later++)
            w->heads[later] = w->heads[later + 1];
        w->heads[RUNS - 1] = next_job(w);
    }
}

static bool has_usable_room(const world *w)
{
    return w->strangers[0] <= w->sizes[0] / 2;
}

static void never_overcommits_and_never_starves(void **state)
{
    (void)state;
    const char *fewer = getenv("COVEY_TEST_SEEDS");
    world *w = malloc(sizeof *w);
    assert_non_null(w);
    for (long seed = 0; seed < (fewer ? strtol(fewer, NULL, 10) : HISTORIES); seed++) {
        seed_numbers((uint64_t)seed);
        do
            open_world(w);
        while (!has_usable_room(w));
        for (int i = 0; i < RUNS; i++)
            w->heads[i] = next_job(w);
        for (; w->tick < TICKS; w->tick++) {
            release_drained(w);
            place_heads(w);
        }
        assert_true(w->started >= TICKS / (LONGEST_JOB + LATEST_RELEASE + 1));
    }
    free(w);
}

static machine_view two_cards(void)
{
    return (machine_view){
        .cards = {{8 * GB, 8 * GB, .is_usable = true}, {24 * GB, 24 * GB, .is_usable = true}},
        .card_count = 2,
        .cores = 4,
        .host_free = 10 * GB};
}

static void more_room_ends_at_the_largest_card_alone(void **state)
{
    (void)state;
    machine_view view = two_cards();
    portion p = {.memory = 5 * GB};
    const int64_t steps[] = {10 * GB, 20 * GB, 20 * GB};
    for (int i = 0; i < COUNT(steps); i++) {
        assert_true(more_room(&p, &view, 1, 8 * GB));
        assert_int_equal(p.memory, steps[i]);
    }
    assert_int_equal(p.per_gpu, 1);
    assert_int_equal(place(&view, &(request){1, p, 0, 0}, 0).cards, only_card(1));
    p.memory = 0;
    assert_true(more_room(&p, &view, 1, 8 * GB));
    assert_int_equal(place(&view, &(request){1, p, 0, 0}, 0).cards, only_card(1));
    assert_false(more_room(&p, &view, 1, 24 * GB));
}

static void host_memory_holds_back_all_but_the_only_job(void **state)
{
    (void)state;
    machine_view view = two_cards();
    request wanted = {.host_memory = 11 * GB};
    assert_int_equal(place(&view, &wanted, 0).verdict, PLACE_START);
    view.running = 1;
    assert_string_equal(place(&view, &wanted, 0).reason,
                        "host memory: a job takes about 11.0 GB, and 10.0 GB is left");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(never_overcommits_and_never_starves),
        cmocka_unit_test(more_room_ends_at_the_largest_card_alone),
        cmocka_unit_test(host_memory_holds_back_all_but_the_only_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
