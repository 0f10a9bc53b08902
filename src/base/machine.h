/* What the kernel and the cgroups let this process use. `root` is prefixed to every path read. */
#pragma once

#include <stdint.h>

/* The CPU quota in cores, rounded up; INT64_MAX if there is none. */
int64_t machine_core_quota(const char *root);
int64_t machine_free_memory(const char *root);
