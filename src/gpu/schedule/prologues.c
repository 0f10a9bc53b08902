#include "gpu/schedule/prologues.h"

#include "gpu/schedule/image_fusion.h"
#include "gpu/schedule/patches.h"
#include "gpu/schedule/regrouping.h"
#include "graph/ops.h"

#include <math.h>

/* A convolution computes its prologue again for each tile of outputs. */
enum { MAX_OUTPUTS_AFTER_PROLOGUE = 32 };

group prologue_of(const schedule *s, const group *g, int i)
{
    return ancestors_in(s, g, node_at(s, g, 0)->inputs[i]);
}

group without_prologues(const schedule *s, const group *g)
{
    group rest = *g;
    rest.count -= prologue_of(s, g, 0).count + prologue_of(s, g, 1).count;
    return rest;
}

bool is_large_image(const schedule *s, const node *n)
{
    enum { LARGE_IMAGE = 1 << 14 };
    return !s->target.resident_bytes || shape_size(&n->shape) >= LARGE_IMAGE;
}

int image_operand(const schedule *s, const node *n, covey_value storage)
{
    int found = -1;
    if (!has_conv_kernel(s, n))
        return -1;
    for (int i = 0; i < n->input_count; i++)
        if (input_of(s->graph, n, i)->place.storage == storage) {
            if (found >= 0 || n->inputs[i] != storage ||
                (i > 0 && n->op != &op_conv_weight_gradient))
                return -1;
            found = i;
        }
    return found;
}

static bool is_cheap(const node *n)
{
    static const int functions[] = {COVEY_ADD,  COVEY_SUB,     COVEY_MUL,        COVEY_LEAKY_RELU,
                                    COVEY_RELU, FUNCTION_GATE, FUNCTION_MUL_ADD, FUNCTION_WHERE};
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (n->op == &elementwise_ops[functions[i]])
            return !is_wide(n);
    return false;
}

bool is_per_channel(const node *x, const covey_shape *image)
{
    const placement place = broadcast_placement(x, image);
    for (int axis = 0; axis < image->rank; axis++)
        if (axis != 1 && image->dims[axis] > 1 && place.strides[axis])
            return false;
    return true;
}

int64_t samples_kept_by(const node *x, const covey_shape *image)
{
    const covey_shape samples = shape_along(4, 0, image->dims[0]);
    if (x->op->kind != KIND_CONSTANT || is_wide(x) || !shape_equal(&x->shape, &samples))
        return 0;
    int64_t kept = 0;
    while (kept < image->dims[0] && x->attr.data[kept] == 1)
        kept++;
    for (int64_t i = kept; i < image->dims[0]; i++)
        if (x->attr.data[i] != 0 || signbit(x->attr.data[i]))
            return 0;
    return kept;
}

/* The images that a recipe loads and `reader` does not. Other operands must be per channel, or
 * masks. */
static int images_loaded(const schedule *s, const group *recipe, const group *reader)
{
    group loaded = {0};
    for (int at = 0; at < recipe->count; at++) {
        const node *n = node_at(s, recipe, at);
        if (!is_cheap(n) || n->shape.rank != 4 || recipe->count > MAX_PROLOGUE)
            return MAX_GROUP;
        for (int i = 0; i < n->input_count; i++) {
            const node *x = input_of(s->graph, n, i);
            if (has_node(recipe, x->id) || has_node(&loaded, x->id) ||
                is_per_channel(x, &n->shape) || samples_kept_by(x, &n->shape))
                continue;
            if (!laid_out_alike(n, x))
                return MAX_GROUP;
            if (!reader || !reads_storage(s, reader, x->place.storage))
                insert_node(&loaded, 0, x->id);
        }
    }
    return loaded.count;
}

convolution fused_convolution(const schedule *s, const group *g)
{
    const bool is_pooled =
        node_with_op(s, g, &op_max_pool) || node_with_op(s, g, &op_max_pool_gradient);
    convolution c = convolution_of(s, node_at(s, g, 0), is_pooled);
    for (int i = 0; i < 2; i++) {
        const group prologue = prologue_of(s, g, i);
        if (prologue.count && !node_with_op(s, &prologue, &op_max_pool_gradient))
            c.operands[i] = (conv_operand){images_loaded(s, &prologue, NULL), true};
    }
    return c;
}

