/* The forms in which a ranked study is given out. None lets a user's text act as anything else. */
#pragma once

#include "cli/report/study.h"

/* For a terminal: the first `rows` members, in lines cut to `width` unless that is 0. */
void add_leaderboard(text *to, const study *s, int rows, int width);
void add_csv(text *to, const study *s);
void add_json(text *to, const study *s);
void add_page(text *to, const study *s);
/* Adds to the event files what they lack. */
covey_status write_tensorboard(const char *folder, const study *s);
