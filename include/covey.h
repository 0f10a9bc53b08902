/* covey: train many small models at once.
 *
 * Describe one model as a graph, compile it to a plan, and give a fleet one task per member.
 * examples/fleet.c does all three, and examples/gan.c describes a step of its own.
 *
 * No function prints or ends the process. Tensors are row-major, and float32 unless they are given
 * another dtype. Unless its comment says otherwise, a pointer argument must not be NULL and is read
 * only during the call; the destroy functions take NULL.
 *
 * A program keeps compiling against later releases. Structs may gain fields whose zero value
 * changes nothing, so fill them with designated initialisers, and recompile when the library's
 * soname changes. */
#ifndef COVEY_H
#define COVEY_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COVEY_API __attribute__((visibility("default")))

/* ---- Errors and the machine ---- */

typedef enum covey_status {
    COVEY_OK,
    COVEY_INVALID,   /* a bad argument, shape or label */
    COVEY_NO_MEMORY, /* an allocation failed, or would not fit */
    COVEY_SYSTEM,    /* the operating system refused, for instance a thread */
    COVEY_RUNNING,   /* covey_fleet_wait timed out */
    COVEY_CANCELLED,
    COVEY_DIVERTED, /* of a task only: its next step fails a covey_expect */
} covey_status;

/* Why this thread's latest failed call failed. Valid until its next failure. */
COVEY_API const char *covey_last_error(void);

/* Cores that the affinity mask, the cgroup quota and, in a job, its share allow; at least 1. */
COVEY_API int covey_available_cores(void);

/* Bytes that can be allocated without swapping or passing a cgroup limit; INT64_MAX if unknown. */
COVEY_API int64_t covey_available_memory(void);

/* NVIDIA GPUs, numbered as CUDA numbers them. The driver and NVRTC are opened when first needed,
 * after which a forked child cannot use CUDA. Without a driver the count is 0, and the status says
 * why. */
COVEY_API covey_status covey_gpu_count(int *count);

typedef struct covey_gpu_info {
    char name[96];
    int multiprocessors;
    int64_t memory; /* bytes in all */
    bool
        is_verified; /* the self-test has found kernels right on it, with this driver and library */
    int architecture; /* its compute capability: 90 for 9.0 */
    /* What the self-test found wrong, if anything. If the GPU is verified all the same, then only
     * the plans whose gpu_architecture is 0 are. */
    char fault[320];
} covey_gpu_info;

/* Fails, with the reason, if plans cannot be compiled for it. */
COVEY_API covey_status covey_gpu_describe(covey_gpu_info *info, int gpu);
/* What no process has taken, within a job's share. Asking needs the GPU's primary context. */
COVEY_API covey_status covey_gpu_free_memory(int64_t *bytes, int gpu);
/* In a job that shares its GPUs, a process's fleets keep to the job's gpu_memory. This is what
 * they now leave of it for the program's own allocations; INT64_MAX outside such a job. */
COVEY_API int64_t covey_gpu_allowance(int gpu);
/* Says how much the program's own allocations take, which the fleets then leave alone. */
COVEY_API void covey_gpu_declare_use(int gpu, int64_t bytes);

/* ---- Graphs ---- */

#define COVEY_MAX_RANK 8

typedef struct covey_shape {
    int rank;
    int64_t dims[COVEY_MAX_RANK]; /* each at least 1 */
} covey_shape;

/* A value has one of the first three. A column of data may have any. */
typedef enum covey_dtype {
    COVEY_FLOAT32,
    COVEY_FLOAT64,
    COVEY_INT64,
    COVEY_INT32,
    COVEY_UINT8,
} covey_dtype;

typedef struct covey_graph covey_graph;

/* A tensor in a graph. COVEY_NONE stands for an absent optional argument, and is what a builder
 * returns on failure. The first failure sticks: later builders do nothing, and covey_graph_status
 * and covey_plan_create report it, so a graph, once created, needs one check only. */
typedef int32_t covey_value;
#define COVEY_NONE 0

COVEY_API covey_status covey_graph_create(covey_graph **graph);
COVEY_API void covey_graph_destroy(covey_graph *graph);
COVEY_API covey_status covey_graph_status(const covey_graph *graph);
COVEY_API covey_shape covey_shape_of(const covey_graph *graph, covey_value value);

