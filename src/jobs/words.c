#include "jobs/private.h"

void covey_words_read(const uint64_t *const *addresses, uint64_t *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = *addresses[i];
}

bool covey_words_hold(const uint64_t *const *addresses, const uint64_t *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (*addresses[i] != values[i])
            return false;
    return true;
}
