#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[MESSAGE_SIZE];

void error_set(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
}

void error_prefix(const char *format, ...)
{
    char whole[2 * MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(whole, MESSAGE_SIZE, format, arguments);
    va_end(arguments);
    memcpy(whole + strlen(whole), last_error, MESSAGE_SIZE);
    memcpy(last_error, whole, MESSAGE_SIZE - 1);
}

const char *covey_last_error(void)
{
    return last_error;
}
