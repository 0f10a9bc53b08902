/* A study of a fleet's history or of the results of covey.map. python/covey/_fleet/history.py and
 * python/covey/_jobs/results.py write the messages. */
#include "report/study.h"

#include <math.h>

/* Both hold a double for each row of the history. `axis` has its epoch or its step. */
static void add_curve(cell *c, field values, field axis)
{
    size_t bytes = values.length < axis.length ? values.length : axis.length;
    for (size_t i = 0; i < bytes / sizeof(double); i++) {
        point p = {.report = (int64_t)i};
        memcpy(&p.step, axis.data + i * sizeof(double), sizeof(double));
        memcpy(&p.value, values.data + i * sizeof(double), sizeof(double));
        LIST_ADD(c->curve, p);
    }
    if (c->curve.count)
        cell_set_number(c, c->curve.items[c->curve.count - 1].value);
}

static void read_member(study *s, field *from)
{
    member *m = study_add_member(s, s->members.count, take_string(from), "", "");
    const char *settings = take_string(from);
    field axis = take_field(from);
    while (from->length) {
        cell *c = study_cell(s, m, METRIC, take_string(from));
        field values = take_field(from);
        if (c)
            add_curve(c, values, axis);
    }
    study_add_settings(s, m, settings);
}

static void read_job(study *s, field *from)
{
    const char *state = take_string(from), *label = take_string(from);
    member *m = study_add_member(s, s->members.count, state, label, take_string(from));
    const char *settings = take_string(from), *result = take_string(from);
    for (int64_t number = 0; from->length; number++)
        for (field report = take_field(from); report.length;) {
            const char *name = take_string(&report);
            study_add_report(s, m, number, NAN, name, take_string(&report));
        }
    member_end_reports(m);
    study_add_result(s, m, result);
    study_add_settings(s, m, settings);
}

static void add_copy(study *s, field *from)
{
    state_copy t = {.recipient = take_number(from)};
    t.donor = take_number(from);
    t.step = take_number(from);
    t.donor_step = take_number(from);
    study_add_copy(s, t, take_string(from));
}

static void set_policy(study *s, field *from)
{
    const char *policy = take_string(from), *metric = take_string(from);
    study_set_policy(s, policy, metric, take_number(from));
}

covey_status study_of_python(study *s, field description)
{
    field nouns = take_field(&description);
    const char *noun = take_string(&nouns);
    study_begin(s, noun, take_string(&nouns));
    while (description.length) {
        field message = take_field(&description);
        const char *verb = take_string(&message);
        if (equal(verb, "member"))
            read_member(s, &message);
        else if (equal(verb, "job"))
            read_job(s, &message);
        else if (equal(verb, "copy"))
            add_copy(s, &message);
        else if (equal(verb, "policy"))
            set_policy(s, &message);
        else
            return FAIL(COVEY_INVALID, "that is neither a history nor a list of results");
    }
    return COVEY_OK;
}
