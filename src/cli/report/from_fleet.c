/* A study of a fleet's history, as python/covey/_report.py describes it. */
#include "cli/report/study.h"

#include <math.h>

/* `values` holds doubles, one for each epoch from the one after `epochs_before`. */
static void add_curve(cell *c, field values, int64_t epochs_before)
{
    for (size_t i = 0; i < values.length / sizeof(double); i++) {
        point p = {.report = (int64_t)i, .step = (double)epochs_before + (double)i + 1};
        memcpy(&p.value, values.data + i * sizeof(double), sizeof(double));
        LIST_ADD(c->curve, p);
    }
    if (c->curve.count)
        cell_set_number(c, c->curve.items[c->curve.count - 1].value);
}

static void add_member(study *s, field *from)
{
    entrant *e = study_add_entrant(s, s->entrants.count, take_string(from), "", "");
    const char *settings = take_string(from);
    int64_t epochs_before = take_number(from);
    while (from->length) {
        cell *c = study_cell(s, e, METRIC, take_string(from));
        field values = take_field(from);
        if (c)
            add_curve(c, values, epochs_before);
    }
    study_add_object(s, e, SETTING, "", settings);
}

static void add_copy(study *s, field *from)
{
    takeover t = {.taker = take_number(from)};
    t.donor = take_number(from);
    t.step = t.donor_step = take_number(from);
    study_add_takeover(s, t, take_string(from));
}

static void set_policy(study *s, field *from)
{
    const char *policy = take_string(from), *metric = take_string(from);
    study_set_policy(s, policy, metric, take_number(from));
}

covey_status study_of_fleet(study *s, field description)
{
    covey_status status = study_begin(s, "member", "epoch");
    while (!status && description.length) {
        field message = take_field(&description);
        const char *verb = take_string(&message);
        if (equal(verb, "member"))
            add_member(s, &message);
        else if (equal(verb, "copy"))
            add_copy(s, &message);
        else if (equal(verb, "policy"))
            set_policy(s, &message);
        else
            status = FAIL(COVEY_INVALID, "that is not a fleet's history");
    }
    return status;
}
