// How two tensors differ: exactly, and as values.

struct Mismatches {
    u64 count;
    // The complement of the first offset, so that all of this starts as zeros.
    u64 not_first;
};

KERNEL(THREADS) compare_bytes(const Words4* __restrict__ found, const Words4* __restrict__ original, u64 bytes,
                              Mismatches* mismatches) {
    u64 vector = thread_index();
    if (16 * vector >= bytes) return;
    Words4 a = found[vector], b = original[vector];
    u32 any = 0;
    EACH(i, 4) any |= a.word[i] ^= b.word[i];
    if (any == 0) return;
    u32 differing = 0;
    EACH(i, 16) {
        if ((a.word[i / 4] >> (8 * (i % 4)) & 0xff) != 0 && 16 * vector + i < bytes) differing |= 1 << i;
    }
    if (differing == 0) return;
    atomicAdd(&mismatches->count, (u64)__popc(differing));
    atomicMax(&mismatches->not_first, ~(16 * vector + __ffs(differing) - 1));
}

// crates/codec/src/compare.rs says what these mean.
struct Limit {
    float step, floor;
    u32 clips;
};

struct Tally {
    double squared_error, squared_original;
    u32 largest_error;
    u16 saturated, strays;
};

constexpr u32 TALLY_VALUES = 2048;
// The values that a lane loads before it judges any.
constexpr u32 COLUMN = 8;

INLINE void merge(Tally& tally, const Tally& other) {
    tally.squared_error += other.squared_error;
    tally.squared_original += other.squared_original;
    tally.largest_error = greater(tally.largest_error, other.largest_error);
    tally.saturated += other.saturated;
    tally.strays += other.strays;
}

// Without ceilings, a value is its own.
INLINE Tally judge(float found, float original, bool has_ceiling, float given_ceiling, const Limit& limit) {
    const float ROUNDING = 1.0f / 128.0f;
    bool is_same = found == original || (is_nan(found) && is_nan(original));
    float distance = fabsf(found - original), size = fabsf(original);
    float error = is_same ? 0.0f : is_nan(distance) ? float_of(INFINITE) : distance;
    float ceiling = has_ceiling ? fabsf(given_ceiling) : size, slack = has_ceiling ? 2.0f * ROUNDING : 0.0f;
    bool is_clipped = limit.clips && size > ceiling * (1.0f + ROUNDING);
    float clipped = is_clipped && size <= 2.0f * ceiling ? size - ceiling : 0.0f;
    bool is_within = is_same || error <= limit.step * ceiling + clipped + slack * size + limit.floor;
    double counted = size_bits(original) < INFINITE ? original : 0.0f;
    return {(double)error * error, counted * counted, bits_of(error), is_clipped, !is_within};
}

// A warp makes one tally. Its lanes take every 32nd value and are then added in turn, which is the
// CPU's order: so the sums are equal to the last bit.
KERNEL(THREADS) compare_values(const void* __restrict__ found, u32 found_type, const void* __restrict__ original,
                               u32 original_type, const float* __restrict__ ceilings, Limit limit, u64 count,
                               Tally* __restrict__ tallies) {
    __shared__ Tally lanes[THREADS];
    u64 tile = thread_index() / WARP, first = lesser(tile * TALLY_VALUES, count);
    u32 lane = threadIdx.x % WARP, values = lesser(count - first, (u64)TALLY_VALUES), whole = values / WARP * WARP;
    auto judge_at = [&](u64 at) {
        float ceiling = ceilings ? ceilings[at] : 0.0f;
        return judge(load_one(found, found_type, at), load_one(original, original_type, at), ceilings, ceiling, limit);
    };
    Tally tally = {};
    u32 at = lane;
    for (; at + (COLUMN - 1) * WARP < whole; at += COLUMN * WARP) {
        float founds[COLUMN], originals[COLUMN], givens[COLUMN] = {};
        load_column(found, found_type, first + at, founds);
        load_column(original, original_type, first + at, originals);
        if (ceilings) load_column(ceilings, F32, first + at, givens);
        EACH(i, COLUMN) merge(tally, judge(founds[i], originals[i], ceilings, givens[i], limit));
    }
    _Pragma("unroll 1") for (; at < whole; at += WARP) merge(tally, judge_at(first + at));
    lanes[threadIdx.x] = tally;
    __syncthreads();
    if (lane != 0 || values == 0) return;
    _Pragma("unroll 1") for (u32 other = 1; other < WARP; other++) merge(tally, lanes[threadIdx.x + other]);
    _Pragma("unroll 1") for (at = whole; at < values; at++) merge(tally, judge_at(first + at));
    tallies[tile] = tally;
}
