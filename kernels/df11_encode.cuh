// DF11 encoding. The host makes the code book from the histogram. Then each piece of 2048 values
// counts its bits, a scan places the pieces, and each packs its own.

constexpr u32 PIECE_VALUES = 8 * THREADS;
constexpr u32 BLOCK_BITS = BLOCK_CHUNKS * CHUNK_BITS;

// A code book is one of these for each exponent, and the end mark.
struct __align__(8) Code { u32 bits, length; };
constexpr u32 END_MARK = 256;

INLINE u32 exponent_of(const Words4& values, u32 i) { return half_of(values, i) >> 7 & 255; }

// Also splits off the raw bytes. `counts` starts as zeros.
KERNEL(THREADS) df11_histogram(const Words4* __restrict__ input, u64 count, Words2* __restrict__ sign_mantissa,
                               u64* counts) {
    // A few exponents are most of any weight, so lanes keep separate counters, in separate banks.
    __shared__ u32 lanes[256][WARP];
    for (u32 at = threadIdx.x; at < 256 * WARP; at += THREADS) lanes[at / WARP][at % WARP] = 0;
    __syncthreads();
    for (u64 vector = thread_index(); 8 * vector < count; vector += (u64)gridDim.x * THREADS) {
        Words4 values = input[vector];
        Words2 raw = {};
        EACH_OF_EIGHT(i) {
            u32 value = half_of(values, i);
            raw.word[i / 4] |= ((value >> 8 & 0x80) | (value & 0x7f)) << (8 * (i % 4));
            if (8 * vector + i < count) atomicAdd(&lanes[exponent_of(values, i)][threadIdx.x % WARP], 1u);
        }
        sign_mantissa[vector] = raw;
    }
    __syncthreads();
    u64 sum = 0;
    for (u32 lane = 0; lane < WARP; lane++) sum += lanes[threadIdx.x][(lane + threadIdx.x) % WARP];
    if (sum > 0) atomicAdd(counts + threadIdx.x, sum);
}

// Loads the codes of this thread's values, with no bits past the end, and returns their length.
INLINE u32 load_codes_of(const Words4* input, u64 count, const Code* book, Code (&codes)[8]) {
    u64 vector = thread_index();
    Words4 values = {};
    if (8 * vector < count) values = input[vector];
    u32 bits = 0;
    EACH_OF_EIGHT(i) {
        codes[i] = 8 * vector + i < count ? book[exponent_of(values, i)] : Code{0, 0};
        bits += codes[i].length;
    }
    return bits;
}

KERNEL(THREADS) df11_measure(const Words4* __restrict__ input, u64 count, const Code* __restrict__ book,
                             u32* __restrict__ piece_bits) {
    __shared__ u32 warp_sums[THREADS / WARP];
    Code codes[8];
    u32 total;
    sum_before(load_codes_of(input, count, book, codes), warp_sums, total);
    if (threadIdx.x == 0) piece_bits[blockIdx.x] = total;
}

// One block of threads, each of which takes a run of pieces.
KERNEL(THREADS) df11_scan(const u32* __restrict__ piece_bits, u64 pieces, u64* __restrict__ piece_starts) {
    __shared__ u64 warp_sums[THREADS / WARP];
    u64 run = (pieces + THREADS - 1) / THREADS, first = threadIdx.x * run, end = lesser(first + run, pieces);
    u64 own = 0, total;
    for (u64 piece = first; piece < end; piece++) own += piece_bits[piece];
    u64 start = sum_before(own, warp_sums, total);
    for (u64 piece = first; piece < end; piece++) {
        piece_starts[piece] = start;
        start += piece_bits[piece];
    }
}

// Sets 1 to 32 bits from `bit` on, in words whose bytes are a stream, most significant bit first.
INLINE void put_bits(u32* words, u64 bit, Code code) {
    u64 placed = (u64)code.bits << (64 - code.length - bit % 32);
    if (placed >> 32 != 0) atomicOr(words + bit / 32, swap_bytes(placed >> 32));
    if ((u32)placed != 0) atomicOr(words + bit / 32 + 1, swap_bytes(placed));
}

// `stream`, `gaps` and `positions` start as zeros.
KERNEL(THREADS) df11_pack(const Words4* __restrict__ input, u64 count, const Code* __restrict__ book,
                          const u64* __restrict__ piece_starts, u32* stream, u32* gaps, u32* positions) {
    __shared__ u32 warp_sums[THREADS / WARP];
    __shared__ u32 words[PIECE_VALUES + 1];
    for (u32 at = threadIdx.x; at <= PIECE_VALUES; at += THREADS) words[at] = 0;
    Code codes[8];
    u32 total, before = sum_before(load_codes_of(input, count, book, codes), warp_sums, total);
    u64 start = piece_starts[blockIdx.x], origin = start / 32 * 32, bit = start + before;
    EACH_OF_EIGHT(i) {
        if (codes[i].length == 0) continue;
        put_bits(words, bit - origin, codes[i]);
        // The code that reaches a new chunk or block records where the next one starts.
        u64 next = bit + codes[i].length, following = 8 * thread_index() + i + 1;
        bool has_next = following < count || next % 8 != 0;
        if (has_next && next / CHUNK_BITS != bit / CHUNK_BITS) {
            put_bits(gaps, next / CHUNK_BITS * 5, {(u32)(next % CHUNK_BITS), 5});
            if (next / BLOCK_BITS != bit / BLOCK_BITS) positions[next / BLOCK_BITS] = following;
        }
        if (following == count) {
            positions[(has_next ? next : bit) / BLOCK_BITS + 1] = count;
            // The end mark only fills the last byte.
            u32 room = -next % 8;
            Code mark = book[END_MARK];
            if (room > 0) put_bits(words, next - origin, {(u32)((u64)mark.bits << room >> mark.length), room});
        }
        bit = next;
    }
    __syncthreads();
    // The first and the last word may be shared with another piece.
    u32 last = (start - origin + total - 1) / 32;
    for (u32 at = threadIdx.x; at <= last; at += THREADS) {
        if (at == 0 || at == last) {
            atomicOr(stream + origin / 32 + at, words[at]);
        } else {
            stream[origin / 32 + at] = words[at];
        }
    }
}
