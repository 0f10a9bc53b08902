/* Writes a plan's passes. A pass is the work of some blocks on one member, as code that reads
 * `block` and THREAD. It may write its group's nodes and workspace, and names all memory through
 * `pointer`, so that schedule/launches.c knows which passes can share a launch.
 *
 * Text lasts as long as the writer. After a failure it is empty, and the graph has failed. */
#pragma once

#include "gpu/program.h"
#include "gpu/schedule/launches.h"
#include "graph/ops.h"

#include <inttypes.h>

#define PRINTS(at) __attribute__((format(printf, at, (at) + 1)))

typedef struct text_buffer {
    char *text;
    size_t length, capacity;
} text_buffer;

enum { MAX_LIBRARIES = 32 };

typedef struct writer {
    const covey_plan *plan;
    schedule *s;
    gpu_program *program;
    region scratch;
    struct chip_writer *chip; /* while a resident plan is written */
    int64_t *fixed_offsets;   /* by node: where a constant lies */
    bool *fused;              /* by state: whether a product updates it */
    int check_count;
    bool has_wide; /* whether any value that it needs is float64 or int64 */

    /* The group and the pass that are being written. */
    const group *group;
    struct row_epilogue *epilogue; /* a later group that shares its pass, or NULL */
    bool *is_written;              /* by group: whether it has been such an epilogue */
    int first_of_group, earlier_checks;
    bool *fused_earlier; /* `fused`, before this group */
    const char *label;
    gpu_pass pass;
    struct pass_text *draft;
    text_buffer body;
    bool needs_all_registers;
    const char *libraries[MAX_LIBRARIES];
    int library_count;

    gpu_pass *passes;
    struct pass_text *texts; /* by pass */
    int pass_count;

    const char *prelude; /* of every kernel */
    uint64_t prelude_hash;
    text_buffer shown_libraries, kernels; /* for the source that people read */
} writer;

PRINTS(2) const char *text(writer *w, const char *format, ...);
PRINTS(3) void append(writer *w, text_buffer *to, const char *format, ...);
#define EMIT(w, ...) append(w, &(w)->body, __VA_ARGS__)

/* `serial` is about how many operations a thread does, or HEAVY. A pass that updates a state or
 * makes a check has set `fused` or `check_count` by its end. */
void begin_pass(writer *w, int64_t blocks, int64_t shared_floats, int64_t serial);
void end_pass(writer *w);
/* Within a pass: it does not write this node or workspace of its own group. */
void only_reads(writer *w, covey_value storage);
/* Within a pass: it is independent of its group's pass before, and of those beside that one. */
void beside_previous(writer *w);
/* Within a pass: it calls the functions of this file, which gpu/kernel_text.h names. */
void use_library(writer *w, const char *library);
/* Within a pass: a thread may have 255 registers, not 128, so a multiprocessor runs one block. */
void use_all_registers(writer *w);
/* What is being written cannot work on the chip, so the plan runs as launches. */
void forbid_residence(writer *w);
/* Within a pass: a number that is no part of the kernel's text. */
const char *argument(writer *w, int64_t number);
/* Within a pass: declares a pointer, through which `size` elements are moved, and names it. */
const char *pointer(writer *w, const placement *place, int64_t size);
const char *pointer_to(writer *w, const node *n);
/* The group's scratch space. */
placement workspace(writer *w, group *g, int64_t size);
const char *literal(writer *w, float number);
const char *type_name(covey_dtype dtype);
/* What the names of its functions begin with. */
const char *type_prefix(covey_dtype dtype);
/* Pointers are to floats. This is the element of `place` that begins at the float `lvalue`. */
const char *typed(writer *w, const placement *place, const char *lvalue);
const char *converted(writer *w, const char *value, covey_dtype from, covey_dtype to);

/* A variable that counts through some axes of a shape, the outermost first. */
typedef struct counter {
    const char *name;
    int rank, axes[COVEY_MAX_RANK];
    int64_t dims[COVEY_MAX_RANK], size;
} counter;

/* Through the axes of `mask`, in the order in which `strides` has them; row-major for NULL. */
counter counter_of(const char *name, const covey_shape *shape, unsigned mask,
                   const int64_t *strides);
/* Where it stands along one axis. */
const char *coordinate(writer *w, const counter *c, int axis);
/* The least distance in memory that a count moves; INT64_MAX if it never does. */
int64_t finest_step(const counter *c, const int64_t *strides);

/* An element of a shape, as counters that cover its axes. Spare ones are zeros. */
typedef struct position {
    counter parts[3];
} position;

const char *offset_at(writer *w, const position *at, const int64_t *strides);
/* Element `at` of n, seen from `shape`. */
const char *element_at(writer *w, const node *n, const covey_shape *shape, const position *at);
/* The element of n that is `entry` along `axis`, and `line` along the others. */
const char *line_entry(writer *w, const node *n, const counter *line, int axis, const char *entry);

/* Begins a pass in which each thread has one element `i`, of `size`. */
void begin_elements(writer *w, int64_t size, int64_t serial);
PRINTS(3) void end_elements(writer *w, int64_t size, const char *format, ...);

/* The element-wise functions and the reductions of one dtype. */
void define_functions(writer *w, text_buffer *source, covey_dtype dtype);

void write_loop(writer *w, group *g);
void write_product(writer *w, group *g);
void write_scattering(writer *w, group *g);
void write_argsort(writer *w, group *g);
void write_cat(writer *w, group *g);
void write_check(writer *w, group *g);
void write_load(writer *w);
/* As code: how many rows of its column this input takes in a step. */
const char *rows_to_take(writer *w, const node *input);

static inline const node *node_in(const writer *w, const group *g, int at)
{
    return node_of(w->s->graph, g->nodes[at]);
}
