// E4M3 with a float scale for each row, block or tensor: find the largest, choose scales, encode.

// Whose arithmetic to follow; crates/codec/src/scaled.rs describes each.
enum Rule : u32 { QUANTO, COMPRESSED_TENSORS, TRANSFORMERS, POWER_OF_TWO, COMFY };

INLINE void raise_to(u32* largest, u32 size) {
    // A stale read costs only an atomic that was not needed.
    if (size > *(volatile u32*)largest) atomicMax(largest, size);
}

// `largest` starts as zeros, and gets the bits of each tile's largest absolute value.
KERNEL(THREADS) tile_largest(const void* __restrict__ input, u32 type, Tiles tiles, u64 count, u32* largest) {
    const u64 NO_TILE = ~0ull;
    u64 vector = thread_index(), tile = NO_TILE;
    u32 size = 0;
    if (8 * vector < count) {
        float values[8];
        load_eight(input, type, vector, values);
        Place place = locate(tiles, 8 * vector);
        if (place.left >= 8) {
            tile = place.tile;
            EACH_OF_EIGHT(i) size = greater(size, size_bits(values[i]));
        } else {
            EACH_OF_EIGHT(i) {
                if (8 * vector + i < count) raise_to(largest + tile_of(tiles, 8 * vector + i), size_bits(values[i]));
            }
        }
    }
    // Neighbours in one tile pool what they found, and the first of them reports it.
    for (u32 step = 1; step < WARP; step *= 2) {
        u32 other = __shfl_down_sync(ALL_LANES, size, step);
        if (__shfl_down_sync(ALL_LANES, tile, step) == tile) size = greater(size, other);
    }
    bool is_first = __shfl_up_sync(ALL_LANES, tile, 1) != tile || threadIdx.x % WARP == 0;
    if (is_first && tile != NO_TILE) raise_to(largest + tile, size);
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
                              const float* __restrict__ factors, Words2* __restrict__ codes) {
    u64 vector = thread_index();
    if (8 * vector >= count) return;
    float values[8], factor[8];
    load_eight(input, type, vector, values);
    Place place = locate(tiles, 8 * vector);
    if (place.left >= 8) {
        EACH_OF_EIGHT(i) factor[i] = factors[place.tile];
    } else {
        EACH_OF_EIGHT(i) factor[i] = factors[tile_of(tiles, lesser(8 * vector + i, count - 1))];
    }
    if (rule == QUANTO || rule == COMPRESSED_TENSORS) {
        // Zero over a scale of zero is stored as zero.
        EACH_OF_EIGHT(i) values[i] = values[i] == 0.0f && factor[i] == 0.0f ? 0.0f : values[i] / factor[i];
    } else {
        EACH_OF_EIGHT(i) values[i] *= factor[i];
    }
    if (rule != TRANSFORMERS && rule != POWER_OF_TWO) {
        EACH_OF_EIGHT(i) values[i] = round_to(type, values[i]);
    }
    Words2 bytes = {};
    EACH_OF_EIGHT(i) bytes.word[i / 4] |= encode_e4m3(values[i]) << (8 * (i % 4));
    codes[vector] = bytes;
}
