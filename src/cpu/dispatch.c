/* All that depends on which processor this is. */
#include "cpu/kernels.h"

#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

const cpu_kernels *const *supported_kernels(void)
{
#ifdef __x86_64__
    /* The compiler's check includes XGETBV: whether the system saves the wide registers. */
    static const cpu_kernels *const with_avx2[] = {&avx2_kernels, &portable_kernels,
                                                   &reference_kernels, NULL};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return with_avx2;
#endif
    static const cpu_kernels *const anywhere[] = {&portable_kernels, &reference_kernels, NULL};
    return anywhere;
}

covey_status select_kernels(const cpu_kernels **kernels)
{
    const char *wanted = getenv("COVEY_KERNELS");
    const cpu_kernels *const *table = supported_kernels();
    while (*table && wanted && *wanted && strcmp(wanted, (*table)->name) != 0)
        table++;
    *kernels = *table;
    if (!*table)
        return FAIL(COVEY_INVALID,
                    "COVEY_KERNELS is \"%.40s\"; this processor runs %s, or else reference", wanted,
                    supported_kernels()[0] == &portable_kernels ? "portable" : "avx2, portable");
    return COVEY_OK;
}

void flush_denormals(void)
{
#ifdef __x86_64__
    enum { FLUSH_RESULTS = 1 << 15, FLUSH_OPERANDS = 1 << 6 };
    _mm_setcsr(_mm_getcsr() | FLUSH_RESULTS | FLUSH_OPERANDS);
#endif
}
