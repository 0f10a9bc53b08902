#include "jobs/run/options.h"

#include "jobs/placement.h"
#include "support/text.h"

#include <stdlib.h>

enum { DEFAULT_GRACE = 1, DEFAULT_REDUCTION = 4, MOST_STEPS = 1000 * 1000 * 1000 };

static covey_status set_gpu_memory(options *o, const char *value)
{
    o->measures_memory = equal(value, "auto");
    o->gpu_memory = 0;
    if (o->measures_memory)
        return COVEY_OK;
    if (parse_size(&o->gpu_memory, value))
        return FAIL(COVEY_INVALID, "must be a size such as 3GB or 500MiB, or auto, not \"%.40s\"",
                    value);
    if (o->gpu_memory < MEGABYTE)
        return FAIL(COVEY_INVALID, "must be at least 1MB, not \"%.40s\"; give a unit, as in 3GB",
                    value);
    return COVEY_OK;
}

static const char *const POLICY_NAMES[] = {[COVEY_NO_POLICY] = "",
                                           [COVEY_PBT] = "pbt",
                                           [COVEY_ASHA] = "asha",
                                           [COVEY_EARLY_STOPPING] = "early-stopping"};

const char *policy_name(covey_policy_kind kind)
{
    return POLICY_NAMES[kind];
}

static covey_status set_policy(options *o, const char *value)
{
    for (o->policy.kind = LENGTH(POLICY_NAMES) - 1; o->policy.kind; o->policy.kind--)
        if (equal(value, policy_name(o->policy.kind)))
            return COVEY_OK;
    return FAIL(COVEY_INVALID, "must be asha or early-stopping, not \"%.40s\"", value);
}

static covey_status set_change_rule(options *o, const char *value)
{
    static const char *const names[] = {
        [REFUSE_CHANGES] = "error", [KEEP_CHANGED] = "keep", [RERUN_CHANGED] = "rerun"};
    for (o->changed = REFUSE_CHANGES; o->changed <= RERUN_CHANGED; o->changed++)
        if (equal(value, names[o->changed]))
            return COVEY_OK;
    return FAIL(COVEY_INVALID, "must be error, keep or rerun, not \"%.40s\"", value);
}

static covey_status set_ranked_metric(options *o, const char *value, bool maximizes)
{
    if (*o->ranked_metric)
        return FAIL(COVEY_INVALID, "names a second metric, and a policy ranks by one");
    if (!*value || strlen(value) >= sizeof o->ranked_metric)
        return FAIL(COVEY_INVALID, "needs the name of a metric, of up to 255 bytes");
    memcpy(o->ranked_metric, value, strlen(value) + 1);
    o->policy.maximizes = maximizes;
    return COVEY_OK;
}

covey_status options_set(options *o, const char *name, const char *value)
{
    const struct {
        const char *name;
        int64_t *count, low, high;
    } counts[] = {
        {"gpus", &o->gpus, 0, MAX_GPUS},
        {"jobs_per_gpu", &o->jobs_per_gpu, 1, CONCURRENCY_LIMIT},
        {"cpus", &o->cpus, 1, 1 << 16},
        {"max_jobs", &o->max_jobs, 1, CONCURRENCY_LIMIT},
        {"retries", &o->retries, 0, 1000},
        {"seed", &o->seed, 0, INT64_MAX},
        {"every", &o->policy.every, 1, MOST_STEPS},
        {"grace", &o->policy.grace, 1, MOST_STEPS},
        {"reduction", &o->policy.reduction, 2, MOST_STEPS},
        {"patience", &o->policy.patience, 1, MOST_STEPS},
    };
    if (equal(name, "gpus") && starts_with(value, "0."))
        return FAIL(COVEY_INVALID, "must be a whole number; to share a GPU, give a job's GPU "
                                   "memory or the jobs per GPU");
    for (int i = 0; i < LENGTH(counts); i++)
        if (equal(name, counts[i].name))
            return parse_count(counts[i].count, value, counts[i].low, counts[i].high);
    if (equal(name, "gpu_memory"))
        return set_gpu_memory(o, value);
    if (equal(name, "timeout"))
        return parse_duration(&o->timeout, value);
    if (equal(name, "changed"))
        return set_change_rule(o, value);
    if (equal(name, "policy"))
        return set_policy(o, value);
    if (equal(name, "maximize") || equal(name, "minimize"))
        return set_ranked_metric(o, value, equal(name, "maximize"));
    if (equal(name, "synchronous")) {
        o->policy.is_synchronous = equal(value, "1");
        return COVEY_OK;
    }
    if (!equal(name, "fraction"))
        return FAIL(COVEY_INVALID, "is not an option");
    o->policy.fraction = strtod(value, NULL);
    return COVEY_OK;
}

covey_status options_finish(options *o)
{
    covey_policy *p = &o->policy;
    if (p->kind != COVEY_ASHA && (p->grace || p->reduction))
        return FAIL(COVEY_INVALID, "--grace and --reduction go with --policy asha");
    if ((p->kind == COVEY_EARLY_STOPPING) != (p->patience > 0))
        return FAIL(COVEY_INVALID, "--patience and --policy early-stopping go together");
    if ((p->kind != COVEY_NO_POLICY) != (*o->ranked_metric != '\0'))
        return FAIL(COVEY_INVALID,
                    "--policy goes together with --maximize NAME or --minimize NAME");
    p->grace = p->grace ? p->grace : DEFAULT_GRACE;
    p->reduction = p->reduction ? p->reduction : DEFAULT_REDUCTION;
    return p->kind ? covey_policy_check(p) : COVEY_OK;
}
