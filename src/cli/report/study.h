/* What a report is about: members with their settings and metrics, from a run or a fleet. */
#pragma once

#include "cli/input/json_reader.h"
#include "cli/listing.h"

enum { COLUMN_LIMIT = 1000 };

typedef enum column_kind { METRIC, SETTING } column_kind;

typedef struct column {
    char *name;
    column_kind kind;
    bool has_numbers, varies;
} column;

typedef struct point {
    int64_t report; /* points of several metrics with the same one were reported together */
    double step, value;
} point;

typedef enum value_kind { ABSENT, NUMERIC, TEXTUAL, OTHER_JSON } value_kind;

/* A setting, or a metric's latest value with all its numbers so far. */
typedef struct cell {
    value_kind kind;
    char *written; /* text is decoded; the rest is JSON */
    LIST(point) curve;
} cell;

typedef struct attempt {
    char *node, *devices;
    const char *state;
    double started, ended;
} attempt;

typedef struct entrant {
    int64_t id;
    int position, rank; /* the rank is from 1; 0 without a score, or after a failure */
    char *state, *label, *message;
    double seconds;     /* negative if unknown */
    double score, step; /* NaN if there is none */
    LIST(cell) cells;   /* by column, up to the last that it has */
    LIST(attempt) attempts;
} entrant;

typedef struct takeover {
    int64_t taker, step, donor, donor_step;
    char *values; /* in words */
} takeover;

typedef enum direction { UNSTATED, HIGHEST, LOWEST } direction;
typedef enum moment { USUAL_MOMENT, AT_LAST, AT_BEST } moment;

typedef struct criterion {
    const char *metric; /* NULL to have one chosen */
    direction direction;
    moment moment;
} criterion;

typedef struct study {
    const char *folder; /* NULL for a fleet */
    const char *noun, *step_noun;
    bool is_live, lacks_columns;
    tally tally;
    LIST(column) columns;
    LIST(entrant) entrants; /* best first, once ranked */
    LIST(takeover) lineage;
    char *policy_metric;
    criterion by_policy, ranked_by;
    int score_column; /* -1 if nothing has a number */
    bool guesses_direction;
    json_reader json;
    int last_found;
} study;

/* Free the study even if one of these fails. */
covey_status study_of_run(study *s, const char *folder);
covey_status study_of_fleet(study *s, field description);
void study_free(study *s);

/* Sorts the members, and leaves in each cell the value that it had at the scored report. */
covey_status study_rank(study *s, criterion asked);
/* Such as "Ranked by the last accuracy, highest first". */
void add_ranking(text *to, const study *s);

/* An absent one where the member has none. */
const cell *cell_of(const entrant *e, int index);
/* For people: a number to six digits. */
void add_cell(text *to, const cell *c);
/* The columns that people are shown: the score, the other metrics, and the settings that vary. */
typedef LIST(int) column_order;
column_order shown_columns(const study *s);

/* For the two sources. */
covey_status study_begin(study *s, const char *noun, const char *step_noun);
/* The pointer holds until the next is added. */
entrant *study_add_entrant(study *s, int64_t id, const char *state, const char *label,
                           const char *message);
/* NULL past the limit of columns. */
cell *study_cell(study *s, entrant *e, column_kind kind, const char *name);
void cell_set_number(cell *c, double number);
/* What is not JSON counts as text. */
void cell_set_json(cell *c, const study *s, const char *json, size_t length);
/* The members of a JSON object; those of objects within it get dotted names. */
void study_add_object(study *s, entrant *e, column_kind kind, const char *prefix, const char *json);
void study_add_takeover(study *s, takeover t, const char *values_json);
void study_set_policy(study *s, const char *policy, const char *metric, bool maximizes);
