/* gpu_job GIGABYTES SECONDS [DELAY]: after the delay, holds that much of each visible card for that
 * long. It adds "CARD START END" to FAKE_GPUS/uses, and fails in PyTorch's words. */
#include <cuda.h>

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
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
            : status == CUDA_ERROR_NO_DEVICE ? "No CUDA GPUs are available"
                                             : "CUDA error: unknown error");
    exit(1);
}

static void pause_for(const char *seconds)
{
    poll(NULL, 0, (int)(strtod(seconds, NULL) * 1e3));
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
    pause_for(arguments[2]);
    char path[4096];
    snprintf(path, sizeof path, "%s/uses", getenv("FAKE_GPUS"));
    FILE *uses = fopen(path, "a");
    for (int i = 0; uses && i < cards; i++) {
        CUuuid uuid;
        check(cuDeviceGetUuid_v2(&uuid, i));
        fprintf(uses, "%d %f %f\n", uuid.bytes[0] & 0xF, start, now());
    }
    return !uses || fclose(uses);
}
