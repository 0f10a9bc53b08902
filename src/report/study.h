/* A study is the data of a report: members with their settings and metrics, from a run or a
 * fleet, and the groups of members that repeat one another. */
#pragma once

#include "jobs/run/record.h"
#include "support/json_reader.h"
#include "support/terminal.h"

enum { COLUMN_LIMIT = 1000 };

typedef enum column_kind { METRIC, SETTING } column_kind;

typedef struct column {
    char *name;
    column_kind kind;
    bool has_numbers, has_text, varies;
    bool has_given_steps; /* some point came with a step, which no metric may replace */
    const char *axis;     /* what its points' steps count, once the study is ranked */
    bool has_fractional_steps;
} column;

typedef struct point {
    int64_t report; /* points of several metrics with the same one were reported together */
    double step, value;
} point;

typedef LIST(point) points;

typedef enum value_kind { ABSENT, NUMERIC, TEXTUAL, OTHER_JSON } value_kind;

/* A setting, or a metric's latest value with all its numbers so far. */
typedef struct cell {
    value_kind kind;
    char *written; /* text is decoded; the rest is JSON */
    points curve;
} cell;

typedef LIST(cell) cells;

typedef struct attempt {
    char *node, *devices;
    const char *state;
    double started, ended;
} attempt;

typedef struct member {
    int64_t id;
    int position, rank; /* the rank is from 1; 0 without a score, or after a failure */
    char *state, *label, *message;
    double seconds;     /* negative if unknown */
    double score, step; /* NaN if there is none */
    cells cells;        /* by column, up to the last that it has */
    cells given;        /* the settings that it began with, if it has changed them */
    LIST(attempt) attempts;
    const struct group *group; /* NULL unless the study has groups */
} member;

/* `std` is the sample's standard deviation. It is NaN for fewer than two numbers, and the mean for
 * none. */
typedef struct statistic {
    double mean, std;
    int count;
} statistic;

/* A group's setting, or what its counted members give for a metric. */
typedef struct group_cell {
    cell cell;       /* the setting, or the curve of means */
    statistic *band; /* for each point of that curve */
    statistic value;
} group_cell;

typedef struct group {
    int id, rank;           /* ids follow the first members' positions; rank is 0 without a score */
    LIST(member *) members; /* by position */
    int counted;            /* how many of them its statistics are of */
    bool is_whole;          /* all of them have ended with a score */
    state_counts state_counts;
    double earliest, latest; /* steps of the counted scores, or NaN */
    group_cell *cells;       /* by column */
} group;

typedef LIST(int) column_order;

typedef struct state_copy {
    int64_t recipient, step, donor, donor_step;
    char *values; /* in words */
} state_copy;

typedef enum direction { UNSTATED, HIGHEST, LOWEST } direction;
typedef enum score_time { AT_DEFAULT, AT_LAST, AT_BEST } score_time;

typedef struct criterion {
    const char *metric; /* NULL to have one chosen */
    direction direction;
    score_time score_time;
} criterion;

typedef struct study {
    const char *folder; /* NULL unless it was read from one */
    const char *noun, *step_noun;
    bool has_jobs, is_live, is_pbt, lacks_columns;
    state_counts state_counts;
    LIST(column) columns;
    LIST(member) members; /* best first, once ranked */
    LIST(state_copy) lineage;
    char *policy_metric;
    criterion by_policy, ranked_by;
    int score_column; /* -1 if nothing has a number */
    bool guesses_direction;
    int last_found;
    column_order over;  /* the settings in which a group's members differ */
    LIST(group) groups; /* best first; none if the study is not grouped */
    text notes;         /* on the grouping, a sentence to a line */
} study;

/* Free the study even if one of these fails. */
covey_status study_of_run(study *s, const char *folder);
covey_status study_of_python(study *s, field description);
void study_free(study *s);

/* Sorts the members, and leaves in each cell the value that it had at the scored report. */
covey_status study_rank(study *s, criterion asked);
/* Such as "6 jobs in 2 groups: 5 done, 1 failed". */
void add_tally(text *to, const study *s, bool of_groups);
/* Such as "Ranked by the last accuracy, highest first". */
void add_ranking(text *to, const study *s, bool of_groups);

/* For study_rank: a metric named step or epoch gives the other metrics' points their steps. */
void study_choose_axes(study *s);
bool is_axis_metric(const column *c);
/* What the step of a score counts. */
const char *score_axis(const study *s);

/* Returns an ABSENT cell if the member has none in that column. */
const cell *cell_of(const member *m, int index);
/* Whether they are written alike. */
bool is_same_cell(const cell *a, const cell *b);
/* Whether it is a number, or text that spells one in decimal. `number` is NaN if not. */
bool cell_number(const cell *c, double *number);
/* Adds the value for people to read, with a number rounded to six digits. */
void add_cell(text *to, const cell *c);
/* The columns that people are shown: the score, the other metrics, and the settings that vary. */
column_order shown_columns(const study *s);
/* Words end at punctuation, and where a capital follows a small letter. Case does not matter.
 * `words` has a space after each. */
bool has_word(const char *name, const char *words);

/* For study_of_run and study_of_python. */
void study_begin(study *s, const char *noun, const char *step_noun);
/* The pointer holds until the next is added. */
member *study_add_member(study *s, int64_t id, const char *state, const char *label,
                         const char *message);
/* NULL past the limit of columns. */
cell *study_cell(study *s, member *m, column_kind kind, const char *name);
void cell_set_number(cell *c, double number);
/* What is not JSON counts as text. */
void cell_set_json(cell *c, field json);
/* `step` is NaN if the job gave none. Call member_end_reports after the member's last. */
void study_add_report(study *s, member *m, int64_t report, double step, const char *name,
                      const char *json);
void member_end_reports(member *m);
/* These take a JSON object. The members of objects within it get dotted names. */
void study_add_result(study *s, member *m, const char *json);
void study_add_settings(study *s, member *m, const char *json);
void study_add_given_settings(study *s, member *m, const char *json);
void study_add_copy(study *s, state_copy t, const char *values_json);
void study_set_policy(study *s, const char *policy, const char *metric, bool maximizes);
