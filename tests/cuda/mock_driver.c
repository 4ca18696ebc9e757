/* A stand-in for NVIDIA's driver, libcuda, on x86-64 Linux. emulated.py says what it is for.
 *
 * "Device" memory starts as rubbish and ends at a page that faults. A block's threads are
 * coroutines that take turns, in a changing order, from one barrier to the next.
 * Environment variables named MOCK_* make it fail as real drivers do.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { PAGE = 4096, MOST_THREADS = 256, STACK = 1 << 18, MOST_KERNELS = 1000 };

static long setting(const char *name, long otherwise) {
    return getenv(name) ? atol(getenv(name)) : otherwise;
}

/* The device and its one context */

static __thread void *contexts[64];
static __thread int top;

int cuInit(int flags) { return setting("MOCK_INIT_ERROR", OK); }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_VERSION", 13000); return OK; }
int cuDeviceGet(int *device, int number) { *device = number; return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGetName(char *name) { strcpy(name, "Mock"); return OK; }
int cuDeviceGetUuid(char *uuid) { memset(uuid, 1, 16); return OK; }
int cuDeviceGetAttribute(int *value, int which) { /* 75 and 76 are the compute capability */
    *value = which == 75 ? setting("MOCK_CAPABILITY", 9) : which != 76;
    return OK;
}
int cuDevicePrimaryCtxRetain(void **context) {
    *context = &cuInit;
    return setting("MOCK_CONTEXT_ERROR", OK);
}
int cuCtxGetCurrent(void **context) { *context = contexts[top]; return OK; }
int cuCtxSetCurrent(void *context) { top += !top && context; contexts[top] = context; return OK; }
int cuCtxPushCurrent(void *context) { contexts[++top] = context; return OK; }
int cuCtxPopCurrent(void **context) {
    if (context) *context = contexts[top];
    top -= top > 0;
    return OK;
}
int cuCtxGetDevice(int *device) { *device = 0; return contexts[top] ? OK : INVALID_CONTEXT; }
int cuStreamGetCtx(void *stream, void **context) { *context = &cuInit; return OK; }
int cuGetErrorName(int error, const char **name) {
    *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
    return OK;
}
int cuGetErrorString(int error, const char **words) { return cuGetErrorName(error, words); }

/* Memory. The page before an allocation holds its length. */

int cuMemGetInfo(size_t *free, size_t *total) {
    *free = *total = setting("MOCK_MEMORY", 80L << 30);
    return OK;
}
int cuMemAlloc(char **address, size_t size) {
    if (!contexts[top]) return INVALID_CONTEXT;
    if (!size) return INVALID_VALUE;
    if (size > setting("MOCK_MEMORY", 80L << 30)) return OUT_OF_MEMORY;
    size = (size + 15) / 16 * 16;
    size_t length = ((size + PAGE - 1) / PAGE + 2) * PAGE;
    char *pages = mmap(0, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *(size_t *)pages = length;
    mprotect(pages + length - PAGE, PAGE, PROT_NONE);
    *address = memset(pages + length - PAGE - size, 0xA5, size);
    return OK;
}
int cuMemFree(uintptr_t address) {
    size_t *pages = (size_t *)((address / PAGE - 1) * PAGE);
    return munmap(pages, *pages);
}
int cuMemcpyHtoD(void *target, void *source, size_t size) {
    if (!contexts[top]) return INVALID_CONTEXT;
    memcpy(target, source, size);
    return OK;
}
int cuMemcpyDtoH(void *to, void *from, size_t size) { return cuMemcpyHtoD(to, from, size); }

/* Kernels, which emulated.py compiles for this CPU and registers by name */

typedef struct { char *name; void (*run)(void **); int has_barriers; } Kernel;
static Kernel kernels[MOST_KERNELS], *running;
static int n_kernels, thread, threads, block, blocks, finished;
static void **arguments, *scheduler, *paused[MOST_THREADS];
static char stacks[MOST_THREADS][STACK] __attribute__((aligned(16)));

void mock_register(char *name, void *run, int has_barriers) {
    kernels[n_kernels++] = (Kernel){strdup(name), run, has_barriers};
}
int cuLibraryLoadData(void **library) {
    *library = malloc(1);
    return setting("MOCK_LOAD_ERROR", OK);
}
int cuLibraryGetKernel(Kernel **kernel, void *library, char *name) {
    for (*kernel = kernels + n_kernels; (*kernel)-- > kernels;)
        if (!strcmp(name, (*kernel)->name)) return OK;
    return NOT_FOUND;
}
int cuKernelGetFunction(void **function, void *kernel) { *function = kernel; return OK; }
int cuKernelGetAttribute(int *value) { *value = 0; return OK; }

int mock_tid(void) { return thread; }
int mock_ntid(void) { return threads; }
int mock_ctaid(void) { return block; }
int mock_nctaid(void) { return blocks; }
int mock_other_axis(void) { return 0; }

/* swapcontext, without its system call */
void switch_stacks(void **from, void *to);
__asm__(".text\nswitch_stacks: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

void mock_barrier(void) { switch_stacks(&paused[thread], scheduler); }

static void run_thread(void) {
    running->run(arguments);
    finished++;
    mock_barrier();
}

/* A large prime steps through range(count) in a scattered order. */
static int scattered(long index, int count, int start) { return (index * 1000003 + start) % count; }

static void run_block(void) {
    for (int i = 0; i < threads && running->has_barriers; i++) {
        void **frame = paused[i] = (void **)(stacks[i] + STACK) - 8;
        frame[6] = run_thread; /* the return address, above six registers */
    }
    for (finished = 0; !finished;) {
        for (int i = 0, start = rand(); i < threads; i++) {
            thread = scattered(i, threads, start);
            if (running->has_barriers) switch_stacks(&scheduler, paused[thread]);
            else running->run(arguments), finished++;
        }
    }
    if (finished < threads) {
        fprintf(stderr, "Only some threads reached a barrier in %s\n", running->name);
        abort();
    }
}

int cuLaunchKernelEx(unsigned *sizes, Kernel *kernel, void **given) {
    if (!contexts[top]) return INVALID_CONTEXT;
    running = kernel, arguments = given, blocks = sizes[0], threads = sizes[3];
    if (blocks <= 0 || threads <= 0 || threads > MOST_THREADS) return INVALID_VALUE;
    for (int i = 0, start = rand(); i < blocks; i++) {
        block = scattered(i, blocks, start);
        run_block();
    }
    return OK;
}

/* The bindings find every function through this one. Those not above do nothing. */

static int do_nothing(void) { return OK; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: (void *)do_nothing;
    if (found) *found = OK;
    return OK;
}
