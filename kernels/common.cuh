// Integer types, vectors, and what threads do together. No CUDA header is needed.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INLINE static __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (u32 i = 0; i < (count); i++)

constexpr u32 THREADS = 256;
// The consecutive values that one thread takes. Fewer would leave the GPU computing addresses.
constexpr u32 RUN = 16;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

struct __align__(8) Words2 { u32 word[2]; };
struct __align__(16) Words4 { u32 word[4]; };

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }

INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u32 swap_bytes(u32 word) { return __byte_perm(word, 0, 0x0123); }
INLINE u32 half_of(const Words4& words, u32 i) { return words.word[i / 2] >> (16 * (i % 2)) & 0xffff; }

// Makes a word of byte number BYTE of each argument.
template <u32 BYTE> INLINE u32 gather_bytes(u32 a, u32 b, u32 c, u32 d) {
    const u32 PAIR = 0x40 + 0x11 * BYTE;
    return __byte_perm(__byte_perm(a, b, PAIR), __byte_perm(c, d, PAIR), 0x5410);
}

// The sum of `own` over this lane and those before it.
template <class T> INLINE T sum_in_warp(T own) {
    _Pragma("unroll") for (u32 step = 1; step < WARP; step *= 2) {
        T other = __shfl_up_sync(ALL_LANES, own, step);
        if (threadIdx.x % WARP >= step) own += other;
    }
    return own;
}

// The sum of `own` over the threads before this one, and in `total` over the block. Every thread of
// the block must call it, and pass a barrier before `warp_sums` is used again.
template <class T, u32 WARPS> INLINE T sum_before(T own, T (&warp_sums)[WARPS], T& total) {
    u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    T sum = sum_in_warp(own);
    if (lane == WARP - 1) warp_sums[warp] = sum;
    __syncthreads();
    T of_warp = lane < WARPS ? warp_sums[lane] : 0, up_to_warp = sum_in_warp(of_warp);
    total = __shfl_sync(ALL_LANES, up_to_warp, WARPS - 1);
    return __shfl_sync(ALL_LANES, up_to_warp - of_warp, warp) + sum - own;
}