/* One batch of a feed's next column; dims[0] is the batch size. */
COVEY_API covey_value covey_input(covey_graph *graph, covey_shape shape);
/* A member's next covey_state. The task's optimizer can update a parameter, but not a buffer. */
COVEY_API covey_value covey_parameter(covey_graph *graph, covey_shape shape);
COVEY_API covey_value covey_buffer(covey_graph *graph, covey_shape shape);
/* A number that all members share. For one that differs, use a buffer of rank 0. */
COVEY_API covey_value covey_constant(covey_graph *graph, float number);
/* The next of a task's `settings`, such as a learning rate: a number, of rank 0, that may differ
 * from step to step. */
COVEY_API covey_value covey_setting(covey_graph *graph);

/* Those are float32, and these may be float64 or int64. Products, convolutions and pools take
 * float32 only. Other operands are cast to the last of their dtypes in the order int64, float32,
 * float64. Integers wrap around, and no gradient flows through them. */
COVEY_API covey_value covey_typed_input(covey_graph *graph, covey_shape shape, covey_dtype dtype);
COVEY_API covey_value covey_typed_buffer(covey_graph *graph, covey_shape shape, covey_dtype dtype);
COVEY_API covey_value covey_float64_constant(covey_graph *graph, double number);
COVEY_API covey_value covey_int64_constant(covey_graph *graph, int64_t number);
/* To int64 it cuts towards 0, and gives INT64_MIN for a NaN or a number out of range. */
COVEY_API covey_value covey_cast(covey_graph *graph, covey_value x, covey_dtype dtype);
COVEY_API covey_dtype covey_dtype_of(const covey_graph *graph, covey_value value);

/* A function that may give fractions, such as COVEY_DIV, casts int64 operands to float32. */
typedef enum covey_function {
    /* One operand. */
    COVEY_NEG,
    COVEY_ABS,
    COVEY_SQRT,
    COVEY_EXP,
    COVEY_LOG,
    COVEY_LOG1P,
    COVEY_SIN,
    COVEY_COS,
    COVEY_RELU,
    COVEY_GELU,
    COVEY_GELU_TANH,
    COVEY_SILU,
    COVEY_TANH,
    COVEY_SIGMOID,
    COVEY_SOFTPLUS,
    COVEY_TRUNC,
    /* Two operands, which broadcast. Comparisons give 1 or 0, in float32. */
    COVEY_ADD,
    COVEY_SUB,
    COVEY_MUL,
    COVEY_DIV,
    COVEY_POW,
    COVEY_MAXIMUM,
    COVEY_MINIMUM,
    COVEY_LEAKY_RELU, /* x, slope */
    COVEY_LESS,
    COVEY_LESS_EQUAL,
    COVEY_EQUAL,
    /* One operand. */
    COVEY_EXPM1,
    COVEY_ERF,
    COVEY_ATAN,
    COVEY_ROUND, /* halves go to the even neighbour */
    /* Two operands. An integer divided by 0 gives 0. */
    COVEY_FMOD,      /* has the sign of a */
    COVEY_REMAINDER, /* has the sign of b */
    COVEY_FLOOR_DIVIDE,
    /* Two int64 operands. */
    COVEY_BITWISE_AND,
    COVEY_BITWISE_OR,
    COVEY_BITWISE_XOR,
    COVEY_SHIFT_LEFT,
    COVEY_SHIFT_RIGHT, /* keeps the sign */
    /* One operand. It is rounded to bfloat16's 8 bits, and so is its gradient. */
    COVEY_BFLOAT16,
} covey_function;

COVEY_API covey_value covey_unary(covey_graph *graph, covey_function function, covey_value x);
COVEY_API covey_value covey_binary(covey_graph *graph, covey_function function, covey_value a,
                                   covey_value b);
COVEY_API covey_value covey_where(covey_graph *graph, covey_value condition, covey_value yes,
                                  covey_value no);

typedef enum covey_reduction {
    COVEY_SUM,
    COVEY_MEAN,
    COVEY_PRODUCT,
    COVEY_MAX,       /* ties share the gradient */
    COVEY_MAX_FIRST, /* one axis; the first of a tie takes the gradient */
    COVEY_LOG_SUM_EXP,
    COVEY_NORM, /* Euclidean */
} covey_reduction;

