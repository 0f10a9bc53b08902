/* Element-wise ops: each is a scalar function, a derivative, and a line of the table.
 * NaNs and ties are treated as PyTorch treats them. */
#include "graph/ops.h"

#include <math.h>

#define SCALAR(name, expression)                                                                   \
    static const char name##_formula[] = #expression;                                              \
    static float name##_scalar(float a, float b, float c)                                          \
    {                                                                                              \
        (void)b, (void)c;                                                                          \
        return expression;                                                                         \
    }

/* The gradients of operands a, b and c, in turn, given the result y and its gradient g. */
#define GRADIENT(name, ...)                                                                        \
    static void name##_gradient(covey_value *inputs, covey_graph *graph, const node *n,            \
                                covey_value g)                                                     \
    {                                                                                              \
        covey_value a = n->inputs[0], b = input_of(graph, n, 1)->id, y = n->id;                    \
        (void)a, (void)b, (void)y;                                                                 \
        undo_broadcast(inputs, graph, n, (const covey_value[3]){__VA_ARGS__});                     \
    }

static void undo_broadcast(covey_value *inputs, covey_graph *graph, const node *n,
                           const covey_value *wide)
{
    for (int i = 0; i < 3; i++)
        if (wide[i])
            inputs[i] = sum_to_shape(graph, wide[i], &input_of(graph, n, i)->shape);
}

/* Its share of g for the operand that lost, tied or won. */
static covey_value share(covey_graph *graph, covey_value g, covey_value lost, covey_value tied)
{
    return WHERE(lost, NUMBER(0), WHERE(tied, MUL(g, NUMBER(0.5)), g));
}

static covey_value exponent_slope(covey_graph *graph, covey_value a, covey_value b, covey_value y)
{
    covey_value flat = MUL(EQUAL(a, NUMBER(0)), BINARY(COVEY_LESS_EQUAL, NUMBER(0), b));
    return WHERE(flat, NUMBER(0), MUL(y, UNARY(COVEY_LOG, a)));
}

/* clang-format off */
SCALAR(neg, -a)
GRADIENT(neg, NEG(g))

SCALAR(abs, fabsf(a))
SCALAR(sign, (float)((a > 0) - (a < 0)))
GRADIENT(abs, MUL(g, UNARY(FUNCTION_SIGN, a)))

SCALAR(sqrt, sqrtf(a))
GRADIENT(sqrt, DIV(g, ADD(y, y)))

SCALAR(exp, expf(a))
GRADIENT(exp, MUL(g, y))

SCALAR(log, logf(a))
/* Not 0 / 0 where a probability that the loss does not use was flushed to zero. */
GRADIENT(log, WHERE(g, DIV(g, a), g))

SCALAR(log1p, log1pf(a))
GRADIENT(log1p, DIV(g, ADD(a, NUMBER(1))))

SCALAR(sin, sinf(a))
GRADIENT(sin, MUL(g, UNARY(COVEY_COS, a)))

SCALAR(cos, cosf(a))
GRADIENT(cos, NEG(MUL(g, UNARY(COVEY_SIN, a))))

SCALAR(relu, a < 0 ? 0 : a)
SCALAR(gate, b <= 0 ? 0 : a)
GRADIENT(relu, BINARY(FUNCTION_GATE, g, y))

SCALAR(gelu, a * normal_cdf(a))
SCALAR(gelu_slope, normal_cdf(a) + a * NORMAL_PEAK * expf(-0.5F * a * a))
GRADIENT(gelu, MUL(g, UNARY(FUNCTION_GELU_SLOPE, a)))

SCALAR(gelu_tanh, a * gelu_tanh_gate(a))
SCALAR(gelu_tanh_slope, gelu_tanh_gate(a) *
       (1 + a * (1 - gelu_tanh_gate(a)) * GELU_SCALE * (1 + 3 * GELU_CUBIC * a * a)))
GRADIENT(gelu_tanh, MUL(g, UNARY(FUNCTION_GELU_TANH_SLOPE, a)))

SCALAR(silu, a * logistic(a))
SCALAR(silu_slope, logistic(a) * (1 + a * (1 - logistic(a))))
GRADIENT(silu, MUL(g, UNARY(FUNCTION_SILU_SLOPE, a)))

SCALAR(tanh, tanhf(a))
GRADIENT(tanh, MUL(g, SUB(NUMBER(1), MUL(y, y))))

