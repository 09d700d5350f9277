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

INLINE float scale_at(const void* scales, const Scaling& scaling, u64 tile) {
    float scale = load_one(scales, scaling.scale_type, tile - scaling.first_scale);
    return scaling.global_divides ? scale / scaling.global : scale * scaling.global;
}

INLINE void load_codes(const u8* codes, u32 number, u64 vector, float (&out)[8]) {
    if (number == E2M1) {
        u32 packed = ((const u32*)codes)[vector];
        EACH_OF_EIGHT(i) out[i] = Mini<3, 1, 1>::decode(packed >> (4 * i) & 15);
        return;
    }
    if (number == INT4) {
        u32 packed = ((const u32*)codes)[vector];
        EACH_OF_EIGHT(i) out[i] = (float)(packed >> (4 * i) & 15) - 8.0f;
        return;
    }
    if (number == NF3) {
        u32 packed = codes[3 * vector] | codes[3 * vector + 1] << 8 | codes[3 * vector + 2] << 16;
        EACH_OF_EIGHT(i) out[i] = decode_nf3(packed >> (3 * i) & 7);
        return;
    }
    Words2 bytes = ((const Words2*)codes)[vector];
    if (number == E4M3) {
        EACH_OF_EIGHT(i) out[i] = decode_e4m3(byte_of(bytes, i));
    } else if (number == E5M2) {
        EACH_OF_EIGHT(i) out[i] = widen_f16(byte_of(bytes, i) << 8);
    } else if (number == E4M3_FNUZ) {
        EACH_OF_EIGHT(i) {
            u32 code = byte_of(bytes, i);
            out[i] = code == 0x80 ? float_of(QUIET_NAN) : Mini<7, 3, 8>::decode(code);
        }
    } else {
        EACH_OF_EIGHT(i) out[i] = (float)(signed char)byte_of(bytes, i);
    }
}

INLINE float zero_point_at(const u8* zero_points, const Scaling& scaling, u64 tile) {
    return (float)(signed char)zero_points[tile - scaling.first_scale];
}

// Writes `(code - zero point) * scale`, rounded once. `zero_points` may be null. `ceilings`, unless null, gets
// `largest_code * scale` in F32.
KERNEL(THREADS) decode_scaled(const u8* __restrict__ codes, const void* __restrict__ scales,
                              const u8* __restrict__ zero_points, Scaling scaling, u64 count,
                              void* __restrict__ out, u32 out_type, float* __restrict__ ceilings,
                              float largest_code) {
    u64 vector = thread_index();
    if (8 * vector >= count) return;
    float values[8], scale[8];
    load_codes(codes, scaling.number, vector, values);
    Place place = locate(scaling.tiles, scaling.first_value + 8 * vector);
    if (place.left >= 8) {
        float shared = scale_at(scales, scaling, place.tile);
        EACH_OF_EIGHT(i) scale[i] = shared;
        if (zero_points) {
            float zero_point = zero_point_at(zero_points, scaling, place.tile);
            EACH_OF_EIGHT(i) values[i] -= zero_point;
        }
    } else {
        EACH_OF_EIGHT(i) {
            u64 tile = tile_of(scaling.tiles, scaling.first_value + lesser(8 * vector + i, count - 1));
            scale[i] = scale_at(scales, scaling, tile);
            if (zero_points) values[i] -= zero_point_at(zero_points, scaling, tile);
        }
    }
    EACH_OF_EIGHT(i) values[i] *= scale[i];
    store_eight(out, out_type, vector, values);
    if (ceilings) {
        EACH_OF_EIGHT(i) scale[i] *= largest_code;
        store_eight(ceilings, F32, vector, scale);
    }
}
