// The kernels' own source, compiled for the host: CUDA's words, and a table of entry points.

#include <math.h>

#include <tuple>
#include <utility>

#include "device.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads)
#define __align__(bytes) alignas(bytes)
#define __shared__ static
#define DYNAMIC_SHARED(name) unsigned char* name = dynamic_shared
#define __syncthreads wait_for_block
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __clzll __builtin_clzll
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++) result |= (bytes >> (8 * (selector >> (4 * i) & 7)) & 255) << (8 * i);
    return result;
}

static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((uint64_t)high << 32 | low) << (shift & 31) >> 32;
}

template <class T> static T shuffle(T value, unsigned lane) {
    if constexpr (std::is_same_v<T, float>) {
        return __uint_as_float((unsigned)exchange(__float_as_uint(value), lane));
    } else {
        return exchange(value, lane);
    }
}

#define __shfl_up_sync(mask, value, step) shuffle(value, threadIdx.x % 32 - (step))
#define __shfl_down_sync(mask, value, step) shuffle(value, threadIdx.x % 32 + (step))
#define __shfl_xor_sync(mask, value, step) shuffle(value, threadIdx.x % 32 ^ (step))

template <class T> static void atomicAdd(T* target, T value) { *target += value; }
template <class T> static void atomicOr(T* target, T value) { *target |= value; }
template <class T> static void atomicMax(T* target, T value) { *target = value > *target ? value : *target; }

#include "kernels.cu"

#if __has_include("official.inc")
// dfloat11's kernel, which ptx_to_cpp.py translates for a test.
#include "official.inc"
#endif

template <class T> static T argument(const void* bytes) {
    T value;
    memcpy(&value, bytes, sizeof value);
    if constexpr (std::is_pointer_v<T>) {
        if (value && !is_device_pointer(value)) fault("an argument is not a pointer to device memory");
    }
    return value;
}

template <class... T, size_t... I>
static std::function<void()> bind_each(void (*kernel)(T...), void** arguments, std::index_sequence<I...>) {
    return [kernel, copied = std::tuple<T...>(argument<T>(arguments[I])...)] { kernel(std::get<I>(copied)...); };
}

template <class... T> static std::function<void()> bind_all(void (*kernel)(T...), void** arguments) {
    return bind_each(kernel, arguments, std::index_sequence_for<T...>());
}

#define ENTRY(name) {#name, [](void** arguments) { return bind_all(name, arguments); }}

const Kernel* find_kernel(const char* name) {
    static const Kernel kernels[] = {
        ENTRY(compare_bytes), ENTRY(compare_values), ENTRY(decode_scaled),
        ENTRY(tile_largest),  ENTRY(tile_scales),    ENTRY(encode_scaled),
        ENTRY(encode_mx),     ENTRY(encode_nvfp4),   ENTRY(encode_nf3_groups),
        ENTRY(df11_decode),   ENTRY(df11_histogram), ENTRY(df11_measure),
        ENTRY(df11_scan),     ENTRY(df11_pack),
#if __has_include("official.inc")
        ENTRY(decode),
#endif
    };
    for (const Kernel& kernel : kernels) {
        if (strcmp(kernel.name, name) == 0) return &kernel;
    }
    return nullptr;
}
