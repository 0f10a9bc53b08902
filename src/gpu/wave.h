/* A wave is as many of a card's members as fit on it at once. Its workspace holds, in this order:
 * the records that the kernels read; copies of the host's tensors that only go in, that go both
 * ways, and that only come out; and the members' arenas. */
#pragma once

#include "fleet/fleet.h"
#include "gpu/card.h"

/* Members with one plan, whom one launch serves. Those with most steps come first. */
typedef struct squad {
    member *members;
    int count;
    launching place;
    module *module;
    int64_t launched; /* steps */
} squad;

typedef enum section { SECTION_IN, SECTION_BOTH, SECTION_OUT, SECTION_SCRATCH, SECTIONS } section;

/* A tensor of the host's that the kernels write. */
typedef struct loan {
    void *home;
    int64_t offset, bytes;
    const member *owner; /* for an output, whose `bytes` are those of one step */
} loan;

typedef struct wave {
    gpu_card *card;
    squad *squads;
    int squad_count;
    region memory;
    int64_t starts[SECTIONS], ends[SECTIONS];
    char *image; /* the host's side of all but the scratch; NULL while it is being measured */
    loan *loans;
    int64_t loan_count;
} wave;

/* Lays the members out and sends them. After a failure it still needs closing. */
covey_status wave_open(wave *w, gpu_card *card, member *members, int count);
/* The squad's records, as last fetched. */
const gpu_member *wave_records(const wave *w, const squad *s);
/* Waits for all that was launched, and fetches the records. */
covey_status wave_await(wave *w);
/* The same, and gives the host all its tensors back, or none. */
covey_status wave_finish(wave *w);
void wave_close(wave *w);

/* Queues steps without waiting. After a failure `launched` still counts whole steps. */
covey_status squad_launch(squad *s, gpu_card *card, cuda_stream stream, int64_t steps);
