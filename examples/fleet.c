/* Trains eight small networks at once, each with its own learning rate, to tell two spirals apart.
 *
 *     cc fleet.c -lcovey -lm && ./a.out
 */
#include <covey.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MEMBERS = 8, ROWS = 1024, BATCH = 32, WIDTH = 32, LAYERS = 3, STATES = 2 * LAYERS };
enum { EPOCHS = 100, STEPS = ROWS / BATCH };

static const int64_t widths[LAYERS + 1] = {2, WIDTH, WIDTH, 2};

/* covey allocates no model: weights and optimizer state are the caller's. */
typedef struct tensor {
    float data[WIDTH * WIDTH], momentum[WIDTH * WIDTH], squares[WIDTH * WIDTH], updates;
} tensor;

static tensor tensors[MEMBERS][STATES];
static float points[ROWS][2], logits[MEMBERS][ROWS][2];
static int64_t labels[ROWS];

static void check(covey_status status)
{
    if (status != COVEY_OK) {
        fprintf(stderr, "covey: %s\n", covey_last_error());
        exit(EXIT_FAILURE);
    }
}

/* From -1 to 1. */
static float noise(void)
{
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) * 0x1p-23F - 1;
}

static void make_spirals(void)
{
    for (int row = 0; row < ROWS; row++) {
        labels[row] = row % 2;
        float radius = 0.2F + 2.0F * (float)row / ROWS;
        float angle = 4 * radius + 3.14159F * (float)labels[row];
        points[row][0] = radius * cosf(angle) + 0.05F * noise();
        points[row][1] = radius * sinf(angle) + 0.05F * noise();
    }
}

static void compile(covey_plan **training, covey_plan **inference)
{
    covey_graph *graph;
    check(covey_graph_create(&graph));
    covey_value x = covey_input(graph, (covey_shape){2, {BATCH, 2}});
    covey_value y = covey_input(graph, (covey_shape){1, {BATCH}});
    for (int layer = 0; layer < LAYERS; layer++) {
        int64_t inputs = widths[layer], outputs = widths[layer + 1];
        covey_value weight = covey_parameter(graph, (covey_shape){2, {outputs, inputs}});
        covey_value bias = covey_parameter(graph, (covey_shape){1, {outputs}});
        x = covey_linear(graph, layer ? covey_unary(graph, COVEY_RELU, x) : x, weight, bias);
    }
    covey_value loss = covey_loss(graph, COVEY_CROSS_ENTROPY, x, y, (covey_loss_options){0});
    check(covey_plan_create(training, graph, (covey_plan_options){.loss = loss}));
    check(covey_plan_create(inference, graph,
                            (covey_plan_options){.outputs = &x, .output_count = 1}));
    covey_graph_destroy(graph);
}

static void initialise(covey_state *states, tensor *own)
{
    for (int i = 0; i < STATES; i++) {
        int64_t inputs = widths[i / 2];
        for (int j = 0; j < WIDTH * WIDTH; j++)
            own[i].data[j] = noise() / sqrtf((float)inputs);
        states[i] = (covey_state){.data = own[i].data,
                                  .momentum = own[i].momentum,
                                  .squares = own[i].squares,
                                  .updates = &own[i].updates};
    }
}

static void run(covey_fleet *fleet, covey_task *tasks)
{
    check(covey_fleet_start(fleet, tasks, MEMBERS));
    check(covey_fleet_wait(fleet, -1));
}

static double accuracy(int member)
{
    int correct = 0;
    for (int row = 0; row < ROWS; row++)
        correct += (logits[member][row][1] > logits[member][row][0]) == labels[row];
    return (double)correct / ROWS;
}

int main(void)
{
    make_spirals();
    const covey_column columns[] = {
        {.data = points, .dtype = COVEY_FLOAT32, .shape = {2, {ROWS, 2}}},
        {.data = labels, .dtype = COVEY_INT64, .shape = {1, {ROWS}}},
    };
    covey_feed feed = {.columns = columns, .column_count = 2, .shuffle = true};
    covey_plan *training, *inference;
    compile(&training, &inference);

    covey_state states[MEMBERS][STATES];
    covey_optimizer optimizers[MEMBERS];
    covey_task tasks[MEMBERS];
    float *outputs[MEMBERS];
    for (int m = 0; m < MEMBERS; m++) {
        initialise(states[m], tensors[m]);
        optimizers[m] = (covey_optimizer){.algorithm = COVEY_ADAM,
                                          .lr = 1e-4 * (1 << m),
                                          .momentum = 0.9,
                                          .decay = 0.999,
                                          .eps = 1e-8};
        outputs[m] = &logits[m][0][0];
        tasks[m] = (covey_task){.plan = training,
                                .feed = &feed,
                                .steps = STEPS,
                                .states = states[m],
                                .state_count = STATES,
                                .optimizers = &optimizers[m],
                                .group_count = 1,
                                .outputs = &outputs[m]};
    }

    covey_fleet *fleet;
    check(covey_fleet_create(&fleet, 0));
    for (feed.epoch = 0; feed.epoch < EPOCHS; feed.epoch++)
        run(fleet, tasks);

    feed.shuffle = false;
    for (int m = 0; m < MEMBERS; m++)
        tasks[m].plan = inference;
    run(fleet, tasks);
    double best = 0;
    for (int m = 0; m < MEMBERS; m++) {
        printf("member %d, lr %.4f: %5.1f%% right\n", m, optimizers[m].lr, 100 * accuracy(m));
        best = fmax(best, accuracy(m));
    }

    covey_fleet_destroy(fleet);
    covey_plan_destroy(training);
    covey_plan_destroy(inference);
    return best > 0.99 ? EXIT_SUCCESS : EXIT_FAILURE;
}
