/* Reads scores from lines of output, with PCRE2. */
#pragma once

#include "covey.h"
#include "jobs/common/memory.h"
#include "jobs/common/text.h"

typedef struct metric {
    char *name;
    void *code, *match;
    bool has_group;
} metric;

typedef LIST(metric) metrics;

/* `rule` is NAME=REGEX. The value is the first group that matched, or the whole match. */
covey_status metrics_add(metrics *list, const char *rule);
/* Packs a name and a value in JSON for each metric that the line holds. */
void metrics_find(text *found, const metrics *list, const char *line, size_t length);
void metrics_free(metrics *list);
