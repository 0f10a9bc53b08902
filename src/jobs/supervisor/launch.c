/* Hands a placed job to a keeper, with its port, its folder and its environment. */
#include "base/affinity.h"
#include "jobs/keeper/keeper.h"
#include "jobs/supervisor/state.h"

#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* Below the ports that Linux hands out by itself. */
enum { FIRST_PORT = 20000, PORT_COUNT = 32768 - FIRST_PORT, TORCH_DEFAULT_PORT = 29500 };

static bool is_reserved(const supervisor *s, int port)
{
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->port == port)
            return true;
    for (int i = 0; i < s->ledger.others.count; i++)
        for (int j = 0; j < s->ledger.others.items[i].reservations.count; j++)
            if (s->ledger.others.items[i].reservations.items[j].port == port)
                return true;
    return port == TORCH_DEFAULT_PORT;
}

static bool can_bind(int port)
{
    SCOPED_FD int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return true; /* without a network, no job will ask */
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    return bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
}

int free_port(supervisor *s)
{
    for (int tries = 0; tries < PORT_COUNT; tries++) {
        s->next_port = (s->next_port + 1) % PORT_COUNT;
        int port = FIRST_PORT + s->next_port;
        if (!is_reserved(s, port) && can_bind(port))
            return port;
    }
    return 0;
}

void close_keeper(keeper_link *keeper)
{
    channel_close(&keeper->channel);
    free(keeper);
}

/* Python jobs of one kind can start from the same imports. */
static void pack_kind(text *kind, const supervisor *s, const attempt *a)
{
    const job *j = job_of(s, a);
    PACK(kind, BYTES(take_field(&(field){j->payload, j->payload_length})),
         NUMBER(a->gpu_slots.count));
}

void take_imports(supervisor *s, attempt *a, field news)
{
    if (!s->runs_python || !a->keeper)
        return;
    SCOPED text kind = {0};
    pack_kind(&kind, s, a);
    server_tell(s->server, field_of(&kind), news);
    a->keeper->serves_once = true; /* the next one will have these imports */
}

static keeper_link *get_keeper(supervisor *s, const attempt *a)
{
    while (s->idle_keepers.count) {
        keeper_link *idle = s->idle_keepers.items[--s->idle_keepers.count];
        /* An idle keeper says nothing, so anything to read means that it has died. */
        if (poll(&(struct pollfd){idle->channel.fd, POLLIN, 0}, 1, 0) == 0)
            return idle;
        close_keeper(idle);
    }
    pid_t pid = 0;
    SCOPED text kind = {0};
    if (s->runs_python && !job_of(s, a)->starts_cold)
        pack_kind(&kind, s, a);
    int fd = s->runs_python ? server_request_keeper(s->server, field_of(&kind))
                            : spawn_self(&pid, "--keep");
    if (fd < 0)
        return NULL;
    keeper_link *keeper = allocate(1, sizeof *keeper);
    *keeper = (keeper_link){.channel.fd = fd, .pid = pid};
    if (!s->runs_python)
        SEND(&keeper->channel, STRING("metrics"), BYTES(field_of(&s->metric_rules)));
    return keeper;
}

__attribute__((format(printf, 2, 3))) static void set(text *variables, const char *format, ...)
{
    SCOPED text assignment = {0};
    TEXT_FORMAT_ARGUMENTS(&assignment, format);
    PACK(variables, BYTES(field_of(&assignment)));
}

static void set_devices(text *variables, const supervisor *s, const attempt *a)
{
    SCOPED text value = {0};
    gpus_select(&value, &s->gpus, a->gpus);
    /* Where covey finds no GPU, it must not hide those of another maker. */
    const char *visible =
        a->gpus || s->options.gpus == 0 ? text_string(&value) : s->gpus.none_visible;
    if (visible)
        set(variables, "CUDA_VISIBLE_DEVICES=%s", visible);
    if (a->gpus && s->gpus.in_pci_order)
        set(variables, "CUDA_DEVICE_ORDER=PCI_BUS_ID");
    set(variables, "COVEY_JOB_GPUS=%d", a->gpu_slots.count);
    if (a->gpus && a->portion.per_gpu != 1)
        set(variables, "COVEY_JOB_GPU_MEMORY=%" PRId64,
            reserved_bytes(a->portion, &s->machine_state.view.gpus[a->gpu_slots.items[0].gpu]));
    /* Inside a job, the whole GPU is only that job's share of it. */
    bool has_budget = s->machine_state.budget && a->portion.per_gpu == 1;
    portion capped = has_budget ? (portion){.memory = s->machine_state.budget} : a->portion;
    text_cut(&value, 0);
    for (int i = 0; i < a->gpu_slots.count; i++)
        text_format(
            &value, "%s%.6f", i ? "," : "",
            allocator_fraction(capped, &s->gpus.list.items[a->gpu_slots.items[i].gpu].state));
    if (s->runs_python)
        set(variables, "COVEY_JOB_GPU_FRACTIONS=%s", text_string(&value));
}

