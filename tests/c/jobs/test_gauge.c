/* What a job's memory counts as, by what the kernel says of it. */
#undef _FORTIFY_SOURCE
#include "harness.h"
#include "support/process.h"
#include "support/text.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *totals;

/* Stands in for the C library's, so that every smaps_rollup reads as `totals`. */
int open(const char *file, int oflag, ...)
{
    int ends[2];
    if (!strstr(file, "/smaps_rollup") || pipe(ends))
        return openat(AT_FDCWD, file, oflag, 0600);
    write_all(ends[1], totals, strlen(totals));
    close(ends[1]);
    return ends[0];
}

static int64_t kilobytes_of_a_child(const char *said)
{
    totals = said;
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    assert_true(child > 0);
    memory_gauge gauge = {0};
    gauge_read(&gauge);
    free(gauge.members.items);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    return gauge.bytes / 1024;
}

static void shared_pages_are_divided_on_old_kernels_too(void **state)
{
    (void)state;
    assert_int_equal(kilobytes_of_a_child("\nRss: 900 kB\nPss: 8 kB\nPss_Anon: 4 kB\n"), 4);
    assert_int_equal(kilobytes_of_a_child("\nRss: 900 kB\nPss: 8 kB\n"), 8);
    /* Mapped files do not count, however large. */
    assert_in_range(kilobytes_of_a_child("\nPss: 900000000 kB\n"), 9, 899999999);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shared_pages_are_divided_on_old_kernels_too)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