static bool reads_own_element(const node *n, const node *x)
{
    return n->op == &op_weight_splits ||
           (n->op->kind == KIND_ELEMENTWISE && shape_equal(&n->shape, &x->shape));
}

bool reads_in_step(const schedule *s, const group *g, const node *value)
{
    const node *head = node_at(s, g, 0);
    const group rest = has_conv_kernel(s, head) ? without_prologues(s, g) : *g;
    for (int at = 0; at < g->count; at++)
        for (int i = 0; i < node_at(s, g, at)->input_count; i++) {
            const node *n = node_at(s, g, at), *x = input_of(s->graph, n, i);
            if (x->place.storage == value->id &&
                (at >= rest.count || x != value || !reads_own_element(n, x) ||
                 node_with_op(s, g, &op_max_pool)))
                return false;
        }
    return g->count + MAX_PROLOGUE <= MAX_EPILOGUE && (is_loop(head) || has_conv_kernel(s, head));
}

/* Puts a copy of the recipe in g, for the first node that reads its result and those after. */
static void copy_recipe(schedule *s, group *g, const group *recipe)
{
    const covey_value value = recipe->nodes[recipe->count - 1];
    const int first = first_reader_in(s, g, value);
    const covey_value reader = g->nodes[first];
    const int start = first == 0 && !is_loop(node_at(s, g, 0)) ? g->count : first;
    for (int at = 0; at < recipe->count; at++) {
        const node *n = node_at(s, recipe, at);
        covey_value inputs[3] = {0};
        for (int i = 0; i < n->input_count; i++) {
            inputs[i] = n->inputs[i];
            for (int j = 0; j < at; j++)
                inputs[i] = n->inputs[i] == recipe->nodes[j] ? g->nodes[start + j] : inputs[i];
        }
        const node *copy = add_unstored(s, n, inputs, reader);
        if (!copy)
            return;
        insert_node(g, start + at, copy->id);
    }
    replace_reads(s, g, value, g->nodes[start + recipe->count - 1]);
}

static bool takes_prologue(const schedule *s, const group *g, covey_value value)
{
    const node *head = node_at(s, g, 0);
    group rest = *g;
    rest.nodes[0] = COVEY_NONE;
    return image_operand(s, head, value) >= 0 && !reads_storage(s, &rest, value) &&
           convolution_of(s, head, false).outputs <= MAX_OUTPUTS_AFTER_PROLOGUE;
}

/* Whether all readers of a recipe's result can compute it for themselves, and should. A loop
 * would load the recipe's images, store one, and have each reader load that. */
static bool is_better_unstored(const schedule *s, group *g, const group *recipe)
{
    const node *value = node_at(s, recipe, recipe->count - 1);
    const int images = images_loaded(s, recipe, NULL);
    int readers = 0, convolutions = 0;
    for (group *r = next_reader(s, g, value->id); r; r = next_reader(s, r, value->id), readers++)
        if (takes_prologue(s, r, value->id))
            convolutions++;
        else if (!reads_in_step(s, r, value))
            return false;
    return convolutions && !is_result(s, value->id) &&
           (images == 1 || (images == 2 && readers == 1));
}

void copy_to_readers(schedule *s, group *g)
{
    bool is_copied = false;
    for (int at = g->count - 1; at >= 0; at--) {
        const node *value = node_at(s, g, at);
        const group recipe = ancestors_in(s, g, value->id);
        const bool is_unpooling = value->op == &op_max_pool_gradient &&
                                  input_of(s->graph, value, 1)->op == &op_pool_winners;
        if (!is_unpooling && (!s->stored[value->id] || !is_large_image(s, value) ||
                              images_loaded(s, &recipe, NULL) > 2))
            continue;
        const bool is_dropped = is_unpooling || is_better_unstored(s, g, &recipe);
        for (group *r = next_reader(s, g, value->id); r; r = next_reader(s, r, value->id))
            if (is_dropped || (reads_in_step(s, r, value) && !images_loaded(s, &recipe, r))) {
                copy_recipe(s, r, &recipe);
                is_copied = true;
            }
    }
    if (is_copied)
        prune(s, g);
}
