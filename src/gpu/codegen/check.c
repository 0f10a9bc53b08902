/* All threads look at the values, and vote. Only if one is bad does a thread look for the first. */
#include "gpu/codegen/writer.h"

enum { VALUES_A_BLOCK = 32 * THREADS };

static const char *is_bad(writer *w, const bounds *allowed)
{
    /* The number of entries may be that of the batch's rows. */
    const char *high =
        allowed->unit ? argument(w, (int64_t)allowed->high) : literal(w, allowed->high);
    const char *is_good =
        text(w, "(x >= 0 && x <= %s%s)", high, allowed->unit ? " && x == truncf(x)" : "");
    if (allowed->ignores)
        is_good = text(w, "%s || x == %s", is_good, literal(w, allowed->ignored));
    return text(w, "!(%s%s)", is_good, allowed->of_model ? " || isnan(x)" : "");
}

/* Sets `bad` from `count` values, from `first` on. One warp needs no barrier. */
static void vote(writer *w, const char *value, const char *test, const char *first, int64_t count,
                 int64_t end)
{
    const int threads = count <= THREADS ? 32 : THREADS;
    EMIT(w,
         "bool bad = false;\nif (THREAD < %d) {\n"
         "for (int k = 0; k < %" PRId64 "; k++) {\nconst int i = %s + k * %d + THREAD;\n"
         "const float x = i < %" PRId64 " ? %s : 0;\nbad |= %s;\n}\nbad = %s(bad) != 0;\n}\n",
         threads, ceil_div(count, threads), first, threads, end, value, test,
         threads == 32 ? "ballot" : "any_in_block");
}

static const char *in_memory_order(writer *w, const node *x)
{
    return element_at(w, x, &x->shape,
                      &(position){{counter_of("i", &x->shape, ~0U, x->place.strides)}});
}

void write_check(writer *w, group *g)
{
    const node *n = node_in(w, g, 0), *x = input_of(w->s->graph, n, 0);
    const int64_t size = shape_size(&x->shape);
    const int64_t blocks = w->program->is_resident ? 1 : ceil_div(size, VALUES_A_BLOCK);
    const placement votes = blocks > 1 ? workspace(w, g, blocks) : (placement){0};
    if (blocks > 1) {
        begin_pass(w, blocks, 0, 4 * VALUES_A_BLOCK / THREADS);
        vote(w, in_memory_order(w, x), is_bad(w, &n->attr.bounds),
             text(w, "block * %d", VALUES_A_BLOCK), VALUES_A_BLOCK, size);
        EMIT(w, "if (THREAD == 0) %s[block] = bad;\n", pointer(w, &votes, blocks));
        end_pass(w);
    }
    w->program->checks[w->check_count++] = &n->attr.bounds;
    const int64_t count = blocks > 1 ? blocks : size;
    begin_pass(w, 1, 0, 16 + 4 * ceil_div(count, THREADS));
    const char *test = is_bad(w, &n->attr.bounds);
    if (blocks > 1)
        vote(w, text(w, "%s[i]", pointer(w, &votes, blocks)), "x != 0", "0", count, count);
    else
        vote(w, in_memory_order(w, x), test, "0", count, count);
    const char *value =
        element_at(w, x, &x->shape, &(position){{counter_of("i", &x->shape, ~0U, NULL)}});
    EMIT(w,
         "ROLLED for (int i = 0; THREAD == 0 && bad && i < %" PRId64 " && commits(at); i++) {\n"
         "const float x = %s;\nif (%s) {\nat.progress->failed_check = %s;\n"
         "at.progress->failed_value = x;\n}\n}\n",
         size, value, test, argument(w, w->check_count));
    end_pass(w);
}
