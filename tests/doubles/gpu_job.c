/* gpu_job GIGABYTES SECONDS [DELAY]: after the delay, holds that much of each visible card for that
 * long. It adds "CARD START END" to FAKE_GPUS/uses, and fails in PyTorch's words. */
#include <cuda.h>

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void check(CUresult status)
{
    if (status == CUDA_SUCCESS)
        return;
    fprintf(stderr, "RuntimeError: %s\n",
            status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA out of memory. Tried to allocate 2 GiB"
            : status == CUDA_ERROR_ECC_UNCORRECTABLE
                ? "CUDA error: uncorrectable ECC error encountered"
            : status == CUDA_ERROR_DEVICE_UNAVAILABLE
                ? "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
            : status == CUDA_ERROR_NO_DEVICE ? "No CUDA GPUs are available"
                                             : "CUDA error: unknown error");
    exit(1);
}

static void pause_for(const char *seconds)
{
    poll(NULL, 0, (int)(strtod(seconds, NULL) * 1e3));
}

static FILE *open_file(const char *name, const char *mode)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPUS"), name);
    return fopen(path, mode);
}

/* Jobs that are allowed to overlap then do, however slowly they start. */
static void meet(void)
{
    char line[64] = "", *rest;
    FILE *meeting = open_file("meeting", "r");
    if (!meeting)
        return;
    FILE *arrivals = open_file("arrivals", "a");
    if (!arrivals || !fgets(line, sizeof line, meeting) || fputc('.', arrivals) < 0 ||
        fflush(arrivals))
        exit(2);
    long first = strtol(line, &rest, 10), last = strtol(rest, NULL, 10);
    struct stat all;
    if (ftell(arrivals) >= first) {
        while (!fstat(fileno(arrivals), &all) && all.st_size < last)
            pause_for("0.01");
    }
    fclose(arrivals);
    fclose(meeting);
}

/* covey looks at a card with two readings, or three if the memory changes between them. The first
 * look may have begun before the memory was taken, and the third shows that the second is whole. */
static void wait_until_read(void)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/readings", getenv("FAKE_GPUS"));
    struct stat before, after;
    if (stat(path, &before))
        return;
    while (!stat(path, &after) && after.st_size < before.st_size + 6)
        pause_for("0.01");
    remove(path);
}

int main(int count, char **arguments)
{
    if (count < 3)
        return 2;
    double start = now();
    pause_for(count > 3 ? arguments[3] : "0");
    int cards;
    check(cuInit(0));
    check(cuDeviceGetCount(&cards));
    for (int i = 0; i < cards; i++) {
        CUcontext context;
        CUdeviceptr memory;
        check(cuDevicePrimaryCtxRetain(&context, i));
        check(cuCtxSetCurrent(context));
        check(cuMemAlloc(&memory, (size_t)(strtod(arguments[1], NULL) * 1e9)));
    }
    wait_until_read();
    meet();
    pause_for(arguments[2]);
    FILE *uses = open_file("uses", "a");
    for (int i = 0; uses && i < cards; i++) {
        CUuuid uuid;
        check(cuDeviceGetUuid_v2(&uuid, i));
        fprintf(uses, "%d %f %f\n", uuid.bytes[0] & 0xF, start, now());
    }
    return !uses || fclose(uses);
}
