/* Sharing one pass among threads. */
#include "harness.h"

#include <sched.h>

typedef struct tally {
    atomic_int *runs; /* by part */
    atomic_int *helped;
    pthread_t owner;
} tally;

/* The owner does not leave its first part until a helper has run one. */
static void count_parts(const void *arguments, const call *c, int first, int end)
{
    (void)c;
    const tally *t = arguments;
    for (int part = first; part < end; part++)
        t->runs[part]++;
    if (!pthread_equal(pthread_self(), t->owner))
        ++*t->helped;
    while (!*t->helped)
        sched_yield();
}

static offer offers[3];
static team crew = {.offers = offers, .size = COUNT(offers)};
static atomic_int unfinished = 1;

static void *help(void *argument)
{
    team_help(&crew, &unfinished);
    return argument;
}

static void helpers_run_parts_and_each_part_runs_once(void **state)
{
    (void)state;
    pthread_t helpers[2];
    for (int i = 0; i < COUNT(helpers); i++)
        assert_int_equal(pthread_create(&helpers[i], NULL, help, NULL), 0);
    while (crew.helpers == 0)
        sched_yield();
    for (int parts = 2; parts <= MAX_PARTS; parts++) {
        atomic_int runs[MAX_PARTS] = {0}, helped = 0;
        tally t = {runs, &helped, pthread_self()};
        assert_true(team_run(&crew, &offers[1], &(pass){count_parts, &t, parts, 1}, NULL, true));
        for (int part = 0; part < MAX_PARTS; part++)
            assert_int_equal(runs[part], part < parts);
    }
    unfinished = 0;
    for (int i = 0; i < COUNT(helpers); i++)
        pthread_join(helpers[i], NULL);
}

static int parts_run;

static void cancel_at_once(const void *arguments, const call *c, int first, int end)
{
    (void)arguments, (void)c;
    parts_run += end - first;
    crew.cancelled = true;
}

static void a_long_pass_is_cut_short_unless_it_is_the_update(void **state)
{
    (void)state;
    const pass long_pass = {cancel_at_once, NULL, MAX_PARTS, 1e12};
    assert_false(team_run(&crew, offers, &long_pass, NULL, true));
    assert_in_range(parts_run, 1, MAX_PARTS / 8);
    parts_run = 0;
    assert_true(team_run(&crew, offers, &long_pass, NULL, false));
    assert_int_equal(parts_run, MAX_PARTS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(helpers_run_parts_and_each_part_runs_once),
        cmocka_unit_test(a_long_pass_is_cut_short_unless_it_is_the_update),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
