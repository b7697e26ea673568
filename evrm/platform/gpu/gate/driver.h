// What the gate knows of the CUDA driver's interface, so that it builds without the toolkit.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef unsigned uint;
typedef unsigned long long handle;  // a device pointer, or an allocation's handle
typedef unsigned CUresult;

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NOT_READY = 600 };
enum { EVENT_WITHOUT_TIMING = 2, CAPTURE_RELAXED = 2, ON_DEVICE = 1 };
#define PER_THREAD_STREAM ((void *)2)

struct launch_config {
    uint grid[3], block[3], shared_bytes;
    void *stream;
};

struct device_launch {
    void *function;
    uint grid[3], block[3], shared_bytes;
    void *stream, **parameters;
};

struct allocation_properties {
    int type, handle_types, location_type, location;
};

struct ipc_handle {
    char bytes[64];
};

#define KERNEL_PARAMETERS \
    void *f, uint gx, uint gy, uint gz, uint bx, uint by, uint bz, uint shared, void *stream, void **args
#define WITH_PER_THREAD_FORM(X, name, ...) X(name, __VA_ARGS__) X(name##_ptsz, __VA_ARGS__)

// The calls that the gate stands in front of.
#define HOOKED(X)                                                                                \
    X(cuInit, uint)                                                                              \
    X(cuGetProcAddress, const char *, void **, int, uint64_t)                                    \
    X(cuGetProcAddress_v2, const char *, void **, int, uint64_t, int *)                          \
    WITH_PER_THREAD_FORM(X, cuLaunchKernel, KERNEL_PARAMETERS, void **)                          \
    WITH_PER_THREAD_FORM(X, cuLaunchCooperativeKernel, KERNEL_PARAMETERS)                        \
    WITH_PER_THREAD_FORM(X, cuLaunchKernelEx, const struct launch_config *, void *, void **, void **) \
    WITH_PER_THREAD_FORM(X, cuGraphLaunch, void *, void *)                                       \
    X(cuLaunchCooperativeKernelMultiDevice, struct device_launch *, uint, uint)                  \
    X(cuLaunch, void *)                                                                          \
    X(cuLaunchGrid, void *, int, int)                                                            \
    X(cuLaunchGridAsync, void *, int, int, void *)                                               \
    X(cuMemAlloc_v2, handle *, size_t)                                                           \
    X(cuMemAllocPitch_v2, handle *, size_t *, size_t, size_t, uint)                              \
    WITH_PER_THREAD_FORM(X, cuMemAllocAsync, handle *, size_t, void *)                           \
    WITH_PER_THREAD_FORM(X, cuMemAllocFromPoolAsync, handle *, size_t, void *, void *)           \
    X(cuMemFree_v2, handle)                                                                      \
    WITH_PER_THREAD_FORM(X, cuMemFreeAsync, handle, void *)                                      \
    X(cuMemCreate, handle *, size_t, const struct allocation_properties *, unsigned long long)   \
    X(cuMemRetainAllocationHandle, handle *, void *)                                             \
    X(cuMemRelease, handle)                                                                      \
    X(cuMemMap, handle, size_t, size_t, handle, unsigned long long)                              \
    X(cuMemUnmap, handle, size_t)                                                                \
    X(cuMemGetInfo_v2, size_t *, size_t *)                                                       \
    X(cuDeviceTotalMem_v2, size_t *, int)                                                        \
    X(cuMemAllocManaged, handle *, size_t, uint)                                                 \
    X(cuIpcGetMemHandle, struct ipc_handle *, handle)                                            \
    X(cuIpcOpenMemHandle_v2, handle *, struct ipc_handle, uint)                                  \
    X(cuMemExportToShareableHandle, void *, handle, int, unsigned long long)                     \
    X(cuMemImportFromShareableHandle, handle *, void *, int)                                     \
    X(cuCtxDestroy_v2, void *)                                                                   \
    X(cuDevicePrimaryCtxRelease, int)                                                            \
    X(cuDevicePrimaryCtxRelease_v2, int)                                                         \
    X(cuDevicePrimaryCtxReset, int)                                                              \
    X(cuDevicePrimaryCtxReset_v2, int)

// Those that it only makes.
#define USED(X)                                        \
    X(cuCtxGetCurrent, void **)                        \
    X(cuCtxSetCurrent, void *)                         \
    X(cuCtxGetDevice, int *)                           \
    X(cuDeviceGetUuid, void *, int)                    \
    X(cuDevicePrimaryCtxGetState, int, uint *, int *)  \
    X(cuStreamGetCtx, void *, void **)                 \
    X(cuStreamIsCapturing, void *, int *)              \
    X(cuThreadExchangeStreamCaptureMode, int *)        \
    X(cuEventCreate, void **, uint)                    \
    X(cuEventRecord, void *, void *)                   \
    X(cuEventQuery, void *)                            \
    X(cuEventDestroy_v2, void *)

#define AS_NUMBER(name, ...) CALL_##name,
#define AS_TYPE(name, ...) typedef CUresult name##_type(__VA_ARGS__);
enum call { HOOKED(AS_NUMBER) USED(AS_NUMBER) CALLS };
HOOKED(AS_TYPE) USED(AS_TYPE)

// The driver's own function, or NULL if the program has not loaded a driver that has it.
void *driver_function(enum call call);

#define REAL(name, ...)                                                                  \
    (driver_function(CALL_##name) ? ((name##_type *)driver_function(CALL_##name))(__VA_ARGS__) \
                                  : NOT_INITIALIZED)
