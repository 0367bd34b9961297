// Stands in for CUDA so that a C++ compiler can build the kernels. No kernel shares memory between
// threads or waits for another, so running the threads one after another gives the same result.

#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__

struct Dimension {
    unsigned x;
};
static thread_local Dimension blockIdx, blockDim, threadIdx;

template <typename To, typename From>
static To reinterpreted(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
static unsigned __float_as_uint(float value) { return reinterpreted<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return reinterpreted<float>(bits); }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
static float host_rsqrtf(float value) { return 1 / sqrtf(value); }
#define rsqrtf host_rsqrtf

template <typename Arguments>
static void run_grid(void (*kernel)(Arguments), const Arguments& arguments, unsigned blocks, unsigned threads) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(arguments);
}

#define HOST_ENTRY(name)                                                                          \
    extern "C" void run_##name(const Arguments* arguments, unsigned blocks, unsigned threads) { \
        run_grid(name, *arguments, blocks, threads);                                              \
    }
