#include "report/report.h"

#include "support/clock.h"
#include "support/draft.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

enum { FOLLOW_SECONDS = 2 };

bool is_printed(const report_options *o, int format)
{
    return o->targets[format] && equal(o->targets[format], "-");
}

static covey_status save(const char *path, const text *content)
{
    char draft[PATH_MAX], target[PATH_MAX];
    int file = covey_draft_open(draft, target, path), cause = file < 0 ? -file : 0;
    if (file >= 0) {
        if (!write_all(file, text_string(content), content->length) || (*draft && fsync(file)))
            cause = errno;
        if (close(file) && !cause)
            cause = errno;
        if (*draft && !cause && rename(draft, target))
            cause = errno;
        if (*draft && cause)
            unlink(draft);
    }
    return cause ? FAIL(COVEY_SYSTEM, "cannot write %.300s: %s", path, strerror(cause)) : COVEY_OK;
}

/* Without `prints`, only the files are written. */
static covey_status write_report(study *s, const report_options *o, bool prints)
{
    static void (*const add_format[FORMATS])(text *, const study *) = {add_csv, add_json, add_page};
    TRY(study_rank(s, o->ranking));
    TRY(study_group(s, &o->grouping));
    for (int i = 0; i < FORMATS; i++) {
        if (!o->targets[i] || (is_printed(o, i) && !prints))
            continue;
        SCOPED text raw = {0}, made = {0};
        add_format[i](&raw, s);
        text_add_escaping_directions(&made, text_string(&raw), raw.length);
        if (is_printed(o, i))
            fputs(text_string(&made), stdout);
        else
            TRY(save(o->targets[i], &made));
    }
    if (o->targets[TENSORBOARD])
        TRY(write_tensorboard(o->targets[TENSORBOARD], s));
    if (prints && !is_printed(o, CSV) && !is_printed(o, JSON) && !is_printed(o, HTML)) {
        SCOPED text made = {0};
        add_leaderboard(&made, s, (int)o->rows, terminal_size(STDOUT_FILENO).columns);
        fputs(text_string(&made), stdout);
    }
    return COVEY_OK;
}

covey_status report_run(bool *lacks_columns, const report_options *o)
{
    for (;;) {
        double start = now();
        study s;
        covey_status status = study_of_run(&s, o->folder);
        bool is_last = !o->follows || !s.is_live;
        status = status ? status : write_report(&s, o, is_last);
        *lacks_columns = s.lacks_columns;
        study_free(&s);
        if (status || is_last)
            return status;
        /* Following takes a tenth of a core at most. */
        poll(NULL, 0, (int)(1000 * fmax(FOLLOW_SECONDS, 10 * (now() - start))));
    }
}

covey_status report_python(bool *lacks_columns, const report_options *o, field description)
{
    SCOPED_WITH(study_free) study s = {0};
    TRY(study_of_python(&s, description));
    *lacks_columns = s.lacks_columns;
    return write_report(&s, o, true);
}