/* Bit i of `axes` selects axis i, which stays in the result with size 1. */
COVEY_API covey_value covey_reduce(covey_graph *graph, covey_reduction reduction, covey_value x,
                                   unsigned axes);
COVEY_API covey_value covey_softmax(covey_graph *graph, covey_value x, int axis);
COVEY_API covey_value covey_log_softmax(covey_graph *graph, covey_value x, int axis);
/* (x - mean) / sqrt(variance + eps) over the axes, as in layer norm; eps has rank 0. */
COVEY_API covey_value covey_standardize(covey_graph *graph, covey_value x, unsigned axes,
                                        covey_value eps);
/* Over the axes from `axis` on, whose shape the optional weight and bias have; eps has rank 0. */
COVEY_API covey_value covey_layer_norm(covey_graph *graph, covey_value x, int axis,
                                       covey_value weight, covey_value bias, covey_value eps);
/* Likewise, x / sqrt(mean of x * x + eps) * weight. */
COVEY_API covey_value covey_rms_norm(covey_graph *graph, covey_value x, int axis,
                                     covey_value weight, covey_value eps);

COVEY_API covey_value covey_reshape(covey_graph *graph, covey_value x, covey_shape shape);
COVEY_API covey_value covey_expand(covey_graph *graph, covey_value x, covey_shape shape);
/* Axis i of the result is axis axes[i] of x. */
COVEY_API covey_value covey_permute(covey_graph *graph, covey_value x, const int *axes);
/* `count` entries along `axis`, from `start`, `step` apart; a negative step runs backwards. */
COVEY_API covey_value covey_slice(covey_graph *graph, covey_value x, int axis, int64_t start,
                                  int64_t count, int64_t step);
COVEY_API covey_value covey_cat(covey_graph *graph, const covey_value *parts, int count, int axis);
/* The entries of x along `axis` that `indices` name. The two have one rank, and broadcast along the
 * other axes. An index out of range fails its step before anything changes. */
COVEY_API covey_value covey_gather(covey_graph *graph, covey_value x, covey_value indices,
                                   int axis);

typedef enum covey_scatter_kind {
    COVEY_SCATTER_SET, /* the last value that is written to an entry stays */
    COVEY_SCATTER_ADD,
    COVEY_SCATTER_MAX, /* ties share the gradient */
} covey_scatter_kind;

/* x, with the entries of `source` along `axis` written where `indices` say. Both broadcast to the
 * shape of x with that axis as long as in `indices`. The indices are checked as in covey_gather. */
COVEY_API covey_value covey_scatter(covey_graph *graph, covey_scatter_kind kind, covey_value x,
                                    covey_value indices, covey_value source, int axis);
/* The positions along `axis` of the `count` smallest entries, or largest if `descending`, in that
 * order, as float32. Equal entries keep their order, and NaN counts as the largest number. */
COVEY_API covey_value covey_argsort(covey_graph *graph, covey_value x, int axis, int64_t count,
                                    bool descending);
/* x as a value of its own, at no cost: a gradient for it counts only its own uses. Of a state, it
 * is what the state holds at this point, whatever is assigned later. */
COVEY_API covey_value covey_identity(covey_graph *graph, covey_value x);
/* The same, with no gradient flowing back. */
COVEY_API covey_value covey_detach(covey_graph *graph, covey_value x);
/* Says that the graph stands only for steps in which no element of `condition` is 0, as one side of
 * a branch does. Any other step is not taken: its task ends there as COVEY_DIVERTED, and the other
 * tasks go on. Gives `condition`. */
COVEY_API covey_value covey_expect(covey_graph *graph, covey_value condition);

/* a [..., M, K] times b [..., K, N], plus an optional bias [N]. They have the same leading axes, at
 * most two. */
COVEY_API covey_value covey_matmul(covey_graph *graph, covey_value a, covey_value b,
                                   covey_value bias);
/* x [N, in], weight [out, in], optional bias [out]. */
COVEY_API covey_value covey_linear(covey_graph *graph, covey_value x, covey_value weight,
                                   covey_value bias);

/* Pairs are (height, width). A stride, dilation or group count of 0 means PyTorch's default. */
typedef struct covey_conv {
    int stride[2], padding[2], dilation[2];
    int groups;
} covey_conv;

