// MXFP8, MXFP4, NVFP4 and NF3. A thread takes eight values, so two or four neighbours share a group.
// Threads past the end stay, with zeros, since a shuffle needs the whole warp.

constexpr u32 NF3_MAX_SCALE = 0x5f;
constexpr float NF3_LIMIT = 32.0f;

// Loads this thread's values, and returns the largest absolute value of its group of `lanes` threads.
INLINE float load_group(const void* input, u32 type, u64 count, u32 lanes, float (&values)[8], u32* refusals) {
    EACH_OF_EIGHT(i) values[i] = 0.0f;
    if (8 * thread_index() < count) load_eight(input, type, thread_index(), values);
    u32 size = 0;
    EACH_OF_EIGHT(i) size = greater(size, size_bits(values[i]));
    if (size >= INFINITE) atomicOr(refusals, (u32)NOT_FINITE);
    for (u32 step = 1; step < lanes; step *= 2) size = greater(size, __shfl_xor_sync(ALL_LANES, size, step));
    return float_of(size);
}

// `carry` is added to the largest value's bits: a mantissa past the rule's mark steps the scale up.
KERNEL(THREADS) encode_mx(const void* __restrict__ input, u32 type, u64 count, u32 number, u32 carry,
                          void* __restrict__ codes, u8* __restrict__ scales, u32* refusals) {
    u64 vector = thread_index();
    float values[8], largest = load_group(input, type, count, 4, values, refusals);
    if (8 * vector >= count) return;
    u32 headroom = number == E4M3 ? 8 : 2;
    u32 scale = greater((bits_of(largest) + carry) >> 23, headroom) - headroom;
    float inverse = float_of((254 - scale) << 23);
    if (vector % 4 == 0) scales[vector / 4] = scale;
    if (number == E4M3) {
        Words2 bytes = {};
        EACH_OF_EIGHT(i) bytes.word[i / 4] |= encode_e4m3(values[i] * inverse) << (8 * (i % 4));
        ((Words2*)codes)[vector] = bytes;
    } else {
        u32 packed = 0;
        EACH_OF_EIGHT(i) packed |= encode_e2m1(values[i] * inverse) << (4 * i);
        ((u32*)codes)[vector] = packed;
    }
}

KERNEL(THREADS) encode_nvfp4(const void* __restrict__ input, u32 type, u64 count, float global,
                             u32* __restrict__ codes, u8* __restrict__ scales, u32* refusals) {
    u64 vector = thread_index();
    float values[8], largest = load_group(input, type, count, 2, values, refusals);
    if (8 * vector >= count) return;
    float wanted = largest / (E2M1_MAX * global);
    u32 scale = encode_e4m3(wanted == 0.0f ? 1.0f : greater(wanted, 1.0f / 512.0f)), packed = 0;
    float divisor = decode_e4m3(scale) * global;
    if (vector % 2 == 0) scales[vector / 2] = scale;
    EACH_OF_EIGHT(i) packed |= encode_e2m1(values[i] / divisor) << (4 * i);
    codes[vector] = packed;
}

// The group's sum of `abs(w) * error^2`. Neighbours are joined again and again, as on the CPU,
// since the last bit of this sum can decide the scale.
INLINE float nf3_loss(const float (&values)[8], float scale) {
    float loss[8];
    EACH_OF_EIGHT(i) {
        float size = fabsf(values[i]), least = float_of(INFINITE);
        _Pragma("unroll") for (u32 rank = 0; rank < 4; rank++) {
            float error = size - nf3_level(rank) * scale;
            least = lesser(least, error * error);
        }
        loss[i] = size * least;
    }
    float sum = ((loss[0] + loss[1]) + (loss[2] + loss[3])) + ((loss[4] + loss[5]) + (loss[6] + loss[7]));
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
}

KERNEL(THREADS) encode_nf3_groups(const void* __restrict__ input, u32 type, u64 count, u32 is_weighted,
                                  u32* __restrict__ codes, u8* __restrict__ scales, u32* refusals) {
    u64 vector = thread_index();
    float values[8], largest = load_group(input, type, count, 4, values, refusals);
    if (largest >= NF3_LIMIT) atomicOr(refusals, (u32)TOO_LARGE);
    u32 absmax = lesser(encode_e4m3(largest), NF3_MAX_SCALE), scale = absmax;
    if (is_weighted) {
        float least = float_of(INFINITE);
        _Pragma("unroll 1") for (u32 step = 0; step < 6; step++) {
            u32 tried = lesser(greater(absmax + step, 4u) - 4, NF3_MAX_SCALE);
            float loss = nf3_loss(values, decode_e4m3(tried));
            if (loss < least) {
                least = loss;
                scale = tried;
            }
        }
    }
    float divisor = scale == 0 ? 1.0f : decode_e4m3(scale);
    u32 packed = 0, part = vector % 4;
    EACH_OF_EIGHT(i) packed |= encode_nf3(values[i] / divisor) << (3 * i);
    // Four threads hold 24 bits each, and three of them store a word.
    u32 next = __shfl_down_sync(ALL_LANES, packed, 1);
    if (8 * vector >= count) return;
    if (part == 3) {
        scales[vector / 4] = scale;
    } else {
        codes[vector / 4 * 3 + part] = packed >> (8 * part) | next << (24 - 8 * part);
    }
}
