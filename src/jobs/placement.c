#include "jobs/placement.h"

#include "base/arithmetic.h"
#include "jobs/common/text.h"
#include "jobs/common/units.h"

#include <stdio.h>

/* Readings move by this much without any job's doing. */
#define READING_NOISE (64 * MEBIBYTE)
#define HOST_MARGIN (256 * MEBIBYTE)

/* The holdings of one card, summed. */
typedef struct load {
    int jobs, our_jobs;
    bool is_taken_whole;
    double counted;      /* of the limits on jobs per card */
    double shares;       /* of the card, by either measure */
    int64_t known_use;   /* of the jobs whose use is known */
    int64_t yet_to_use;  /* of their reservations */
    int64_t unknown_use; /* the reservations of the rest */
    int64_t baseline;    /* others' memory when the latest job started */
} load;

int64_t reserved_bytes(portion p, const card_state *card)
{
    return p.memory && p.per_gpu != 1 ? p.memory : max64(card->total, 0) / p.per_gpu;
}

static load load_of(const machine_view *view, int card)
{
    const card_state *state = &view->cards[card];
    load sum = {0};
    int64_t latest = INT64_MIN;
    for (int i = 0; i < view->holding_count; i++) {
        const holding *h = &view->holdings[i];
        if (h->card != card)
            continue;
        int64_t reserved = reserved_bytes(h->portion, state);
        sum.jobs++;
        sum.our_jobs += h->is_ours;
        sum.is_taken_whole |= h->portion.per_gpu == 1;
        sum.counted += h->portion.per_gpu ? 1.0 / h->portion.per_gpu : 0;
        sum.shares += !h->portion.memory ? 1.0 / h->portion.per_gpu
                      : state->total > 0 ? (double)reserved / (double)state->total
                                         : 1;
        if (h->used == UNKNOWN) {
            sum.unknown_use += reserved;
        } else {
            sum.known_use += h->used;
            sum.yet_to_use += max64(0, reserved - h->used);
        }
        if (h->since >= latest) {
            latest = h->since;
            sum.baseline = max64(h->others, 0);
        }
    }
    return sum;
}

/* Where jobs' own use is unknown, what has appeared since the latest one started is taken to be
 * theirs, up to their reservations. */
static int64_t others_of(const card_state *card, const load *sum)
{
    if (card->free == UNKNOWN)
        return sum->baseline;
    int64_t unexplained = max64(0, card->total - card->free - sum->known_use);
    return unexplained - clamp64(unexplained - sum->baseline, 0, sum->unknown_use);
}

static int64_t room_of(const card_state *card, const load *sum)
{
    if (card->total == UNKNOWN)
        return UNKNOWN;
    return max64(0, card->total - others_of(card, sum) - sum->known_use - sum->yet_to_use -
                        sum->unknown_use);
}

int64_t others_memory(const machine_view *view, int card)
{
    load sum = load_of(view, card);
    return others_of(&view->cards[card], &sum);
}

int64_t room_when_alone(const machine_view *view, int card)
{
    int64_t total = view->cards[card].total;
    return total == UNKNOWN ? UNKNOWN : max64(0, total - others_memory(view, card));
}

bool memory_is_back(const machine_view *view, const holding *ended)
{
    const card_state *card = &view->cards[ended->card];
    if (!card->is_usable || card->free == UNKNOWN || card->is_unified)
        return true;
    load sum = load_of(view, ended->card);
    return card->total - card->free <=
           max64(ended->others, 0) + sum.known_use + sum.unknown_use + READING_NOISE;
}

static int count_cards(card_set set)
{
    return __builtin_popcountll(set);
}

static bool can_serve(const card_state *card, int gpus)
{
    return card->is_usable && (gpus == 1 || !card->is_partition);
}

static card_set large_enough(const machine_view *view, const request *wanted)
{
    card_set set = 0;
    for (int i = 0; i < view->card_count; i++) {
        const card_state *card = &view->cards[i];
        if (can_serve(card, wanted->gpus) &&
            (card->total == UNKNOWN || card->total >= wanted->portion.memory))
            set |= only_card(i);
    }
    return set;
}

/* Those of `among` that would do once covey's jobs had left. A job that named no size keeps off
 * cards where someone else works, unless there are no others: then half a card will do. */
