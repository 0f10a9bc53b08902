/* Remembers whether a card has passed its examination. */
#include "gpu/cache.h"
#include "gpu/card.h"
#include "gpu/device_text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char PASSED[] = "passed";

typedef struct verdict_key {
    char card[512];
    const char *parts[12];
} verdict_key;

static const char *const *key_for(verdict_key *key, const gpu_card *card)
{
    void *in_driver;
    memcpy(&in_driver, &card->cuda.cuInit, sizeof in_driver);
    *key = (verdict_key){.parts = {key->card, card->compiler.identity, COVEY_PROJECT_VERSION,
                                   records_text, basics_text, windows_text, commit_text,
                                   tiled_product_text, direct_product_text}};
    char *end = key->card;
    for (size_t i = 0; i < sizeof card->device.uuid; i++)
        end += snprintf(end, 3, "%02x", card->device.uuid[i]);
    snprintf(end, sizeof key->card - (size_t)(end - key->card), ", CUDA %d in %s",
             card->device.driver_version, describe_file(in_driver).text);
    return key->parts;
}

bool card_is_verified(const gpu_card *card)
{
    verdict_key key;
    blob verdict = cache_read("verdicts", key_for(&key, card));
    bool has_passed = verdict.data && !strcmp(verdict.data, PASSED);
    free(verdict.data);
    return has_passed;
}

covey_status card_set_verified(const gpu_card *card, bool is_verified)
{
    verdict_key key;
    const char *word = is_verified ? PASSED : "failed";
    return cache_write("verdicts", key_for(&key, card), (blob){(void *)word, strlen(word)});
}
