// Integer types, vectors, and what threads do together. No CUDA header is needed.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INLINE static __device__ __forceinline__
#define EACH_OF_EIGHT(i) _Pragma("unroll") for (u32 i = 0; i < 8; i++)
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) u8 name[]
#endif

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

struct __align__(8) Words2 { u32 word[2]; };
struct __align__(16) Words4 { u32 word[4]; };

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }

INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u32 swap_bytes(u32 word) { return __byte_perm(word, 0, 0x0123); }
INLINE u32 byte_of(const Words2& words, u32 i) { return words.word[i / 4] >> (8 * (i % 4)) & 0xff; }
INLINE u32 half_of(const Words4& words, u32 i) { return words.word[i / 2] >> (16 * (i % 2)) & 0xffff; }

// The sum of `own` over the threads before this one, and in `total` over the block.
// Every thread of the block must call it.
template <class T> INLINE T sum_before(T own, T* warp_sums, T& total) {
    u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    T sum = own;
    for (u32 step = 1; step < WARP; step *= 2) {
        T other = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += other;
    }
    if (lane == WARP - 1) warp_sums[warp] = sum;
    __syncthreads();
    total = 0;
    for (u32 other = 0; other < blockDim.x / WARP; other++) {
        if (other == warp) sum += total;
        total += warp_sums[other];
    }
    __syncthreads();
    return sum - own;
}