static void set_variables(text *variables, const supervisor *s, const attempt *a, const char *dir)
{
    static const char *const thread_counts[] = {"OMP_NUM_THREADS", "MKL_NUM_THREADS",
                                                "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"};
    for (int i = 0; i < LENGTH(thread_counts); i++)
        if (s->default_request.cores || inherited_count(thread_counts[i], INT32_MAX) > a->threads)
            set(variables, "%s=%d", thread_counts[i], a->threads);
    /* Jobs that pinned their threads would all take the same first cores. */
    if (a->threads < s->machine_state.view.cores && openmp_binds()) {
        set(variables, "OMP_PROC_BIND=false");
        set(variables, "KMP_AFFINITY=none");
    }
    set(variables, "COVEY_JOB_CPUS=%d", a->threads);
    set(variables, "COVEY_JOB=%s/%" PRId64, s->control_name, a->token);
    set(variables, "COVEY_JOB_INDEX=%d", job_of(s, a)->position);
    set(variables, "COVEY_JOB_SEED=%" PRId64, job_of(s, a)->seed);
    set(variables, "COVEY_JOB_DIR=%s", dir);
    set(variables, "COVEY_JOB_PORT=%d", a->port);
    set(variables, "MASTER_PORT=%d", a->port);
    set(variables, "MASTER_ADDR=127.0.0.1");
    set(variables, "PYTHONUNBUFFERED=1");
    set_devices(variables, s, a);
}

static void fill_in(text *word, const supervisor *s, attempt *a, field from, const char *dir)
{
    for (size_t i = 0; i < from.length; i++) {
        if (from.data[i]) {
            text_add_char(word, from.data[i]);
            continue;
        }
        char letter = from.data[++i];
        a->keeps_folder |= letter == 'd';
        if (letter == 'd')
            text_add_string(word, dir);
        else if (letter == 's')
            text_format(word, "%" PRId64, job_of(s, a)->seed);
        else
            text_format(word, "%d", a->port);
    }
}

static void pack_payload(text *payload, const supervisor *s, attempt *a, const char *dir)
{
    const job *j = job_of(s, a);
    field given = {j->payload, j->payload_length};
    SCOPED text word = {0};
    if (s->runs_python)
        PACK(payload, STRING(folder_job_path(s->home, JOB_RESULT, j->id).string), BYTES(given));
    while (!s->runs_python && given.length) {
        text_cut(&word, 0);
        fill_in(&word, s, a, take_field(&given), dir);
        a->keeps_folder |= strstr(text_string(&word), "COVEY_JOB_DIR") != NULL;
        PACK(payload, BYTES(field_of(&word)));
    }
}

static void send_job(supervisor *s, attempt *a, const char *dir)
{
    job *j = job_of(s, a);
    SCOPED text note = {0}, variables = {0}, payload = {0};
    if (follows_pause(j))
        text_add_string(&note, "after a pause");
    else if (j->attempts++)
        text_format(&note, "attempt %d%s%s", j->attempts, j->retry_reason ? ", after: " : "",
                    j->retry_reason ? j->retry_reason : "");
    set_variables(&variables, s, a, dir);
    pack_payload(&payload, s, a, dir);
    begin_inputs(s, a, field_of(&payload));
    SEND(&a->keeper->channel, STRING("launch"), NUMBER(ledger_mark(s->control_name)),
         STRING(folder_job_path(s->home, JOB_LOG, j->id).string), BYTES(field_of(&note)),
         BYTES(field_of(&variables)), BYTES(field_of(&payload)));
}

void announce_start(supervisor *s, const attempt *a, const char *devices)
{
    int64_t id = job_of(s, a)->id;
    store_started(&s->store, id, a->node ? a->node->name : "", devices,
                  !follows_pause(job_of(s, a)));
    SEND(&s->owner, STRING("started"), NUMBER(a->index), NUMBER(id), STRING(devices));
}

void launch(supervisor *s, attempt *a)
{
    if (!check_folder(s))
        return;
    file_path dir = folder_job_path(s->home, JOB_FOLDER, job_of(s, a)->id);
    if (mkdir(dir.string, 0777) && errno != EEXIST) {
        halt(s, COVEY_SYSTEM, "cannot make the folder %.200s: %s", dir.string, strerror(errno));
    } else if (!(a->keeper = get_keeper(s, a))) {
        halt(s, COVEY_SYSTEM, "cannot start a process for a job: %s", strerror(errno));
    } else {
        a->phase = RUNNING;
        a->memory_kills = kernel_memory_kills();
        /* A new keeper's job is timed from when the keeper is ready. */
        if (s->options.timeout > 0 && a->keeper->is_ready)
            a->deadline = now() + s->options.timeout;
        start_member(s, a);
        send_job(s, a, dir.string);
        SCOPED text devices = {0};
        for (int i = 0; i < a->gpu_slots.count; i++)
            text_format(&devices, "%s%d", i ? "," : "", a->gpu_slots.items[i].gpu);
        announce_start(s, a, text_string(&devices));
    }
}