static card_set left_by_others(const machine_view *view, const request *wanted, card_set among)
{
    card_set good = 0, tolerable = 0;
    for (int i = 0; i < view->card_count; i++) {
        const card_state *card = &view->cards[i];
        int64_t others = others_memory(view, i), strangers = others - card->callers;
        /* A desktop takes about a gibibyte. */
        int64_t idle_use = min64(max64(card->total / 10, GIBIBYTE), card->total / 4);
        if (card->total == UNKNOWN ||
            (wanted->portion.memory ? card->total - others >= wanted->portion.memory
                                    : card->is_unified || others <= idle_use))
            good |= only_card(i);
        else if (!wanted->portion.memory && strangers <= card->total / 2)
            tolerable |= only_card(i);
    }
    return among & (count_cards(good & among) >= wanted->gpus ? good : good | tolerable);
}

static bool fits_now(const card_state *card, const load *sum, portion p)
{
    const double whole = 1 + 1e-9;
    if (!sum->jobs)
        return true;
    if (sum->is_taken_whole || p.per_gpu == 1 || card->takes_one_process)
        return false;
    if (p.per_gpu && sum->counted + 1.0 / p.per_gpu > whole)
        return false;
    return p.memory ? room_of(card, sum) >= p.memory : sum->shares + 1.0 / p.per_gpu <= whole;
}

/* The least busy cards, then those `preferred`, then the roomiest. Under that order a claim moves
 * only to emptier cards, so it cannot wander for ever. */
static card_set choose(const machine_view *view, const load *loads, card_set among, int count,
                       card_set preferred)
{
    card_set chosen = 0;
    while (count_cards(chosen) < count) {
        int best = 0;
        int64_t best_rank = INT64_MIN, best_room = 0;
        for (int i = 0; i < view->card_count; i++) {
            int64_t rank = has_card(preferred, i) - 2 * (int64_t)loads[i].jobs;
            int64_t room = room_of(&view->cards[i], &loads[i]);
            if (has_card(among & ~chosen, i) &&
                (rank > best_rank || (rank == best_rank && room > best_room))) {
                best = i;
                best_rank = rank;
                best_room = room;
            }
        }
        chosen |= only_card(best);
    }
    return chosen;
}

static void describe_wish(text *reason, const request *wanted)
{
    portion p = wanted->portion;
    if (p.memory)
        text_format(reason, "%s on ", size_words(p.memory).string);
    else if (p.per_gpu > 1)
        text_format(reason, "a place on ");
    text_format(reason, "%d GPU%s%s", wanted->gpus, plural(wanted->gpus),
                p.per_gpu == 1 ? " to itself" : "");
}

static decision finish(decision d, text *reason)
{
    snprintf(d.reason, sizeof d.reason, "%s", text_string(reason));
    text_free(reason);
    return d;
}

static decision refuse_gpus(const machine_view *view, const request *wanted)
{
    text reason = {0};
    text_add_string(&reason, "a job needs ");
    describe_wish(&reason, wanted);
    text_format(&reason, ", but %d GPU%s visible", view->card_count,
                view->card_count == 1 ? " is" : "s are");
    for (int i = 0; i < view->card_count; i++) {
        const card_state *card = &view->cards[i];
        text_format(&reason, "%s GPU %d ", i ? "," : ":", i);
        if (!card->is_usable)
            text_add_string(&reason, "is set aside");
        else if (!can_serve(card, wanted->gpus))
            text_add_string(&reason, "is a MIG instance (one per job)");
        else
            text_format(&reason, "has %s", size_words(card->total).string);
    }
    return finish((decision){.verdict = PLACE_NEVER}, &reason);
}

static decision wait_for_gpus(const machine_view *view, const request *wanted, const load *loads,
                              card_set large, card_set claim)
{
    decision d = {.verdict = PLACE_WAIT};
    card_set possible = left_by_others(view, wanted, large);
    if (count_cards(possible) >= wanted->gpus)
        d.cards = choose(view, loads, possible, wanted->gpus, claim);
    text reason = {0};
    describe_wish(&reason, wanted);
    for (int i = 0, named = 0; i < view->card_count; i++) {
        const load *sum = &loads[i];
        if (!has_card(large, i))
            continue;
        int64_t others = others_of(&view->cards[i], sum);
        bool others_tip_it = wanted->portion.memory && !sum->is_taken_whole && others > GIBIBYTE &&
                             !fits_now(&view->cards[i], sum, wanted->portion);
        const char *mark = named ? ";" : ":";
        if (!has_card(possible, i) || others_tip_it)
            text_format(&reason, "%s other programs use %s of GPU %d's %s", mark,
                        size_words(others).string, i, size_words(view->cards[i].total).string);
        else if (sum->jobs > sum->our_jobs)
            text_format(&reason, "%s another covey run has GPU %d", mark, i);
        else if (has_card(view->claimed, i))
            text_format(&reason, "%s GPU %d is kept for a job that has waited longer", mark, i);
        else
            continue;
        named++;
        d.depends_on_others = true;
    }
    return finish(d, &reason);
}

