#include "gpu/runner.h"

#include "fleet/profile.h"
#include "gpu/wave.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_MEMBERS = 65535, /* along a grid's second axis */
    FIRST_STEPS = 8,
    MOST_STEPS = 1 << 16, /* between two reports */
};

/* Long enough for the pause to cost nothing, and short enough to cancel. */
#define REPORT_SECONDS 0.05

typedef struct runner {
    struct runner *next;
    covey_fleet *fleet;
    gpu_card card;
    member *members; /* of this run */
    int count;
    pthread_t thread;
    bool has_started;
} runner;

static int compare(uintptr_t a, uintptr_t b)
{
    return (a > b) - (a < b);
}

int compare_gpu_members(const covey_task *a, const covey_task *b)
{
    int order = compare((uintptr_t)a->gpu, (uintptr_t)b->gpu);
    order = order ? order : compare((uintptr_t)a->plan, (uintptr_t)b->plan);
    order = order ? order : compare((uintptr_t)b->steps, (uintptr_t)a->steps);
    order = order ? order : compare((uintptr_t)a->feed, (uintptr_t)b->feed);
    return order ? order : compare((uintptr_t)a, (uintptr_t)b);
}

static void fail_member(covey_fleet *fleet, member *m, covey_status status, const char *message)
{
    pthread_mutex_lock(&fleet->lock);
    if (!fleet->failure[0]) {
        m->status = status;
        snprintf(fleet->failure, sizeof fleet->failure, "%s", message);
    }
    pthread_mutex_unlock(&fleet->lock);
    covey_fleet_cancel(fleet);
}

static void fail_on_card(runner *r, member *m, covey_status status)
{
    error_prefix("GPU %d: ", r->card.device.ordinal);
    fail_member(r->fleet, m, status, covey_last_error());
}

/* Without `is_kept`, the steps are lost. Gives whether any member has steps left. */
static bool report(runner *r, const wave *w, bool is_kept)
{
    bool has_more = false;
    for (const squad *s = w->squads; s < w->squads + w->squad_count; s++)
        for (int i = 0; i < s->count; i++) {
            const gpu_member *record = &wave_records(w, s)[i];
            member *m = &s->members[i];
            pthread_mutex_lock(&r->fleet->lock);
            m->steps_done = is_kept ? record->steps_done : 0;
            m->loss_sum = is_kept ? record->loss_sum : 0;
            pthread_mutex_unlock(&r->fleet->lock);
            has_more |= s->launched < m->task->steps;
            if (is_kept && record->failed_check) {
                char message[MESSAGE_SIZE];
                describe_violation(message, m->task->plan->gpu->checks[record->failed_check - 1],
                                   record->failed_value);
                fail_member(r->fleet, m, COVEY_INVALID, message);
            }
        }
    return has_more;
}

static covey_status take_steps(runner *r, wave *w)
{
    for (int64_t steps = FIRST_STEPS; !atomic_load(&r->fleet->cancelled);) {
        double start = monotonic_seconds();
        for (int i = 0; i < w->squad_count; i++)
            TRY(squad_launch(&w->squads[i], &r->card, r->card.lanes[i % LANES], steps));
        TRY(wave_await(w));
        if (!report(r, w, true))
            break;
        double fitting = (double)steps * REPORT_SECONDS / (monotonic_seconds() - start + 1e-6);
        steps = clamp64((int64_t)fitting, 1, min64(MOST_STEPS, 16 * steps));
    }
    return COVEY_OK;
}

/* The steps before an error have changed what the card holds in place, so the host's share of each
 * member must come back even then. */
static void run_wave(runner *r, wave *w)
{
    covey_status status = take_steps(r, w);
    if (status != COVEY_OK)
        fail_on_card(r, w->squads->members, status);
    for (int tries = 0; tries < 2 && (status = wave_finish(w)) != COVEY_OK; tries++)
        fail_on_card(r, w->squads->members, status);
    report(r, w, status == COVEY_OK);
}

