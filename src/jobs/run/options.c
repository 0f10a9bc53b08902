#include "jobs/run/options.h"

#include "jobs/common/memory.h"
#include "jobs/common/text.h"
#include "jobs/common/units.h"
#include "jobs/placement.h"

options default_options(void)
{
    return (options){.gpus = UNKNOWN, .seed = UNKNOWN};
}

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

covey_status options_set(options *o, const char *name, const char *value)
{
    const struct {
        const char *name;
        int64_t *count, low, high;
    } counts[] = {
        {"gpus", &o->gpus, 0, MAX_CARDS},  {"jobs_per_gpu", &o->jobs_per_gpu, 1, CONCURRENCY_LIMIT},
        {"cpus", &o->cpus, 1, 1 << 16},    {"max_jobs", &o->max_jobs, 1, CONCURRENCY_LIMIT},
        {"retries", &o->retries, 0, 1000}, {"seed", &o->seed, 0, INT64_MAX},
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
    return FAIL(COVEY_INVALID, "is not an option");
}
