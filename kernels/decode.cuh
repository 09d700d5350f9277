// From codes and scales to values, for every scaled format.

struct Scaling {
    Tiles tiles;
    // Where the buffers of codes and of scales begin in their tensors.
    u64 first_value, first_scale;
    u32 number, scale_type;
    // A second scale, for the whole tensor.
    float global;
    u32 global_divides;
};

// The codes of a run, which fill 16, 8 or 6 bytes. NF3 has eight codes in each word.
INLINE Words4 load_codes(const u8* codes, u32 number, u64 run) {
    if (number == E2M1 || number == INT4) {
        Words2 nibbles = ((const Words2*)codes)[run];
        return {nibbles.word[0], nibbles.word[1]};
    }
    if (number == NF3) {
        const u16* halves = (const u16*)codes + 3 * run;
        return {halves[0] | (u32)halves[1] << 16, halves[1] >> 8 | (u32)halves[2] << 8};
    }
    return ((const Words4*)codes)[run];
}

// The whole warp must call it.
INLINE void decode_codes(const Words4& codes, u32 number, float (&out)[RUN]) {
    auto top_byte = [&](u32 i) { return codes.word[i / 4] << (24 - 8 * (i % 4)); };
    auto top_nibble = [&](u32 i) { return codes.word[i / 8] << (28 - 4 * (i % 8)); };
    if (number == E4M3) {
        decode_e4m3(codes, out);
    } else if (number == E2M1) {
        EACH(i, RUN) out[i] = E2m1::decode_top(top_nibble(i));
    } else if (number == NF3) {
        // The lanes serve as a table, four times over, since a shuffle reads five bits of its index.
        float level = decode_nf3(threadIdx.x % 8);
        EACH(i, RUN) out[i] = __shfl_sync(ALL_LANES, level, codes.word[i / 8] >> (3 * (i % 8)));
    } else if (number == INT4) {
        EACH(i, RUN) out[i] = (float)(top_nibble(i) >> 28) - 8.0f;
    } else if (number == E5M2) {
        EACH(i, RUN) out[i] = widen_f16(top_byte(i) >> 16 & 0xff00);
    } else if (number == E4M3_FNUZ) {
        EACH(i, RUN) out[i] = top_byte(i) >> 24 == 0x80 ? float_of(QUIET_NAN) : E4m3Fnuz::decode_top(top_byte(i));
    } else {
        EACH(i, RUN) out[i] = (float)((int)top_byte(i) >> 24);
    }
}

struct Affine {
    float scale, zero_point;
};

INLINE Affine affine_at(const void* scales, const u8* zero_points, const Scaling& scaling, u64 tile) {
    u64 index = tile - scaling.first_scale;
    float scale = load_one(scales, scaling.scale_type, index);
    return {scaling.global_divides ? scale / scaling.global : scale * scaling.global,
            zero_points ? (float)(signed char)zero_points[index] : 0.0f};
}

// Writes `(code - zero point) * scale`, rounded once. `zero_points` may be null. `ceilings`, unless null, gets
// `largest_code * scale` in F32.
KERNEL(THREADS) decode_scaled(const u8* __restrict__ codes, const void* __restrict__ scales,
                              const u8* __restrict__ zero_points, Scaling scaling, u64 count,
                              void* __restrict__ out, u32 out_type, float* __restrict__ ceilings,
                              float largest_code) {
    // Threads past the end repeat the last run, since a shuffle needs the whole warp.
    u64 run = lesser(thread_index(), (count - 1) / RUN);
    Words4 packed = load_codes(codes, scaling.number, run);
    Place place = locate(scaling.tiles, scaling.first_value + RUN * run);
    Affine shared = affine_at(scales, zero_points, scaling, place.tile);
    float values[RUN];
    decode_codes(packed, scaling.number, values);
    if (run != thread_index()) return;
    if (place.left >= RUN) {
        EACH(i, RUN) values[i] = (values[i] - shared.zero_point) * shared.scale;
        if (ceilings) {
            float repeated[RUN];
            EACH(i, RUN) repeated[i] = shared.scale * largest_code;
            store_run(ceilings, F32, run, repeated);
        }
    } else {
        change_slowly(values, [&](float value, u32 i) {
            u64 tile = locate(scaling.tiles, scaling.first_value + lesser(RUN * run + i, count - 1)).tile;
            Affine own = affine_at(scales, zero_points, scaling, tile);
            if (ceilings) ceilings[RUN * run + i] = own.scale * largest_code;
            return (value - own.zero_point) * own.scale;
        });
    }
    store_run(out, out_type, run, values);
}
