#include "base/cache_folder.h"
#include "jobs/private.h"

bool covey_cache_folder(char *path, size_t size)
{
    return find_cache_folder(path, size);
}
