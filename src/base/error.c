#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[MESSAGE_SIZE];

void error_set(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
}

const char *covey_last_error(void)
{
    return last_error;
}
