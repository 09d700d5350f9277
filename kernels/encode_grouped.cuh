// MXFP8, MXFP4, NVFP4 and NF3. A thread's run is a group of NVFP4, or half a group of the others.
// Threads past the end stay, with zeros, since a shuffle needs the whole warp.

constexpr u32 NF3_MAX_SCALE = 0x5f;
constexpr float NF3_LIMIT = 32.0f;

// Loads this thread's values, and returns the largest absolute value of its group of one or two `lanes`.
INLINE float load_group(const void* input, u32 type, u64 count, u32 lanes, float (&values)[RUN], u32* refusals) {
    EACH(i, RUN) values[i] = 0.0f;
    if (RUN * thread_index() < count) load_run(input, type, thread_index(), values);
    u32 size = largest_size_bits(values);
    if (size >= INFINITE) atomicOr(refusals, (u32)NOT_FINITE);
    return float_of(lanes == 2 ? greater(size, __shfl_xor_sync(ALL_LANES, size, 1)) : size);
}

// `carry` is added to the largest value's bits: a mantissa past the rule's mark steps the scale up.
KERNEL(THREADS) encode_mx(const void* __restrict__ input, u32 type, u64 count, u32 number, u32 carry,
                          void* __restrict__ codes, u8* __restrict__ scales, u32* refusals) {
    u64 run = thread_index();
    float values[RUN], largest = load_group(input, type, count, 2, values, refusals);
    if (RUN * run >= count) return;
    u32 headroom = number == E4M3 ? 8 : 2;
    u32 scale = greater((bits_of(largest) + carry) >> 23, headroom) - headroom;
    if (run % 2 == 0) scales[run / 2] = scale;
    EACH(i, RUN) values[i] *= float_of((254 - scale) << 23);
    if (number == E4M3) {
        ((Words4*)codes)[run] = encode_e4m3(values);
    } else {
        ((Words2*)codes)[run] = encode_e2m1(values);
    }
}

KERNEL(THREADS) encode_nvfp4(const void* __restrict__ input, u32 type, u64 count, float global,
                             Words2* __restrict__ codes, u8* __restrict__ scales, u32* refusals) {
    u64 run = thread_index();
    float values[RUN], largest = load_group(input, type, count, 1, values, refusals);
    if (RUN * run >= count) return;
    float wanted = largest / (E2M1_MAX * global);
    u32 scale = encode_e4m3(wanted == 0.0f ? 1.0f : greater(wanted, 1.0f / 512.0f));
    scales[run] = scale;
    Divisor divisor(decode_e4m3(scale) * global);
    if (Divisor::suits(divisor.value)) {
        EACH(i, RUN) values[i] = divisor.divide(values[i]);
    } else {
        change_slowly(values, [&](float value, u32) { return value / divisor.value; });
    }
    codes[run] = encode_e2m1(values);
}

// The group's sum of `abs(w) * error^2`. Neighbours are joined again and again, as on the CPU,
// since the last bit of this sum can decide the scale.
INLINE float nf3_loss(const float (&values)[RUN], float scale) {
    float loss[RUN];
    EACH(i, RUN) {
        float size = fabsf(values[i]), least = fabsf(size - nf3_level(0) * scale);
        EACH(rank, 3) least = fminf(least, fabsf(size - nf3_level(rank + 1) * scale));
        loss[i] = size * (least * least);
    }
    auto four = [&](u32 i) { return (loss[i] + loss[i + 1]) + (loss[i + 2] + loss[i + 3]); };
    float sum = (four(0) + four(4)) + (four(8) + four(12));
    return sum + __shfl_xor_sync(ALL_LANES, sum, 1);
}

KERNEL(THREADS) encode_nf3_groups(const void* __restrict__ input, u32 type, u64 count, u32 is_weighted,
                                  u16* __restrict__ codes, u8* __restrict__ scales, u32* refusals) {
    u64 run = thread_index();
    float values[RUN], largest = load_group(input, type, count, 2, values, refusals);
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
    if (RUN * run >= count) return;
    if (run % 2 == 0) scales[run / 2] = scale;
    Divisor divisor(scale == 0 ? 1.0f : decode_e4m3(scale));
    // NF3 has no code for zero, so it matters whether a tiny quotient underflows. Only a larger divisor can cause that.
    if (divisor.value < 2.0f) {
        EACH(i, RUN) values[i] = divisor.divide(values[i]);
    } else {
        change_slowly(values, [&](float value, u32) { return value / divisor.value; });
    }
    // Eight codes fill the 24 bits that a float holds exactly.
    float eights[2] = {};
    EACH(i, RUN) eights[i / 8] = fmaf(encode_nf3(values[i]), 1 << (3 * (i % 8)), eights[i / 8]);
    u64 packed = (u32)eights[0] | (u64)(u32)eights[1] << 24;
    EACH(i, 3) codes[3 * run + i] = packed >> (16 * i);
}