/* x [N, C, H, W], weight [O, C / groups, KH, KW], optional bias [O]. */
COVEY_API covey_value covey_conv2d(covey_graph *graph, covey_value x, covey_value weight,
                                   covey_value bias, covey_conv options);
/* x [N, C, H, W], weight [C, O / groups, KH, KW], optional bias [O]. The result is height x width,
 * which covey_conv2d with these options must take back to H x W. */
COVEY_API covey_value covey_conv_transpose2d(covey_graph *graph, covey_value x, covey_value weight,
                                             covey_value bias, covey_conv options, int64_t height,
                                             int64_t width);

typedef struct covey_pool {
    int size[2]; /* of the window; of the output if adaptive */
    int stride[2], padding[2], dilation[2];
    int divisor; /* averages: replaces the window's size if not 0 */
    bool adaptive, ceil_mode;
    bool exclude_padding; /* averages: count real pixels only */
} covey_pool;

/* x [N, C, H, W]. The first of tied maxima, in row order, takes the gradient. */
COVEY_API covey_value covey_max_pool2d(covey_graph *graph, covey_value x, covey_pool options);
COVEY_API covey_value covey_avg_pool2d(covey_graph *graph, covey_value x, covey_pool options);

typedef struct covey_norm {
    covey_value weight, bias;              /* [C], optional */
    covey_value running_mean, running_var; /* [C] buffers; optional when training */
    covey_value momentum, eps;             /* rank 0; by default 0.1 and 1e-5 */
    bool training;                         /* use the batch's statistics, and move the buffers */
} covey_norm;

/* x [N, C, ...]. */
COVEY_API covey_value covey_batch_norm(covey_graph *graph, covey_value x, covey_norm options);

typedef enum covey_cell { COVEY_RNN_TANH, COVEY_RNN_RELU, COVEY_GRU, COVEY_LSTM } covey_cell;

/* With H units, G gates to a unit (1, 3 or 4, in PyTorch's order), and P outputs, which are H
 * unless they are projected. Only the two weights are required. */
typedef struct covey_recurrent_options {
    covey_cell cell;
    covey_value input_weight, state_weight; /* [G * H, I] and [G * H, P] */
    covey_value input_bias, state_bias;     /* [G * H] */
    covey_value projection;                 /* an LSTM's: [P, H] */
    covey_value first_output, first_memory; /* [N, P], and an LSTM's [N, H]; by default zeros */
    covey_value mask; /* [T, N]. Where it is 0, a row keeps its state and repeats its output. */
    bool reverse;     /* from the last time to the first */
} covey_recurrent_options;

typedef struct covey_recurrent_results {
    covey_value outputs;                  /* [T, N, P] */
    covey_value last_output, last_memory; /* shaped as the first ones */
} covey_recurrent_results;

/* One direction of one recurrent layer, over x [T, N, I]. It takes float32 only. */
COVEY_API covey_recurrent_results covey_recurrent(covey_graph *graph, covey_value x,
                                                  covey_recurrent_options options);

/* From 0 up to but not including 1; drawn anew for each member, step and call. */
COVEY_API covey_value covey_random(covey_graph *graph, covey_shape shape);
/* 1 with the given probability, else 0; drawn likewise. */
COVEY_API covey_value covey_bernoulli(covey_graph *graph, covey_shape shape,
                                      covey_value probability);
COVEY_API covey_value covey_dropout(covey_graph *graph, covey_value x, covey_value rate);

typedef struct covey_attention_options {
    covey_value mask; /* optional; added to the scores [N, H, T, S], to which it broadcasts */
    /* Optional, for dropout: what covey_bernoulli gave for one probability, in a shape with as many
     * elements as the scores. The weights that it keeps are divided by that probability. */
    covey_value kept;
    float scale;        /* of the dot products; 0 means 1 / sqrt(D) */
    bool causal;        /* query i sees keys 0 to i */
    bool plain_softmax; /* a query whose mask is all -infinity gets NaN, and not zeros */
    /* Keeps the scores out of memory even where they are few. That pays on a GPU, not on a CPU. */
    bool always_tiled;
} covey_attention_options;

/* query [N, H, T, D], key [N, G, S, D] and value [N, G, S, E] give [N, H, T, E]. Each H / G
 * neighbouring heads share their keys and values. */
COVEY_API covey_value covey_attention(covey_graph *graph, covey_value query, covey_value key,
                                      covey_value value, covey_attention_options options);