static void run_waves(runner *r)
{
    int size = (int)min64(r->count, MOST_MEMBERS);
    for (int first = 0; first < r->count && !atomic_load(&r->fleet->cancelled);) {
        size = (int)min64(size, r->count - first);
        wave w;
        covey_status status = wave_open(&w, &r->card, r->members + first, size);
        if (status == COVEY_OK) {
            run_wave(r, &w);
            first += size;
        } else if (status == COVEY_NO_MEMORY && size > 1) {
            size = (size + 1) / 2;
        } else {
            fail_on_card(r, r->members + first, status);
        }
        if (status != COVEY_OK) /* a copy may still be reading the host's memory */
            r->card.cuda.cuStreamSynchronize(r->card.lanes[0]);
        wave_close(&w);
        card_tidy(&r->card, status != COVEY_OK);
    }
}

static covey_status await_callers(runner *r)
{
    for (int i = 0; i < r->count; i++) {
        void *stream = r->members[i].task->cuda_stream;
        if (i == 0 || stream != r->members[i - 1].task->cuda_stream)
            TRY(CUDA(&r->card.cuda, cuStreamSynchronize, stream));
    }
    return COVEY_OK;
}

static void end_runner(runner *r)
{
    pthread_mutex_lock(&r->fleet->lock);
    r->fleet->busy_runners--;
    pthread_cond_signal(&r->fleet->ended);
    pthread_mutex_unlock(&r->fleet->lock);
}

static void *run_runner(void *argument)
{
    runner *r = argument;
    covey_status status = card_enter(&r->card);
    if (status == COVEY_OK) {
        status = await_callers(r);
        if (status == COVEY_OK)
            run_waves(r);
        card_leave(&r->card);
    }
    if (status != COVEY_OK)
        fail_on_card(r, r->members, status);
    end_runner(r);
    return NULL;
}

static covey_status find_runner(runner **found, covey_fleet *fleet, int gpu)
{
    for (*found = fleet->runners; *found; *found = (*found)->next)
        if ((*found)->card.device.ordinal == gpu)
            return COVEY_OK;
    runner *r = calloc(1, sizeof *r);
    if (!r)
        return FAIL(COVEY_NO_MEMORY, "out of memory for a GPU");
    covey_status status = card_open(&r->card, gpu);
    if (status != COVEY_OK) {
        card_close(&r->card);
        free(r);
        return status;
    }
    r->fleet = fleet;
    r->next = fleet->runners;
    *found = fleet->runners = r;
    return COVEY_OK;
}

covey_status prepare_runners(covey_fleet *fleet, member *members, int count)
{
    for (runner *r = fleet->runners; r; r = r->next)
        r->count = 0;
    for (member *m = members; m < members + count; m++) {
        runner *r;
        m->task->status = find_runner(&r, fleet, m->task->gpu);
        TRY(m->task->status);
        r->members = r->count++ ? r->members : m;
    }
    return COVEY_OK;
}

void start_runners(covey_fleet *fleet, const pthread_attr_t *attr)
{
    for (runner *r = fleet->runners; r; r = r->next)
        fleet->busy_runners += r->count > 0;
    for (runner *r = fleet->runners; r; r = r->next) {
        r->has_started = r->count && !pthread_create(&r->thread, attr, run_runner, r);
        if (r->count && !r->has_started) {
            fail_member(fleet, r->members, COVEY_SYSTEM, "no thread could be started for its GPU");
            end_runner(r);
        }
    }
}

void join_runners(covey_fleet *fleet)
{
    for (runner *r = fleet->runners; r; r = r->next)
        if (r->has_started)
            pthread_join(r->thread, NULL);
}

void covey_fleet_trim(covey_fleet *fleet)
{
    for (runner *r = fleet->runners; r && !fleet->running; r = r->next)
        if (card_enter(&r->card) == COVEY_OK) {
            card_tidy(&r->card, true);
            card_leave(&r->card);
        }
}

void close_runners(covey_fleet *fleet)
{
    for (runner *r; (r = fleet->runners); free(r)) {
        fleet->runners = r->next;
        card_close(&r->card);
    }
}
