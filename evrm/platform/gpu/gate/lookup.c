// Getting between a program and the driver. Runtimes find its functions with dlsym and
// cuGetProcAddress, where one name stands for several signatures. So the driver is asked first, and
// its answer is swapped only if it is the very function that a hook was written for.
#include "gate.h"

#include <ctype.h>
#include <dlfcn.h>
#include <string.h>

#define AS_NAME(name, ...) #name,
#define AS_HOOK(name, ...) name,
static const char *const names[] = {HOOKED(AS_NAME) USED(AS_NAME)};
static void *const hooks[] = {HOOKED(AS_HOOK)};

// No lock guards these: a library's constructor may call dlsym while it holds the loader's own.
static void *_Atomic driver, *_Atomic functions[CALLS];

// Sanitizers call dlsym before they are ready to check it.
#define UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))
typedef void *dlsym_type(void *, const char *);

UNCHECKED static dlsym_type *libc_dlsym(void) {
    static const char *const versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
    static dlsym_type *_Atomic found;
    for (size_t i = 0; !found && i < sizeof versions / sizeof *versions; i++)
        found = dlvsym(RTLD_NEXT, "dlsym", versions[i]);
    return found;
}

static bool find_driver(void) {
    if (driver) return true;
    void *loaded = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    for (int call = 0; loaded && call < CALLS; call++)
        functions[call] = libc_dlsym()(loaded, names[call]);
    dlerror();
    if (loaded) driver = loaded;
    return loaded;
}

void *driver_function(enum call call) { return find_driver() ? functions[call] : NULL; }

static atomic_bool looks_up;  // or it is linked to the driver, and most of its calls pass us by

static void *swapped(const char *name, void *function) {
    looks_up = true;
    for (size_t call = 0; call < sizeof hooks / sizeof *hooks; call++) {
        if (function == hooks[call]) return function;
        if (function == functions[call]) return hooks[call];
    }
    // A later driver may have more ways to change a graph, and its twin would miss them.
    if (!strncmp(name, "cuGraphExec", 11) && !strstr(name, "Get")) twins_unsafe = true;
    return with_doorbell(function);
}

__attribute__((noinline)) static void *cuda_symbol(void *library, const char *name) {
    void *drivers = find_driver() ? libc_dlsym()(driver, name) : NULL;
    void *found = libc_dlsym()(library, name);  // last, so that dlerror speaks of this one
    return found && found == drivers ? swapped(name, found) : found;
}

// RTLD_NEXT and RTLD_DEFAULT go by who called, so the call of libc must compile to a jump.
UNCHECKED __attribute__((visibility("default"))) void *dlsym(void *library, const char *name) {
    bool ours = library != RTLD_NEXT && library != RTLD_DEFAULT && name[0] == 'c' && name[1] == 'u';
    if (ours && isupper((unsigned char)name[2])) return cuda_symbol(library, name);
    return libc_dlsym()(library, name);
}

static CUresult answer(CUresult result, const char *name, void **function) {
    if (result == SUCCESS && *function) *function = swapped(name, *function);
    return result;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    return answer(REAL(cuGetProcAddress, name, function, version, flags), name, function);
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                             int *status) {
    return answer(REAL(cuGetProcAddress_v2, name, function, version, flags, status), name, function);
}

CUresult cuInit(uint flags) {
    ring();
    if (!looks_up) pin(BY_LINKING);
    CUresult result = REAL(cuInit, flags);
    if (result == SUCCESS) join();
    return result;
}
