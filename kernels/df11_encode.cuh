// DF11 encoding. The host makes the code book from the histogram. Then each piece of 4096 values
// counts its bits, a scan places the pieces, and each packs its own.

constexpr u32 PIECE_VALUES = RUN * THREADS;
constexpr u32 BLOCK_BITS = BLOCK_CHUNKS * CHUNK_BITS;
constexpr u32 GAP_BITS = 5;
constexpr u32 WIDE_THREADS = 512;

// A code book is one of these for each exponent, and the end mark.
struct __align__(8) Code { u32 bits, length; };
constexpr u32 END_MARK = 256;

// A thread's run of BF16 values.
struct __align__(16) Halves {
    u32 pair[RUN / 2];

    __device__ u32 exponent(u32 i) const { return pair[i / 2] >> (7 + 16 * (i % 2)) & 255; }
};

// Also splits off the raw bytes. `counts` starts as zeros.
KERNEL(WIDE_THREADS) df11_histogram(const Halves* __restrict__ input, u64 count, Words4* __restrict__ sign_mantissa,
                                    u64* counts) {
    // A few exponents are most of any weight, so lanes keep separate counters, in separate banks.
    __shared__ u32 lanes[256][WARP];
    for (u32 at = threadIdx.x; at < 256 * WARP; at += WIDE_THREADS) lanes[at / WARP][at % WARP] = 0;
    __syncthreads();
    for (u64 run = thread_index(); RUN * run < count; run += (u64)gridDim.x * WIDE_THREADS) {
        Halves values = input[run];
        Words4 raw;
        EACH(i, 4) {
            u32 first = values.pair[2 * i], second = values.pair[2 * i + 1];
            raw.word[i] = (__byte_perm(first, second, 0x7531) & 0x80808080) | (__byte_perm(first, second, 0x6420) & 0x7f7f7f7f);
        }
        sign_mantissa[run] = raw;
        EACH(i, RUN) atomicAdd(&lanes[values.exponent(i)][threadIdx.x % WARP], 1u);
    }
    __syncthreads();
    if (threadIdx.x >= 256) return;
    // The zeros that fill the last run were counted too.
    u64 sum = thread_index() == 0 ? -(-count % RUN) : 0;
    for (u32 lane = 0; lane < WARP; lane++) sum += lanes[threadIdx.x][(lane + threadIdx.x) % WARP];
    if (sum != 0) atomicAdd(counts + threadIdx.x, sum);
}

INLINE Code code_at(const Halves* input, const Code* book, u64 value) { return book[((const u16*)input)[value] >> 7 & 255]; }

// The codes of a run, end to end. `bits` and `ends` hold only the last 64 bits.
struct Gathered {
    u32 length;
    // `ends` has a one under the last bit of each code.
    u64 bits, ends;
};

// Of a run that the end cuts short, only the length is gathered.
INLINE Gathered gather(const Halves* input, u64 count, const Code* book) {
    u64 first = RUN * thread_index();
    Gathered run = {};
    if (first + RUN > count) {
        _Pragma("unroll 1") for (u64 value = first; value < count; value++) run.length += code_at(input, book, value).length;
        return run;
    }
    Halves values = input[thread_index()];
    EACH(i, RUN) {
        Code code = book[values.exponent(i)];
        run = {run.length + code.length, run.bits << code.length | code.bits, run.ends << code.length | 1};
    }
    return run;
}

KERNEL(THREADS) df11_measure(const Halves* __restrict__ input, u64 count, const Code* __restrict__ book,
                             u32* __restrict__ piece_bits) {
    __shared__ u32 warp_sums[THREADS / WARP];
    u32 total;
    sum_before(gather(input, count, book).length, warp_sums, total);
    if (threadIdx.x == 0) piece_bits[blockIdx.x] = total;
}

// One block of threads, each of which takes some consecutive pieces.
KERNEL(WIDE_THREADS) df11_scan(const u32* __restrict__ piece_bits, u64 pieces, u64* __restrict__ piece_starts) {
    __shared__ u64 warp_sums[WIDE_THREADS / WARP];
    u64 each = (pieces + WIDE_THREADS - 1) / WIDE_THREADS, first = threadIdx.x * each, end = lesser(first + each, pieces);
    u64 own = 0, total;
    for (u64 piece = first; piece < end; piece++) own += piece_bits[piece];
    u64 start = sum_before(own, warp_sums, total);
    for (u64 piece = first; piece < end; piece++) {
        piece_starts[piece] = start;
        start += piece_bits[piece];
    }
}