typedef enum covey_loss_kind {
    COVEY_CROSS_ENTROPY, /* output [N, C, ...]; target labels [N, ...], or as output */
    COVEY_NLL,           /* output [N, C, ...]; target labels [N, ...] */
    COVEY_MSE,           /* these five: output and target of one shape */
    COVEY_L1,
    COVEY_HUBER,
    COVEY_BCE,
    COVEY_BCE_WITH_LOGITS,
} covey_loss_kind;

typedef enum covey_loss_reduction {
    COVEY_LOSS_MEAN,
    COVEY_LOSS_SUM,
    COVEY_LOSS_EACH,
} covey_loss_reduction;

typedef struct covey_loss_options {
    covey_loss_reduction reduction;
    covey_value weight;          /* per class; for the last five kinds, per element */
    covey_value positive_weight; /* COVEY_BCE_WITH_LOGITS */
    covey_value smoothing;       /* COVEY_CROSS_ENTROPY; rank 0 */
    covey_value delta;           /* COVEY_HUBER; rank 0, by default 1 */
    bool ignores;                /* whether rows labelled ignore_index are left out */
    int64_t ignore_index;
} covey_loss_options;

/* A label out of range, or a BCE input or target outside [0, 1], fails its step before anything
 * changes. */
COVEY_API covey_value covey_loss(covey_graph *graph, covey_loss_kind kind, covey_value output,
                                 covey_value target, covey_loss_options options);

/* ---- Gradients and changes of state ---- */

typedef struct covey_gradient_options {
    /* The values to differentiate, and for each the gradient that it starts with, which broadcasts
     * to its shape. No `seeds`, or an entry of COVEY_NONE, means ones. */
    const covey_value *of, *seeds;
    int count;
    /* Any values. A state stands for all the values that it has held. */
    const covey_value *wrt;
    int wrt_count;
    /* Optional. Such a value passes on its seed alone, or nothing if it is not among `of`, as for a
     * gradient hook. Its own result is what arrives there, without that seed. */
    const covey_value *fixed;
    int fixed_count;
} covey_gradient_options;

/* Writes the gradient for each of `wrt`, summed over `of`, or COVEY_NONE where none flows. They are
 * ordinary values, which can be differentiated again. They are computed from what the forward ops
 * read, whatever has been assigned since. A failure sticks, as a builder's does. */
COVEY_API covey_status covey_gradients(covey_graph *graph, covey_value *results,
                                       covey_gradient_options options);

/* Gives a parameter or buffer a new value, which is cast and broadcast to fit. Builders that are
 * given `state` from now on read that, and a step that is taken leaves the last one in the member.
 * Gives the new value, from which no gradient flows back. */
COVEY_API covey_value covey_assign(covey_graph *graph, covey_value state, covey_value value);
/* Has the task's optimizer update the parameter with this gradient, at the end of the step. A
 * parameter takes one update, and then no assignment. Gives `parameter`. */
COVEY_API covey_value covey_update(covey_graph *graph, covey_value parameter, covey_value gradient);

/* ---- Plans ---- */

/* A compiled graph. It never changes, does not refer to its graph, and serves any number of
 * members and fleets at once. */
typedef struct covey_plan covey_plan;

/* The ops whose factors a GPU may round to TF32, which has 10 bits after the point. */
typedef enum covey_tf32 {
    COVEY_TF32_PRODUCTS = 1, /* matrix products and attention */
    COVEY_TF32_CONVOLUTIONS = 2,
    COVEY_TF32_RECURRENT = 4,
} covey_tf32;

typedef struct covey_plan_options {
    /* Optional: one element, to minimise. It is added to the task's loss_sum, and each parameter
     * that it depends on gets a covey_update with its gradient. */
    covey_value loss;
    const covey_value *outputs; /* copied out by each step; a state as the step found it */
    int output_count;
    bool checks_only; /* only check labels and targets: vets a data set before training on it */
    bool for_gpu;     /* its tasks run on GPUs. Making it needs none */
    /* Its tasks use SGD, so a convolution's gradients may take Winograd's method. That leaves
     * rounding noise in place of zeros, which other optimizers would scale up to whole steps. */
    bool sgd_only;
    covey_value summed; /* instead of `loss`: one element, which is only added to loss_sum */
    /* For GPUs: its tasks' outputs are all in the host's memory, so the driver need not be asked
     * about each new address. */
    bool has_host_outputs;
    /* For GPUs: that of covey_gpu_describe. The plan then uses all that such cards have, and runs
     * only on them. With 0 it runs on any, more slowly. */
    int gpu_architecture;
    unsigned allows_tf32; /* for GPUs: any of covey_tf32. The rest keeps float32's accuracy */
    /* Optional. The batch is computed as one of so many rows, where the graph allows that, and the
     * spare rows count for nothing. Plans that differ only in their rows then share GPU kernels. */
    int padded_rows;
} covey_plan_options;

