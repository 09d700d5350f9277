// E4M3 with a float scale for each row, block or tensor: find the largest, choose scales, encode.

// Whose arithmetic to follow; crates/codec/src/scaled.rs describes each.
enum Rule : u32 { QUANTO, COMPRESSED_TENSORS, TRANSFORMERS, POWER_OF_TWO, COMFY };

// The values that a thread of `tile_largest` takes. It writes nothing, so its runs can be longer.
constexpr u32 LONG_RUN = 2 * RUN;
constexpr u64 NO_TILE = ~0ull;

struct Largest {
    u64 tile;
    u32 size;
};

// Neighbouring lanes in one tile pool what they found. The first of them keeps its tile, and the others get none.
INLINE Largest pool(Largest own) {
    _Pragma("unroll") for (u32 step = 1; step < WARP; step *= 2) {
        u32 other = __shfl_down_sync(ALL_LANES, own.size, step);
        if (__shfl_down_sync(ALL_LANES, own.tile, step) == own.tile) own.size = greater(own.size, other);
    }
    bool is_first = __shfl_up_sync(ALL_LANES, own.tile, 1) != own.tile || threadIdx.x % WARP == 0;
    return {is_first ? own.tile : NO_TILE, own.size};
}

// `largest` starts as zeros, and gets the bits of each tile's largest absolute value.
KERNEL(THREADS) tile_largest(const void* __restrict__ input, u32 type, Tiles tiles, u64 count, u32* largest) {
    __shared__ Largest of_warps[THREADS / WARP];
    auto report = [&](Largest found) {
        if (found.tile != NO_TILE) atomicMax(largest + found.tile, found.size);
    };
    u64 first = LONG_RUN * thread_index();
    Largest own = {NO_TILE, 0};
    if (first < count) {
        float values[LONG_RUN];
        load_run(input, type, thread_index(), values);
        Place place = locate(tiles, first);
        own = {place.tile, largest_size_bits(values)};
        if (place.left < LONG_RUN) {
            own.tile = NO_TILE;
            _Pragma("unroll 1") for (u64 at = first; at < lesser(first + LONG_RUN, count); at++) {
                report({locate(tiles, at).tile, size_bits(load_one(input, type, at))});
            }
        }
    }
    own = pool(own);
    // The warps' first lanes pool again, so that a large tile costs one atomic for each block.
    if (threadIdx.x % WARP == 0) {
        of_warps[threadIdx.x / WARP] = own;
    } else {
        report(own);
    }
    __syncthreads();
    if (threadIdx.x < WARP) report(pool(threadIdx.x < THREADS / WARP ? of_warps[threadIdx.x] : Largest{NO_TILE, 0}));
}

// `factors` gets what each tile's values are divided or multiplied by.
KERNEL(THREADS) tile_scales(const u32* __restrict__ largests, u32 type, u32 rule, u64 count,
                            float* __restrict__ scales, float* __restrict__ factors, u32* refusals) {
    u64 tile = thread_index();
    if (tile >= count) return;
    if (largests[tile] >= INFINITE) atomicOr(refusals, (u32)NOT_FINITE);
    float largest = float_of(largests[tile]), scale, factor;
    if (rule == QUANTO || rule == COMPRESSED_TENSORS) {
        scale = round_to(type, largest / E4M3_MAX);
        float epsilon = float_of((127 - (type == BF16 ? 7 : type == F16 ? 10 : 23)) << 23);
        if (rule == COMPRESSED_TENSORS && scale == 0.0f) scale = epsilon;
        factor = scale;
    } else if (rule == COMFY) {
        scale = largest / E4M3_MAX;
        if (type == F16) scale = 1.0f / lesser(1.0f / scale, 65504.0f);
        factor = round_to(type, 1.0f / scale);
    } else {
        factor = 1.0f / largest * E4M3_MAX;
        scale = 1.0f / factor;
        if (rule == POWER_OF_TWO) {
            scale = (float)exp2((double)ceilf((float)log2((double)scale)));
            factor = 1.0f / scale;
        }
    }
    bool is_usable = size_bits(factor) < INFINITE;
    scales[tile] = is_usable ? scale : 1.0f;
    factors[tile] = is_usable ? factor : 1.0f;
}

KERNEL(THREADS) encode_scaled(const void* __restrict__ input, u32 type, u32 rule, Tiles tiles, u64 count,
                              const float* __restrict__ factors, Words4* __restrict__ codes) {
    u64 run = thread_index();
    if (RUN * run >= count) return;
    Place place = locate(tiles, RUN * run);
    float values[RUN], factor = factors[place.tile];
    load_run(input, type, run, values);
    bool divides = rule == QUANTO || rule == COMPRESSED_TENSORS;
    if (place.left < RUN || (divides && !Divisor::suits(factor))) {
        change_slowly(values, [&](float value, u32 i) {
            float own = factors[locate(tiles, lesser(RUN * run + i, count - 1)).tile];
            // Zero over a scale of zero is stored as zero.
            return !divides ? value * own : value == 0.0f && own == 0.0f ? 0.0f : value / own;
        });
    } else if (divides) {
        Divisor divisor(factor);
        EACH(i, RUN) values[i] = divisor.divide(values[i]);
    } else {
        EACH(i, RUN) values[i] *= factor;
    }
    if (rule != TRANSFORMERS && rule != POWER_OF_TWO) {
        if (type == BF16) EACH(i, RUN) values[i] = round_to(BF16, values[i]);
        if (type == F16) EACH(i, RUN) values[i] = round_to(F16, values[i]);
    }
    codes[run] = encode_e4m3(values);
}
