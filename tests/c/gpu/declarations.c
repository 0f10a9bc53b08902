/* Compiles only if covey's declarations are NVIDIA's, SQLite's and PCRE2's. */
#include <cuda.h>
#include <nvrtc.h>
#include <sqlite3.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "gpu/compiler.h"
#include "gpu/driver.h"
#include "jobs/without_headers/pcre2.h"
#include "jobs/without_headers/sqlite3.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define SAME_FUNCTION(name, ...)                                                                   \
    _Static_assert(_Generic(&name, unsigned (*)(__VA_ARGS__) : 1), #name);
CUDA_FUNCTIONS(SAME_FUNCTION)
NVRTC_FUNCTIONS(SAME_FUNCTION)

#define SAME_CONSTANT(ours, theirs, value) _Static_assert((int)(ours) == (int)(theirs), #theirs);
CUDA_CONSTANTS(SAME_CONSTANT)

/* A name that the header maps to another would load an older function. */
#define SPELT(name) #name
#define SAME_NAME(name, ...) _Static_assert(sizeof #name == sizeof SPELT(name), #name);
CUDA_FUNCTIONS(SAME_NAME)