typedef struct covey_plan_info {
    /* "avx512", "avx2", "neon", "portable" or "reference": the best that the processor has, unless
     * the environment variable COVEY_KERNELS names another. For GPUs, "cuda" or "resident cuda".
     * Static storage. */
    const char *kernels;
    int64_t bytes; /* working memory, per member in flight */
    int passes;    /* kernel calls in a step; for GPUs, without clipping, and for all members */

    /* For GPUs only. The counts are of one member's step, without its optimizer's state. */
    int64_t flops, moved_bytes;
    const char *source; /* of the kernels, to read; it lasts as long as the plan */
    bool uses_tf32;     /* whether any op rounds its factors to TF32 */
} covey_plan_info;

COVEY_API covey_status covey_plan_create(covey_plan **plan, const covey_graph *graph,
                                         covey_plan_options options);
COVEY_API void covey_plan_destroy(covey_plan *plan);
COVEY_API covey_plan_info covey_plan_describe(const covey_plan *plan);
/* Whether state number `state` has an update. The optimizer leaves any other alone. */
COVEY_API bool covey_plan_trains(const covey_plan *plan, int state);

/* ---- Data ---- */

/* Read in place, and cast to its input's dtype a batch at a time. */
typedef struct covey_column {
    const void *data;
    covey_dtype dtype;
    covey_shape shape;      /* dims[0] counts the rows */
    const int64_t *strides; /* in elements; NULL for row-major */
    /* A GPU's copy of host data is kept until covey_fleet_trim, and used again by runs that give
     * the same version. With 0 it lasts for one run. */
    uint64_t version;
} covey_column;

/* With batch size B, step s reads the rows at positions first + s * B onwards of the order.
 * Tasks that point to one feed share the work of gathering its batches. */
typedef struct covey_feed {
    const covey_column *columns; /* one per covey_input */
    int column_count;
    const int64_t *rows; /* optional: only these rows, so that subsets need no copy */
    int64_t row_count;
    int64_t first;
    bool shuffle; /* the order is covey_shuffle's, not 0, 1, 2, ... */
    uint64_t seed, epoch;
} covey_feed;

/* Writes positions first to first + count - 1 of a permutation of 0 to rows - 1. */
COVEY_API covey_status covey_shuffle(int64_t *order, int64_t first, int64_t count, int64_t rows,
                                     uint64_t seed, uint64_t epoch);

/* ---- Fleets ---- */

typedef enum covey_algorithm { COVEY_SGD, COVEY_ADAM, COVEY_RMSPROP } covey_algorithm;

/* One parameter group's settings, with the meanings that torch.optim gives them, but not its
 * defaults. */
typedef struct covey_optimizer {
    covey_algorithm algorithm;
    bool maximize, nesterov, amsgrad, centered;
    bool decoupled; /* weight decay as in AdamW */
    double lr, weight_decay, eps;
    double momentum; /* Adam: beta1 */
    double decay;    /* of the squares. Adam: beta2; RMSprop: alpha */
    double dampening;
} covey_optimizer;

/* A parameter or buffer of one member. Optimizer state starts at zero, has the size of `data`,
 * and may be NULL where the settings do not use it. */
typedef struct covey_state {
    float *data;     /* for a typed buffer, cast a pointer to its dtype */
    float *momentum; /* the momentum buffer; Adam: exp_avg */
    float *squares;  /* Adam: exp_avg_sq; RMSprop: square_avg */
    float *extra;    /* AMSGrad: max_exp_avg_sq; centered RMSprop: grad_avg */
    float *updates;  /* one number, which counts them. SGD counts those that used momentum */
    float *gradient; /* optional: after a task's last step, its gradient before clipping */
    int group;       /* index into the task's optimizers */
} covey_state;

