// The float types and the codes. Conversions are spelled out, since the instructions for FP8 need
// a recent GPU, and could not be tested without one.

enum Type : u32 { BF16, F16, F32, SCALE_E4M3, SCALE_E8M0 };
enum Number : u32 { E4M3, E5M2, E4M3_FNUZ, INT8, E2M1, NF3, INT4 };

// What an encoder found that it cannot store.
enum Refusal : u32 { NOT_FINITE = 1, TOO_LARGE = 2 };

constexpr u32 SIGN = 0x80000000;
constexpr u32 INFINITE = 0x7f800000;
constexpr u32 QUIET_NAN = 0x7fc00000;
constexpr float E4M3_MAX = 448.0f;
constexpr float E2M1_MAX = 6.0f;
constexpr float F16_LEAST_NORMAL = 1.0f / 16384.0f;

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }

// Without the sign, floats order as their bits do, and NaN comes last.
INLINE u32 size_bits(float value) { return bits_of(value) & ~SIGN; }
INLINE bool is_nan(float value) { return size_bits(value) > INFINITE; }

// Clears the `dropped` low bits, rounding to nearest even.
INLINE u32 round_mantissa(u32 bits, u32 dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) & (~0u << dropped);
}

// A float with its sign at bit S, M mantissa bits and this exponent BIAS.
template <u32 S, u32 M, u32 BIAS> struct Mini {
    static constexpr u32 DROPPED = 23 - M;
    static constexpr u32 REBIAS = (127 - BIAS) << 23;
    static constexpr u32 LEAST_NORMAL = REBIAS + (1 << 23);
    // An f32 of this size moves in steps of the least subnormal, so adding it rounds.
    static constexpr u32 ROUNDER = LEAST_NORMAL + (DROPPED << 23);

    // Clamps to `most`. Ties go to even.
    INLINE u32 encode(float value, float most) {
        u32 size = lesser(size_bits(value), bits_of(most));
        u32 code = size < LEAST_NORMAL ? bits_of(float_of(size) + float_of(ROUNDER)) - ROUNDER
                                       : (round_mantissa(size, DROPPED) - REBIAS) >> DROPPED;
        return code | bits_of(value) >> 31 << S;
    }

    // Subnormals are kept, so one exact multiplication changes the bias of any finite code.
    INLINE float decode(u32 code) {
        u32 placed = (code & ((1 << S) - 1)) << DROPPED | code >> S << 31;
        return float_of(placed) * float_of((254 - BIAS) << 23);
    }
};

INLINE float widen_f16(u32 half) {
    if ((half & 0x7c00) == 0x7c00) return float_of(INFINITE | (half & 0x3ff) << 13 | half >> 15 << 31);
    return Mini<15, 10, 15>::decode(half);
}

INLINE u32 narrow_f16(float value) {
    return is_nan(value) ? 0x7e00 | bits_of(value) >> 31 << 15 : Mini<15, 10, 15>::encode(value, 65536.0f);
}

INLINE u32 narrow_bf16(float value) {
    return (is_nan(value) ? bits_of(value) | 1 << 22 : round_mantissa(bits_of(value), 16)) >> 16;
}

// Rounds to the precision of `type`. A value beyond its range stays beyond it.
INLINE float round_to(u32 type, float value) {
    if (type == F32) return value;
    if (type == BF16) return float_of(round_mantissa(bits_of(value), 16));
    float size = fabsf(value);
    u32 rounded = size < F16_LEAST_NORMAL ? bits_of((size + 0.5f) - 0.5f) : round_mantissa(bits_of(size), 13);
    return float_of(rounded | (bits_of(value) & SIGN));
}

INLINE u32 encode_e4m3(float value) { return Mini<7, 3, 7>::encode(value, E4M3_MAX); }
INLINE u32 encode_e2m1(float value) { return Mini<3, 1, 1>::encode(value, E2M1_MAX); }

INLINE float decode_e4m3(u32 code) {
    return (code & 0x7f) == 0x7f ? float_of(QUIET_NAN) : Mini<7, 3, 7>::decode(code);
}

INLINE float nf3_level(u32 rank) {
    return rank == 0 ? 0.1275f : rank == 1 ? 0.3563f : rank == 2 ? 0.6047f : 1.0f;
}

// Ties go up.
INLINE u32 encode_nf3(float value) {
    return (value >= -0.80235f) + (value >= -0.4805f) + (value >= -0.2419f) + (value >= 0.0f) +
           (value >= 0.2419f) + (value >= 0.4805f) + (value >= 0.80235f);
}

INLINE float decode_nf3(u32 code) { return code < 4 ? -nf3_level(3 - code) : nf3_level(code - 4); }

INLINE float decode_e8m0(u32 byte) { return float_of(byte == 0 ? 1 << 22 : byte == 255 ? QUIET_NAN : byte << 23); }

INLINE float load_one(const void* values, u32 type, u64 index) {
    if (type == F32) return ((const float*)values)[index];
    if (type == BF16) return float_of((u32)((const u16*)values)[index] << 16);
    if (type == F16) return widen_f16(((const u16*)values)[index]);
    u32 byte = ((const u8*)values)[index];
    return type == SCALE_E4M3 ? decode_e4m3(byte) : decode_e8m0(byte);
}

// The values from `8 * vector` on.
INLINE void load_eight(const void* values, u32 type, u64 vector, float (&out)[8]) {
    const Words4* vectors = (const Words4*)values;
    if (type == F32) {
        Words4 low = vectors[2 * vector], high = vectors[2 * vector + 1];
        EACH_OF_EIGHT(i) out[i] = float_of((i < 4 ? low : high).word[i % 4]);
        return;
    }
    Words4 halves = vectors[vector];
    if (type == BF16) {
        EACH_OF_EIGHT(i) out[i] = float_of(half_of(halves, i) << 16);
    } else {
        EACH_OF_EIGHT(i) out[i] = widen_f16(half_of(halves, i));
    }
}

INLINE void store_eight(void* out, u32 type, u64 vector, const float (&values)[8]) {
    Words4* vectors = (Words4*)out;
    Words4 low = {}, high = {};
    if (type == F32) {
        EACH_OF_EIGHT(i) (i < 4 ? low : high).word[i % 4] = bits_of(values[i]);
        vectors[2 * vector] = low;
        vectors[2 * vector + 1] = high;
        return;
    }
    if (type == BF16) {
        EACH_OF_EIGHT(i) low.word[i / 2] |= narrow_bf16(values[i]) << (16 * (i % 2));
    } else {
        EACH_OF_EIGHT(i) low.word[i / 2] |= narrow_f16(values[i]) << (16 * (i % 2));
    }
    vectors[vector] = low;
}
