/* The GPU's kernels against the CPU's: the doctor's self-test, and the random cases of test_ops.c.
 * Usage: test_gpu_kernels selftest|cases|padded [NAME]
 * COVEY_TEST_FIRST_SEED, COVEY_TEST_GPU_SEEDS and COVEY_TEST_MODE choose among the cases' trials.
 */
#include "trials.h"

#include <string.h>

/* How many trials allowed something, and how many got it. */
typedef struct tally {
    int allowed, used;
} tally;

static tally resident, tf32, padded;
static bool pads;
static int trials;

/* Not each case fits on the chip or has a product, but among all cases some must. */
static bool is_unused(tally t)
{
    return t.allowed >= 10 && !t.used;
}

static void the_selftest_case_passes(void **state)
{
    covey_gpu_info card;
    assert_int_equal(covey_gpu_describe(&card, 0), COVEY_OK);
    for (int allows_tf32 = 0; allows_tf32 < 2; allows_tf32++)
        if (selftest_run((selftest_trial){*state, 0, card.architecture, allows_tf32, false}))
            fail_msg("%s", covey_last_error());
}

static void the_case_matches_the_reference(void **state)
{
    int first = test_setting("COVEY_TEST_FIRST_SEED", 0), failures = 0;
    for (int seed = first; seed < first + test_setting("COVEY_TEST_GPU_SEEDS", 1); seed++) {
        trial t = trial_for(*state, seed);
        t.pads = pads;
        if (!trial_passes(&t)) {
            print_error("ERROR: %s\n", t.failure);
            failures++;
        }
        trials++;
        padded = (tally){padded.allowed + pads, padded.used + t.is_padded};
        resident = (tally){resident.allowed + t.mode->may_reside, resident.used + t.is_resident};
        tf32 = (tally){tf32.allowed + t.mode->allows_tf32, tf32.used + t.uses_tf32};
    }
    assert_int_equal(failures, 0);
}

int main(int count, char **arguments)
{
    struct CMUnitTest tests[MAX_CASES] = {0};
    size_t used = 0;
    bool is_selftest = count > 1 && !strcmp(arguments[1], "selftest");
    pads = count > 1 && !strcmp(arguments[1], "padded");
    for (int i = 0; i < selftest_case_count && is_selftest; i++)
        tests[used++] = (struct CMUnitTest){selftest_cases[i].name, the_selftest_case_passes,
                                            .initial_state = (void *)&selftest_cases[i]};
    for (int i = 0; i < test_case_count && !is_selftest; i++)
        tests[used++] = (struct CMUnitTest){test_cases[i].name, the_case_matches_the_reference,
                                            .initial_state = (void *)&test_cases[i]};
    if (count > 2)
        cmocka_set_test_filter(arguments[2]);
    const int failures = _cmocka_run_group_tests("GPU kernels", tests, used, NULL, NULL);
    if (trials)
        print_message("%d trials, %d resident, %d with TF32, %d padded\n", trials, resident.used,
                      tf32.used, padded.used);
    return failures ||
           (count == 2 && (is_unused(resident) || is_unused(tf32) || is_unused(padded)));
}