/* Where a step's time goes: the batch, each pass and the update; on a GPU, each launch. */
typedef struct covey_profile_entry {
    char name[128];
    int64_t flops;  /* in one step, of matrix products and convolutions as they are defined */
    double seconds; /* over the steps done */
} covey_profile_entry;

/* What this thread's multiply-adds reach, a second, over about so many seconds. */
COVEY_API double covey_peak_flops(double seconds);

/* Some steps of one member. Memory that a task writes must be in no other state or task of the run.
 *
 * Tasks may point to the same memory for states that they only read, such as a frozen trunk's. If
 * they also read the same rows of the same columns, for as many steps, then what follows from those
 * alone is computed once for them all. Their plans may differ, and no result changes. */
typedef struct covey_task {
    const covey_plan *plan;
    const covey_feed *feed;
    int64_t steps;
    const covey_state *states; /* one per covey_parameter and covey_buffer, in order */
    int state_count;
    int group_count;
    const covey_optimizer *optimizers; /* [group_count], or [steps][group_count] if scheduled */
    bool scheduled;
    double clip_norm;      /* the largest norm of all gradients together; 0 for no limit */
    uint64_t seed, stream; /* random draws are a function of these and the step's number */
    uint64_t first_step;   /* the number of this task's first step */
    float *const *outputs; /* per plan output, room for [steps] of it, in its dtype */

    /* Written by covey_fleet_wait, also when it times out. */
    covey_status status; /* COVEY_DIVERTED, or an error if this task is what failed the run */
    int64_t steps_done;
    double loss_sum; /* over the steps done */

    /* For a GPU's plan. Tensors, columns and outputs may each be the host's memory, which is
     * copied in and out, or this GPU's, which is used in place. The run follows the work that
     * `cuda_stream` holds, a CUstream of the primary context, and is complete when it ends.
     * An address that a task has again in the same place is taken to be the same kind of memory,
     * until covey_fleet_trim. */
    int gpu;
    void *cuda_stream;

    /* Optional: room for two more than the plan's passes. A GPU's times are of all its members. */
    covey_profile_entry *profile;

    /* In the host's memory, one per covey_setting: [settings], or [steps][settings] if scheduled.
     */
    const float *settings;

    /* Written with steps_done: about how much of a step's work was done once for several tasks. */
    double shared_fraction;
} covey_task;

/* Writes for each task whether all states that its plan changes are finite, optimizer state aside.
 * The tasks must have passed covey_fleet_start, and those states must be in the host's memory. */
COVEY_API void covey_tasks_finite(const covey_task *tasks, int count, bool *finite);

/* Threads and their working memory. On x86-64 and Arm, steps treat denormal numbers as zero. Use
 * one fleet from one thread at a time. */
typedef struct covey_fleet covey_fleet;

/* Uses at most `threads` threads, and never more than covey_available_cores; 0 for that many. */
COVEY_API covey_status covey_fleet_create(covey_fleet **fleet, int threads);
/* Cancels and awaits a run in progress. */
COVEY_API void covey_fleet_destroy(covey_fleet *fleet);

/* Checks the tasks and starts them in the background; on failure nothing has changed. The tasks
 * and all that they point to are borrowed until covey_fleet_wait returns other than
 * COVEY_RUNNING. A task's results depend on neither the threads nor the other tasks.
 *
 * If the CPU's tasks take no more than a few milliseconds, the calling thread works on them too,
 * and this returns when they are done. */
COVEY_API covey_status covey_fleet_start(covey_fleet *fleet, covey_task *tasks, int count);
/* Waits for the run to end, for at most `seconds` unless that is negative. */
COVEY_API covey_status covey_fleet_wait(covey_fleet *fleet, double seconds);
/* Asks the run, if covey_fleet_start has been entered, to end soon. A step is taken whole or not at
 * all. Safe from any thread, and from a signal handler. */
COVEY_API void covey_fleet_cancel(covey_fleet *fleet);
/* Frees the GPU memory that is kept from run to run. Does nothing during a run. */
COVEY_API void covey_fleet_trim(covey_fleet *fleet);
/* Likewise frees the copies of columns, but keeps up to so many bytes of the rest on each GPU: the
 * tables and working memory with which the same tasks run again at little cost. */
COVEY_API void covey_fleet_trim_to(covey_fleet *fleet, int64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
