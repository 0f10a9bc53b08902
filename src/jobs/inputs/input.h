/* One thing that a job was made from, as it was then. */
#pragma once

#include "jobs/inputs/stamp.h"
#include "support/wire.h"

typedef enum input_kind {
    INPUT_FILE,
    INPUT_MODULE,    /* a Python file, without its comments */
    INPUT_LISTING,   /* the names in a folder */
    INPUT_SETTINGS,  /* that the caller has made in the module at this path */
    OUTPUT,          /* a path that the run wrote, and that is thus no input */
    INPUT_PROGRAM,   /* whatever PATH finds by this name */
    INPUT_VARIABLE,  /* of the environment */
    INPUT_DIRECTORY, /* the working one */
    INPUT_WORK,      /* named by a function's fingerprint, or by a command's setting */
    INPUT_CONFIG,    /* that the owner has composed for the job with these overrides */
    INPUT_PRODUCT,   /* a folder of outputs that must stay, as seen from the run's folder */
    INPUT_UNSEEN,    /* named by the reason why the job's reads are not known */
    INPUT_KINDS
} input_kind;

static inline bool is_named_by_path(input_kind kind)
{
    return kind <= OUTPUT;
}

typedef enum input_method {
    BY_CONTENT,
    BY_OUTLINE, /* size, time and a sample, for what is too large to read */
    BY_ABSENCE,
    BY_NOTHING, /* it changed before it could be read */
    INPUT_METHODS
} input_method;

typedef enum fate {
    UNJUDGED,
    UNCHANGED,
    CHANGED,
    GONE,
    APPEARED,
    TOUCHED, /* and too large to tell whether that was all */
} fate;

typedef struct input {
    input_kind kind;
    input_method method;
    char *name;
    char *place; /* the working directory; but for that itself, the run's folder */
    uint64_t digest;
    stamp stamp;
    bool is_settled; /* any later write will change the stamp */
    bool is_fresh;   /* this call has measured it */
    bool is_given;   /* by the owner, for the whole of this call */
    bool is_listed;  /* among the changes to report */
    fate fate;
} input;

/* measure.c */
/* The stamp of the file that `kind` and `name` stand for, and its path. */
stamp locate(text *path, input_kind kind, const char *name);
/* Sets the method and digest from the file, which must have the input's stamp. Takes what it reads
 * from `allowance`. */
void measure(input *i, const char *path, int64_t *allowance);
/* Compares with the file as it is now, and takes its stamp if they are the same. */
fate remeasure(input *i);
uint64_t digest_variable(const char *name);

/* python_source.c */
/* The same whatever the comments, blank lines and line ends. */
uint64_t digest_python(field source);

/* places.c */
/* Replaces what `path` held with `name` as seen from `folder`. */
const char *join_path(text *path, const char *folder, const char *name);
/* Where `name` would be if it had moved with `from` to `to`. False if they share only the root. */
bool moved_path(text *path, const char *name, const char *from, const char *to);
bool is_within(const char *path, const char *folder);
/* Whether it belongs to the system, or to a virtual or conda environment. */
bool is_installed(const char *path);
/* Whether it says where or as whom a job runs, or is a secret, and so is no input. */
bool is_incidental_variable(const char *name);