// A piece's share of a stream of bits, in shared memory. The most significant bit comes first.
struct Bits {
    u32* words;
    // The bit of the whole stream at which `words` begins.
    u64 origin;

    // Sets 1 to 64 bits from `bit` on.
    __device__ void put(u64 bit, u64 bits, u32 length) const {
        u32 at = bit - origin;
        u64 top = bits << (64 - length);
        u32 parts[3] = {(u32)(top >> 32) >> at % 32, (u32)(top >> at % 32), __funnelshift_r(0, top, at)};
        EACH(i, 3) if (parts[i] != 0) atomicOr(words + at / 32 + i, parts[i]);
    }

    // Adds the bits before `end` to `stream`. The first and the last word may be shared with another piece.
    __device__ void write(u32* stream, u64 end) const {
        u32 count = (end - origin + 31) / 32;
        _Pragma("unroll 1") for (u32 at = threadIdx.x; at < count; at += THREADS) {
            if (at > 0 && at + 1 < count) {
                stream[origin / 32 + at] = swap_bytes(words[at]);
            } else if (words[at] != 0) {
                atomicOr(stream + origin / 32 + at, swap_bytes(words[at]));
            }
        }
    }
};

// Packs a run from `bit` on, code by code. It is for the rare run that is long, reaches a new block, or is the last.
INLINE void pack_slowly(const Halves* input, u64 count, const Code* book, u64 bit, Bits stream, Bits gaps, u32* positions) {
    u64 first = RUN * thread_index();
    _Pragma("unroll 1") for (u64 value = first; value < lesser(first + RUN, count); value++) {
        Code code = code_at(input, book, value);
        stream.put(bit, code.bits, code.length);
        // The code that reaches a new chunk or block records where the next one starts.
        u64 next = bit + code.length;
        bool has_next = value + 1 < count || next % 8 != 0;
        if (has_next && next / CHUNK_BITS != bit / CHUNK_BITS) {
            gaps.put(next / CHUNK_BITS * GAP_BITS, next % CHUNK_BITS, GAP_BITS);
            if (next / BLOCK_BITS != bit / BLOCK_BITS) positions[next / BLOCK_BITS] = value + 1;
        }
        if (value + 1 == count) {
            positions[(has_next ? next : bit) / BLOCK_BITS + 1] = count;
            // The end mark only fills the last byte.
            u32 room = -next % 8;
            Code mark = book[END_MARK];
            if (room > 0) stream.put(next, (u64)mark.bits << room >> mark.length, room);
        }
        bit = next;
    }
}

// The outputs start as zeros.
KERNEL(THREADS) df11_pack(const Halves* __restrict__ input, u64 count, const Code* __restrict__ book,
                          const u64* __restrict__ piece_starts, u32* all_stream, u32* all_gaps, u32* positions) {
    // A code has at most 32 bits, so a piece reaches at most half as many chunks as it has values.
    const u32 STREAM_WORDS = PIECE_VALUES + 4, GAP_WORDS = PIECE_VALUES / 2 * GAP_BITS / 32 + 4;
    __shared__ Words4 room[(STREAM_WORDS + GAP_WORDS) / 4];
    __shared__ u32 warp_sums[THREADS / WARP];
    for (u32 at = threadIdx.x; at < sizeof room / sizeof *room; at += THREADS) room[at] = {};
    u64 start = piece_starts[blockIdx.x];
    Bits stream = {(u32*)room, start / 32 * 32};
    Bits gaps = {(u32*)room + STREAM_WORDS, (start / CHUNK_BITS + 1) * GAP_BITS / 32 * 32};

    Gathered run = gather(input, count, book);
    u32 total;
    u64 bit = start + sum_before(run.length, warp_sums, total), next = bit + run.length;
    if (run.length > CHUNK_BITS || next / BLOCK_BITS != bit / BLOCK_BITS || RUN * (thread_index() + 1) >= count) {
        pack_slowly(input, count, book, bit, stream, gaps, positions);
    } else {
        stream.put(bit, run.bits, run.length);
        u32 beyond = next % CHUNK_BITS;
        if (beyond < run.length) gaps.put(next / CHUNK_BITS * GAP_BITS, __clzll(run.ends << (63 - beyond)), GAP_BITS);
    }
    __syncthreads();
    stream.write(all_stream, start + total);
    gaps.write(all_gaps, ((start + total) / CHUNK_BITS + 1) * GAP_BITS);
}