static decision place_on_gpus(const machine_view *view, const request *wanted, card_set claim)
{
    card_set large = large_enough(view, wanted), ready = 0;
    if (count_cards(large) < wanted->gpus)
        return refuse_gpus(view, wanted);
    load loads[MAX_CARDS];
    for (int i = 0; i < view->card_count; i++) {
        loads[i] = load_of(view, i);
        if (fits_now(&view->cards[i], &loads[i], wanted->portion))
            ready |= only_card(i);
    }
    ready &= left_by_others(view, wanted, large) & ~view->claimed;
    if (count_cards(ready) < wanted->gpus)
        return wait_for_gpus(view, wanted, loads, large, claim);
    return (decision){.cards = choose(view, loads, ready, wanted->gpus, claim)};
}

decision place(const machine_view *view, const request *wanted, card_set claim)
{
    text reason = {0};
    if (wanted->cores > view->cores) {
        text_format(&reason, "a job needs %d cores, but this process may use only %d",
                    wanted->cores, view->cores);
        return finish((decision){.verdict = PLACE_NEVER}, &reason);
    }
    decision d = wanted->gpus ? place_on_gpus(view, wanted, claim) : (decision){0};
    if (d.verdict != PLACE_START)
        return d;
    if (wanted->cores && view->cores_ours + view->cores_others + wanted->cores > view->cores) {
        text_format(&reason, "%d core%s", wanted->cores, plural(wanted->cores));
        d.depends_on_others = view->cores_others > 0;
        if (d.depends_on_others)
            text_format(&reason, ": other covey runs have reserved %d of %d", view->cores_others,
                        view->cores);
    } else if (view->running && view->host_free < wanted->host_memory + HOST_MARGIN) {
        /* A run's only job always starts, since the figure is a guess. */
        text_format(&reason, "host memory: a job takes about %s, and %s is left",
                    size_words(wanted->host_memory).string,
                    size_words(max64(view->host_free, 0)).string);
        d.depends_on_others = true;
    } else {
        return d;
    }
    d.verdict = PLACE_WAIT;
    d.blocks_all = true;
    return finish(d, &reason);
}

static int cards_offering(const machine_view *view, int gpus, int64_t room)
{
    int count = 0;
    for (int i = 0; i < view->card_count; i++)
        count += can_serve(&view->cards[i], gpus) && room_when_alone(view, i) >= room;
    return count;
}

bool more_room(portion *had, const machine_view *view, int gpus, int64_t room)
{
    if (had->per_gpu == 1) {
        int64_t larger = room + room / 10 + READING_NOISE;
        if (room == UNKNOWN || cards_offering(view, gpus, larger) < gpus)
            return false;
        had->memory = larger;
        return true;
    }
    portion doubled = {2 * had->memory, had->per_gpu / 2};
    bool needs_whole =
        doubled.per_gpu == 1 || (had->memory && cards_offering(view, gpus, doubled.memory) < gpus);
    *had = needs_whole ? (portion){had->memory, 1} : doubled;
    return true;
}

portion measured_portion(const machine_view *view, int64_t peak, int per_gpu)
{
    int64_t memory = max64(peak + peak / 5, 2 * CONTEXT_MEMORY);
    if (per_gpu == 1 || !cards_offering(view, 1, 2 * memory))
        return (portion){cards_offering(view, 1, peak) ? peak : 0, 1};
    return (portion){memory, per_gpu};
}

double allocator_fraction(portion p, const card_state *card)
{
    if (!p.memory || p.per_gpu == 1 || card->total <= 0)
        return 0;
    return (double)max64(p.memory - CONTEXT_MEMORY, p.memory / 4) / (double)card->total;
}

int gpu_concurrency(const machine_view *view, const request *wanted)
{
    if (!wanted->gpus)
        return INT32_MAX;
    int64_t places = 0;
    for (int i = 0; i < view->card_count; i++) {
        const card_state *card = &view->cards[i];
        portion p = wanted->portion;
        int64_t by_memory = !p.memory ? INT32_MAX : card->total > 0 ? card->total / p.memory : 1;
        if (can_serve(card, wanted->gpus))
            places += min64(by_memory, card->takes_one_process ? 1
                                       : p.per_gpu             ? p.per_gpu
                                                               : INT32_MAX);
    }
    return (int)clamp64(places / wanted->gpus, 1, INT32_MAX);
}
