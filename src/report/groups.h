/* Members that differ only in a seed repeat one experiment. They form a group, which is ranked by
 * their mean. */
#pragma once

#include "report/study.h"

typedef struct grouping {
    strings over; /* if there are none, the settings named seed or fold */
    bool is_off;
} grouping;

/* The study must be ranked. By default it gets no groups unless one would have several members. */
covey_status study_group(study *s, const grouping *asked);

/* ---- group_settings.c: the settings of members, as grouping sees them ---- */

/* Sets `over`, which the other functions of that file read. */
covey_status choose_over(study *s, const strings *names);
bool is_over(const study *s, int index);
/* The value that the member began with, since a job may write to its config. */
const cell *given_setting(const study *s, const member *m, int index);
bool setting_varies(const study *s, int index);
/* Adds text that is the same just for equal values, so for 0.001 and "1e-3". */
void add_canonical(text *to, const cell *c);

/* The numbers in a text that are a member's seed: bit i is for the ith from that end. */
typedef struct seed_places {
    uint64_t from_start, from_end;
} seed_places;

/* Where this setting has each member's value of the setting `seed`, as an output path may. */
seed_places find_seed(const study *s, int index, int seed);
/* The member's setting with {seed} in those places. `places` has an entry for each of `over`. Free
 * its `written`. */
cell without_seeds(const study *s, const member *m, int index, const seed_places *places);

/* ---- group_statistics.c ---- */

/* Fills in the groups from their members, and sorts them. */
void rank_groups(study *s);
bool is_averaged(const study *s, int index);

/* ---- group_text.c: groups, for people to read ---- */

/* The score, the other averaged metrics, and the settings that differ between groups. */
column_order shown_group_columns(const study *s);
void add_over(text *to, const study *s);          /* "seed and fold" */
void add_group_count(text *to, const group *g);   /* "5", or "4/5" if only four count */
void add_group_state(text *to, const group *g);   /* "done", or "4 done, 1 failed" */
void add_group_steps(text *to, const group *g);   /* "10", or "3-10" */
void add_group_members(text *to, const group *g); /* "0-4", or "0,3,6" */
/* A setting, or a metric's mean and standard deviation. */
void add_group_cell(text *to, const study *s, const group *g, int index);
