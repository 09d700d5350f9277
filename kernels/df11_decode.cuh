// DF11 decoding. A thread owns the codes that start in its 64 bits of the stream. It counts them,
// learns from a scan where they go, and decodes them into shared memory. The block then joins
// exponents and raw bytes, in whole vectors.

constexpr u32 CHUNK_BITS = 64;
constexpr u32 BLOCK_CHUNKS = 512;
constexpr u32 FIRST_POINTER = 240;

// The tables are indexed by the next bits of the stream, and describe the whole codes in them.
constexpr u32 TABLE_BITS = 11;

struct Tables {
    // For counting: bit k says that a code starts k bits on, and the bits above those give the codes' length.
    u16 starts[1 << TABLE_BITS];
    // For decoding: up to three exponents, then in the top byte their number and their length.
    u32 exponents[1 << TABLE_BITS];
};

INLINE u32 exponents_entry(u32 exponents, u32 count, u32 bits) { return exponents | count << 24 | bits << 26; }

struct Luts {
    const u8* __restrict__ cells;
    u32 rows;
};

struct Decoded {
    u32 exponent, bits;
};

// The one code at the top of `window`. Whatever the cells hold, it stays inside them and advances.
INLINE Decoded one_code(Luts luts, u32 window) {
    u32 cell = luts.cells[window >> 24], lengths = luts.rows - 1;
    _Pragma("unroll 1") for (int shift = 16; shift >= 0 && cell >= FIRST_POINTER; shift -= 8) {
        cell = luts.cells[lesser(256 - cell, lengths) * 256 + (window >> shift & 255)];
    }
    return {cell, lesser(greater((u32)luts.cells[lengths * 256 + cell], 1u), 32u)};
}

// An entry is zero where the first code is longer than the index.
INLINE void build(Tables& tables, Luts luts) {
    for (u32 index = threadIdx.x; index < 1 << TABLE_BITS; index += BLOCK_CHUNKS) {
        u32 starts = 0, exponents = 0, entry = 0, bits = 0;
        for (u32 count = 0;; count++) {
            // Unknown bits are ones: the end mark ends in a zero, and its cells hold a wrong answer.
            Decoded code = one_code(luts, ~(~index << (32 - TABLE_BITS) << bits));
            if (bits + code.bits > TABLE_BITS) break;
            starts |= 1 << bits;
            bits += code.bits;
            if (count < 3) {
                exponents |= code.exponent << (8 * count);
                entry = exponents_entry(exponents, count + 1, bits);
            }
        }
        tables.starts[index] = starts | bits << TABLE_BITS;
        tables.exponents[index] = entry;
    }
    __syncthreads();
}

// What is left of a thread's bits and of the 32 after them, from the top of `first` on.
struct Window {
    u32 first, second, third;

    __device__ u32 index() const { return first >> (32 - TABLE_BITS); }
    __device__ void skip(u32 bits) {
        first = __funnelshift_lc(second, first, bits);
        second = __funnelshift_lc(third, second, bits);
        third = __funnelshift_lc(0, third, bits);
    }
};

// The number of codes that start in the next `bits`.
INLINE u32 count_codes(const Tables& tables, Luts luts, Window window, u32 bits) {
    for (u32 count = 0;;) {
        u32 entry = tables.starts[window.index()];
        if (entry == 0) entry = 1 | one_code(luts, window.first).bits << TABLE_BITS;
        u32 starts = entry % (1 << TABLE_BITS), length = entry >> TABLE_BITS;
        if (length >= bits) return count + __popc(starts & ~__funnelshift_lc(0, ~0u, bits));
        count += __popc(starts);
        bits -= length;
        window.skip(length);
    }
}

// Decodes into `exponents[at]` and on, up to `end`.
INLINE void decode_codes(const Tables& tables, Luts luts, Window window, u8* exponents, u32 at, u32 end) {
    while (at < end) {
        u32 entry = tables.exponents[window.index()];
        if (entry == 0) {
            Decoded code = one_code(luts, window.first);
            entry = exponents_entry(code.exponent, 1, code.bits);
        }
        // What an entry lacks is written again in the next round.
        exponents[at] = entry;
        if (at + 1 < end) exponents[at + 1] = entry >> 8;
        if (at + 2 < end) exponents[at + 2] = entry >> 16;
        at += entry >> 24 & 3;
        window.skip(entry >> 26);
    }
}

// Makes four BF16 values of four exponents and four raw bytes.
INLINE Words2 join(u32 exponents, u32 raw) {
    u32 high = (raw & 0x80808080) | (exponents >> 1 & 0x7f7f7f7f);
    u32 low = (exponents << 7 & 0x80808080) | (raw & 0x7f7f7f7f);
    return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

// `stream` holds whole blocks and a chunk more, `gaps` a byte more. Dynamic shared memory holds the
// fullest block's exponents and 16 bytes more. A block of threads takes many blocks of the stream,
// so that its tables are built once.
KERNEL(BLOCK_CHUNKS) df11_decode(const u8* __restrict__ lut_cells, u32 lut_rows, const u32* __restrict__ stream,
                                 const u8* __restrict__ gaps, const u32* __restrict__ positions, u32 blocks,
                                 const u8* __restrict__ sign_mantissa, u16* __restrict__ out) {
    __shared__ Tables tables;
    __shared__ u32 warp_sums[BLOCK_CHUNKS / WARP];
    extern __shared__ __align__(16) u8 exponents[];
    Luts luts = {lut_cells, lut_rows};
    build(tables, luts);
    for (u32 block = blockIdx.x; block < blocks; block += gridDim.x) {
        u32 index = block * BLOCK_CHUNKS + threadIdx.x, gap_bit = 5 * index;
        Words2 own = ((const Words2*)stream)[index];
        Window window = {swap_bytes(own.word[0]), swap_bytes(own.word[1]), swap_bytes(stream[2 * index + 2])};
        u32 gap = (gaps[gap_bit / 8] << 8 | gaps[gap_bit / 8 + 1]) >> (11 - gap_bit % 8) & 31;
        // Shared memory starts at a whole vector of the output.
        u32 origin = positions[block] & ~7u, begin = positions[block] - origin, end = positions[block + 1] - origin;
        const u8* raw = sign_mantissa + origin;
        if (32 * threadIdx.x < end) prefetch(raw + 32 * threadIdx.x);

        window.skip(gap);
        u32 total, count = count_codes(tables, luts, window, CHUNK_BITS - gap);
        // Its barrier also keeps these stores from overtaking the loads of the block before.
        u32 at = begin + sum_before(count, warp_sums, total);
        decode_codes(tables, luts, window, exponents, at, lesser(at + count, end));
        __syncthreads();

        _Pragma("unroll 1") for (u32 from = 8 * threadIdx.x; from < end; from += 8 * BLOCK_CHUNKS) {
            if (from >= begin && from + 8 <= end) {
                Words2 decoded = *(const Words2*)(exponents + from), stored = *(const Words2*)(raw + from);
                Words2 first = join(decoded.word[0], stored.word[0]), second = join(decoded.word[1], stored.word[1]);
                *(Words4*)(out + origin + from) = {first.word[0], first.word[1], second.word[0], second.word[1]};
            } else {
                _Pragma("unroll 1") for (u32 i = greater(from, begin); i < lesser(from + 8, end); i++) {
                    out[origin + i] = join(exponents[i], raw[i]).word[0];
                }
            }
        }
    }
}
