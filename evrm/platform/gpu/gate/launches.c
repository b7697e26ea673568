// Every way to start work on a card.
#include "gate.h"

#define KERNEL_ARGUMENTS f, gx, gy, gz, bx, by, bz, shared, stream, args
#define LIST(...) __VA_ARGS__

#define LAUNCH(name, parameters, arguments, on_stream)  \
    CUresult name parameters {                          \
        int device = wait_for_turn(on_stream);          \
        CUresult result = REAL(name, LIST arguments);   \
        if (result == SUCCESS) mark(device, on_stream); \
        return result;                                  \
    }

// In the second form, no stream means the thread's own.
#define BOTH_FORMS(name, parameters, arguments, stream) \
    LAUNCH(name, parameters, arguments, stream)         \
    LAUNCH(name##_ptsz, parameters, arguments, (stream) ? (stream) : PER_THREAD_STREAM)

BOTH_FORMS(cuLaunchKernel, (KERNEL_PARAMETERS, void **extra), (KERNEL_ARGUMENTS, extra), stream)
BOTH_FORMS(cuLaunchCooperativeKernel, (KERNEL_PARAMETERS), (KERNEL_ARGUMENTS), stream)
BOTH_FORMS(cuLaunchKernelEx, (const struct launch_config *config, void *f, void **args, void **extra),
           (config, f, args, extra), config ? config->stream : NULL)
BOTH_FORMS(cuGraphLaunch, (void *graph, void *stream), (graph, stream), stream)
LAUNCH(cuLaunch, (void *f), (f), NULL)
LAUNCH(cuLaunchGrid, (void *f, int width, int height), (f, width, height), NULL)
LAUNCH(cuLaunchGridAsync, (void *f, int width, int height, void *stream),
       (f, width, height, stream), stream)

static bool enter_context_of(void *stream) {
    void *context;
    return REAL(cuStreamGetCtx, stream, &context) == SUCCESS &&
           REAL(cuCtxSetCurrent, context) == SUCCESS;
}

CUresult cuLaunchCooperativeKernelMultiDevice(struct device_launch *launches, uint count, uint flags) {
    void *before = NULL;
    int devices[CARDS], known = launches ? least(count, CARDS) : 0;
    REAL(cuCtxGetCurrent, &before);
    for (int i = 0; i < known; i++)
        devices[i] = enter_context_of(launches[i].stream) ? wait_for_turn(launches[i].stream) : -1;
    CUresult result = REAL(cuLaunchCooperativeKernelMultiDevice, launches, count, flags);
    for (int i = 0; i < known && result == SUCCESS; i++)
        if (enter_context_of(launches[i].stream)) mark(devices[i], launches[i].stream);
    REAL(cuCtxSetCurrent, before);
    return result;
}