SCALAR(sigmoid, logistic(a))
GRADIENT(sigmoid, MUL(MUL(g, SUB(NUMBER(1), y)), y))

SCALAR(softplus, (a < 0 ? 0 : a) + log1pf(expf(-fabsf(a))))
GRADIENT(softplus, MUL(g, UNARY(COVEY_SIGMOID, a)))

SCALAR(trunc, truncf(a))
GRADIENT(trunc, MUL(g, NUMBER(0)))

SCALAR(round, nearbyintf(a))

SCALAR(expm1, expm1f(a))
GRADIENT(expm1, MUL_ADD(g, y, g))

SCALAR(erf, erff(a))
GRADIENT(erf, MUL(g, MUL(UNARY(COVEY_EXP, NEG(MUL(a, a))), NUMBER(M_2_SQRTPI))))

SCALAR(atan, atanf(a))
GRADIENT(atan, DIV(g, MUL_ADD(a, a, NUMBER(1))))

SCALAR(add, a + b)
GRADIENT(add, g, g)

SCALAR(sub, a - b)
GRADIENT(sub, g, NEG(sum_to_shape(graph, g, shape_of(graph, b))))

SCALAR(mul, a * b)
GRADIENT(mul, MUL(g, b), MUL(g, a))

SCALAR(mul_add, a * b + c)
GRADIENT(mul_add, MUL(g, b), MUL(g, a), g)

SCALAR(div, a / b)
GRADIENT(div, DIV(g, b), NEG(MUL(g, DIV(y, b))))

SCALAR(pow, powf(a, b))
GRADIENT(pow, WHERE(b, MUL(g, MUL(b, BINARY(COVEY_POW, a, SUB(b, NUMBER(1))))), NUMBER(0)),
         MUL(g, exponent_slope(graph, a, b, y)))

SCALAR(maximum, a > b || isnan(a) ? a : b)
GRADIENT(maximum, share(graph, g, LESS(a, b), EQUAL(a, b)),
         share(graph, g, LESS(b, a), EQUAL(a, b)))

SCALAR(minimum, a < b || isnan(a) ? a : b)
GRADIENT(minimum, share(graph, g, LESS(b, a), EQUAL(a, b)),
         share(graph, g, LESS(a, b), EQUAL(a, b)))

SCALAR(leaky_relu, a > 0 ? a : a * b)
GRADIENT(leaky_relu, WHERE(LESS(NUMBER(0), a), g, MUL(g, b)),
         WHERE(LESS(NUMBER(0), a), NUMBER(0), MUL(g, a)))

SCALAR(where, a != 0 ? b : c)
GRADIENT(where, COVEY_NONE, WHERE(a, g, NUMBER(0)), WHERE(a, NUMBER(0), g))

SCALAR(less, (float)(a < b))
SCALAR(less_equal, (float)(a <= b))
SCALAR(equal, (float)(a == b))
SCALAR(copy, a)
/* clang-format on */

static void elementwise_reference(const node *n, const call *c)
{
    placement from[3];
    for (int i = 0; i < n->input_count; i++)
        from[i] = broadcast_placement(input_of(c->graph, n, i), &n->shape);
    int64_t index[COVEY_MAX_RANK] = {0};
    do {
        float x[3] = {0};
        for (int i = 0; i < n->input_count; i++)
            x[i] = address(c, &from[i])[index_offset(index, from[i].strides, n->shape.rank)];
        *element(c, n, index) = n->op->scalar(x[0], x[1], x[2]);
    } while (index_next(index, &n->shape));
}

#define OP(label, operands, rule)                                                                  \
    {                                                                                              \
        .name = #label, .kind = KIND_ELEMENTWISE, .reference = elementwise_reference,              \
        .scalar = label##_scalar, .formula = label##_formula, .arity = (operands),                 \
        .gradient = (rule)                                                                         \
    }

