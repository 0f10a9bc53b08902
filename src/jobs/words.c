#include "jobs/private.h"

bool covey_words_hold(const uint64_t *const *addresses, const uint64_t *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (*addresses[i] != values[i])
            return false;
    return true;
}
