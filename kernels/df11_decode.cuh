// DF11 decoding. A thread owns the codes that start in its 64 bits of the stream. It counts them,
// learns from a scan where they go, and decodes them into shared memory. The block then joins
// exponents and raw bytes, in whole vectors.

constexpr u32 CHUNK_BITS = 64;
constexpr u32 BLOCK_CHUNKS = 512;
constexpr u32 FIRST_POINTER = 240;
constexpr u32 LUT_ROWS = 18;

// An entry of the table holds up to three exponents, then in its top byte their number and bits.
constexpr u32 TABLE_BITS = 11;

INLINE u32 entry_of(u32 exponents, u32 count, u32 bits) { return exponents | count << 24 | bits << 26; }
INLINE u32 entry_count(u32 entry) { return entry >> 24 & 3; }
INLINE u32 entry_bits(u32 entry) { return entry >> 26; }

struct Book {
    u32 table[1 << TABLE_BITS];
    u8 rows[(LUT_ROWS - 1) * 256];
    u8 lengths[256];
};

// The one code at the top of `window`. Whatever the tables hold, it stays inside them and advances.
INLINE u32 one_code(const Book& book, u32 window) {
    u32 cell = book.rows[window >> 24];
    for (int shift = 16; shift >= 0 && cell >= FIRST_POINTER; shift -= 8) {
        cell = book.rows[(256 - cell) * 256 + (window >> shift & 255)];
    }
    return entry_of(cell, 1, lesser(greater((u32)book.lengths[cell], 1u), 32u));
}

INLINE void load_book(Book& book, const u8* luts, u32 lut_rows) {
    u32 row_bytes = (lut_rows - 1) * 256;
    for (u32 at = threadIdx.x; at < sizeof book.rows; at += BLOCK_CHUNKS) book.rows[at] = at < row_bytes ? luts[at] : 0;
    if (threadIdx.x < 256) book.lengths[threadIdx.x] = luts[row_bytes + threadIdx.x];
    __syncthreads();
    for (u32 index = threadIdx.x; index < 1 << TABLE_BITS; index += BLOCK_CHUNKS) {
        u32 exponents = 0, count = 0, bits = 0;
        for (; count < 3; count++) {
            // Unknown bits are ones: the end mark ends in a zero, and its cells hold a wrong answer.
            u32 code = one_code(book, ~(~index << (32 - TABLE_BITS) << bits));
            if (bits + entry_bits(code) > TABLE_BITS) break;
            exponents |= (code & 255) << (8 * count);
            bits += entry_bits(code);
        }
        book.table[index] = entry_of(exponents, count, bits);
    }
    __syncthreads();
}

// A thread's bits, and the 32 after them.
struct Chunk {
    u32 first, second, after;
};

// The next codes, all of which start inside the chunk.
INLINE u32 next_codes(const Book& book, const Chunk& chunk, u32 bit) {
    u32 window = bit < 32 ? __funnelshift_l(chunk.second, chunk.first, bit) : __funnelshift_l(chunk.after, chunk.second, bit);
    u32 entry = book.table[window >> (32 - TABLE_BITS)];
    return entry != 0 && bit + entry_bits(entry) <= CHUNK_BITS ? entry : one_code(book, window);
}

INLINE u32 join(u32 exponent, u32 raw) { return (raw & 0x80) << 8 | exponent << 7 | (raw & 0x7f); }

// `stream` holds whole blocks and a chunk more, `gaps` a byte more. Dynamic shared memory holds the
// fullest block's exponents and 16 bytes more. A block of threads takes many blocks of the stream,
// so that its table is built once.
KERNEL(BLOCK_CHUNKS) df11_decode(const u8* __restrict__ luts, u32 lut_rows, const u32* __restrict__ stream,
                                 const u8* __restrict__ gaps, const u32* __restrict__ positions, u64 blocks,
                                 const u8* __restrict__ sign_mantissa, u16* __restrict__ out) {
    __shared__ Book book;
    __shared__ u32 warp_sums[BLOCK_CHUNKS / WARP];
    DYNAMIC_SHARED(exponents);
    load_book(book, luts, lut_rows);
    for (u64 block = blockIdx.x; block < blocks; block += gridDim.x) {
        u64 index = block * BLOCK_CHUNKS + threadIdx.x, gap_bit = 5 * index;
        Words2 own = ((const Words2*)stream)[index];
        Chunk chunk = {swap_bytes(own.word[0]), swap_bytes(own.word[1]), swap_bytes(stream[2 * index + 2])};
        u32 gap = (gaps[gap_bit / 8] << 8 | gaps[gap_bit / 8 + 1]) >> (11 - gap_bit % 8) & 31;

        u32 count = 0, total;
        for (u32 bit = gap; bit < CHUNK_BITS;) {
            u32 entry = next_codes(book, chunk, bit);
            count += entry_count(entry);
            bit += entry_bits(entry);
        }

        // Shared memory starts at a whole vector of the output.
        u64 origin = positions[block] & ~7u;
        u32 begin = positions[block] - origin, end = positions[block + 1] - origin;
        // Its barriers also keep these stores from overtaking the loads of the block before.
        u32 at = begin + sum_before(count, warp_sums, total);
        for (u32 bit = gap; bit < CHUNK_BITS && at < end;) {
            u32 entry = next_codes(book, chunk, bit);
            exponents[at] = entry;
            if (entry_count(entry) > 1) exponents[at + 1] = entry >> 8;
            if (entry_count(entry) > 2) exponents[at + 2] = entry >> 16;
            at += entry_count(entry);
            bit += entry_bits(entry);
        }
        __syncthreads();

        for (u32 from = 8 * threadIdx.x; from < end; from += 8 * BLOCK_CHUNKS) {
            if (from >= begin && from + 8 <= end) {
                Words2 high = *(const Words2*)(exponents + from), raw = *(const Words2*)(sign_mantissa + origin + from);
                Words4 values = {};
                EACH_OF_EIGHT(i) values.word[i / 2] |= join(byte_of(high, i), byte_of(raw, i)) << (16 * (i % 2));
                *(Words4*)(out + origin + from) = values;
            } else {
                for (u32 i = greater(from, begin); i < lesser(from + 8, end); i++) {
                    out[origin + i] = join(exponents[i], sign_mantissa[origin + i]);
                }
            }
        }
    }
}