const op elementwise_ops[FUNCTION_COUNT] = {
    [COVEY_NEG] = OP(neg, 1, neg_gradient),
    [COVEY_ABS] = OP(abs, 1, abs_gradient),
    [COVEY_SQRT] = OP(sqrt, 1, sqrt_gradient),
    [COVEY_EXP] = OP(exp, 1, exp_gradient),
    [COVEY_LOG] = OP(log, 1, log_gradient),
    [COVEY_LOG1P] = OP(log1p, 1, log1p_gradient),
    [COVEY_SIN] = OP(sin, 1, sin_gradient),
    [COVEY_COS] = OP(cos, 1, cos_gradient),
    [COVEY_RELU] = OP(relu, 1, relu_gradient),
    [COVEY_GELU] = OP(gelu, 1, gelu_gradient),
    [COVEY_GELU_TANH] = OP(gelu_tanh, 1, gelu_tanh_gradient),
    [COVEY_SILU] = OP(silu, 1, silu_gradient),
    [COVEY_TANH] = OP(tanh, 1, tanh_gradient),
    [COVEY_SIGMOID] = OP(sigmoid, 1, sigmoid_gradient),
    [COVEY_SOFTPLUS] = OP(softplus, 1, softplus_gradient),
    [COVEY_TRUNC] = OP(trunc, 1, trunc_gradient),
    [COVEY_ADD] = OP(add, 2, add_gradient),
    [COVEY_SUB] = OP(sub, 2, sub_gradient),
    [COVEY_MUL] = OP(mul, 2, mul_gradient),
    [COVEY_DIV] = OP(div, 2, div_gradient),
    [COVEY_POW] = OP(pow, 2, pow_gradient),
    [COVEY_MAXIMUM] = OP(maximum, 2, maximum_gradient),
    [COVEY_MINIMUM] = OP(minimum, 2, minimum_gradient),
    [COVEY_LEAKY_RELU] = OP(leaky_relu, 2, leaky_relu_gradient),
    [COVEY_LESS] = OP(less, 2, NULL),
    [COVEY_LESS_EQUAL] = OP(less_equal, 2, NULL),
    [COVEY_EQUAL] = OP(equal, 2, NULL),
    [COVEY_EXPM1] = OP(expm1, 1, expm1_gradient),
    [COVEY_ERF] = OP(erf, 1, erf_gradient),
    [COVEY_ATAN] = OP(atan, 1, atan_gradient),
    [COVEY_ROUND] = OP(round, 1, trunc_gradient),
    [FUNCTION_COPY] = OP(copy, 1, NULL),
    [FUNCTION_WHERE] = OP(where, 3, where_gradient),
    [FUNCTION_MUL_ADD] = OP(mul_add, 3, mul_add_gradient),
    [FUNCTION_GATE] = OP(gate, 2, NULL),
    [FUNCTION_SIGN] = OP(sign, 1, NULL),
    [FUNCTION_GELU_SLOPE] = OP(gelu_slope, 1, NULL),
    [FUNCTION_GELU_TANH_SLOPE] = OP(gelu_tanh_slope, 1, NULL),
    [FUNCTION_SILU_SLOPE] = OP(silu_slope, 1, NULL),
};

covey_value apply(covey_graph *graph, int function, covey_value a, covey_value b, covey_value c)
{
    const op *operation = &elementwise_ops[function];
    const covey_value operands[3] = {a, b, c};
    int arity = operation->arity < 3 ? operation->arity : 3;
    if (!graph_accepts(graph, operation->name, operands, arity))
        return COVEY_NONE;
    covey_shape shape = {0};
    for (int i = 0; i < arity; i++)
        if (!shape_broadcast(&shape, shape_of(graph, operands[i])))
            return graph_fail(graph, "%s: %s and %s do not broadcast", operation->name,
                              SHOW(&shape), SHOW(shape_of(graph, operands[i])));
    /* Backpropagation starts from 1; this keeps it from costing a pass. */
    if (function == COVEY_MUL && is_number(graph, a, 1))
        return b;
    return graph_add(graph, operation, &shape, (attributes){.function = function}, operands, arity);
}

static covey_value apply_public(covey_graph *graph, int function, int arity, covey_value a,
                                covey_value b)
{
    if (function < 0 || function >= FUNCTION_COPY || elementwise_ops[function].arity != arity)
        return graph_fail(graph, "function %d is not one that takes %d operands", function, arity);
    return BINARY(function, a, b);
}

covey_value covey_unary(covey_graph *graph, covey_function function, covey_value x)
{
    return apply_public(graph, (int)function, 1, x, COVEY_NONE);
}

covey_value covey_binary(covey_graph *graph, covey_function function, covey_value a, covey_value b)
{
    return apply_public(graph, (int)function, 2, a, b);
}

covey_value covey_where(covey_graph *graph, covey_value condition, covey_value yes, covey_value no)
{
    return WHERE(condition, yes, no);
}
