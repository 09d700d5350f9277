// The float types and the codes. GPUs convert to BF16 and to and from FP8 in one instruction from sm_89 on.
// For older ones, those conversions are spelled out.

#define HAS_CONVERSIONS (__CUDA_ARCH__ >= 890)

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

// A float of a sign, E exponent bits with this BIAS, and M mantissa bits.
template <u32 E, u32 M, u32 BIAS> struct Mini {
    static constexpr u32 DROPPED = 23 - M;
    static constexpr u32 LEAST_NORMAL = (128 - BIAS) << 23;

    // The low byte of the result is the code of the absolute value, clamped to `most`. Ties go to even.
    INLINE u32 encode_size(float value, float most) {
        float size = fminf(fabsf(value), most);
        u32 power = greater(bits_of(size) & INFINITE, LEAST_NORMAL);
        // The sum moves in steps of one code, so it rounds, and its low bits count the steps.
        u32 steps = bits_of(fmaf(float_of(power), 1 << DROPPED, size));
        return steps + (power >> DROPPED) - (LEAST_NORMAL >> DROPPED);
    }

    // Four codes, each in a byte.
    INLINE u32 encode_four(float a, float b, float c, float d, float most) {
        u32 sizes = gather_bytes<0>(encode_size(a, most), encode_size(b, most), encode_size(c, most), encode_size(d, most));
        u32 signs = gather_bytes<3>(bits_of(a), bits_of(b), bits_of(c), bits_of(d)) & 0x80808080;
        return sizes | signs >> (7 - E - M);
    }

    // Decodes the finite code in the top bits of `word`. Subnormals are kept, so one exact multiplication
    // changes the bias.
    INLINE float decode_top(u32 word) {
        u32 placed = (int)word >> (8 - E) & (SIGN | ((1 << (E + M)) - 1) << DROPPED);
        return float_of(placed) * float_of((254 - BIAS) << 23);
    }
};

typedef Mini<4, 3, 7> E4m3;
typedef Mini<4, 3, 8> E4m3Fnuz;
typedef Mini<2, 1, 1> E2m1;

INLINE float widen_f16(u32 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)half));
    return value;
}

INLINE u32 narrow_f16(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

// Makes a word of two BF16 values. Both must come from arithmetic, whose only NaN is 0x7fffffff.
INLINE u32 narrow_bf16(float low, float high) {
#if HAS_CONVERSIONS
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto rounded = [](float value) {
        u32 bits = lesser((int)bits_of(value), (int)QUIET_NAN);
        return bits + 0x7fff + (bits >> 16 & 1);
    };
    return __byte_perm(rounded(low), rounded(high), 0x7632);
#endif
}

// Rounds to the precision of `type`. A value beyond its range stays beyond it.
INLINE float round_to(u32 type, float value) {
    if (type == F32) return value;
    if (type == BF16) return float_of(round_mantissa(bits_of(value), 16));
    float size = fabsf(value);
    u32 rounded = size < F16_LEAST_NORMAL ? bits_of((size + 0.5f) - 0.5f) : round_mantissa(bits_of(size), 13);
    return float_of(rounded | (bits_of(value) & SIGN));
}

// Divides many values by one. A product with the reciprocal, corrected once by its exact remainder, is the
// rounded quotient, unless that is far too small to have a code other than zero.
struct Divisor {
    float value, reciprocal;

    __device__ explicit Divisor(float value) : value(value), reciprocal(1.0f / value) {}
    // Outside this range, the remainder or the reciprocal could underflow.
    INLINE bool suits(float value) { return value >= 0x1p-60f && value <= 0x1p60f; }
    __device__ float divide(float dividend) const {
        float estimate = dividend * reciprocal;
        return fmaf(-fmaf(estimate, value, -dividend), reciprocal, estimate);
    }
};

INLINE u32 encode_e4m3(float size) { return E4m3::encode_size(size, E4M3_MAX) & 255; }

INLINE Words4 encode_e4m3(const float (&v)[RUN]) {
    Words4 codes;
#if HAS_CONVERSIONS
    u16 pairs[RUN / 2];
    EACH(i, RUN / 2) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(v[2 * i + 1]), "f"(v[2 * i]));
    EACH(i, 4) codes.word[i] = pairs[2 * i] | (u32)pairs[2 * i + 1] << 16;
#else
    EACH(i, 4) codes.word[i] = E4m3::encode_four(v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3], E4M3_MAX);
#endif
    return codes;
}

// The even values go to the low nibbles.
INLINE Words2 encode_e2m1(const float (&v)[RUN]) {
    auto every_other = [&](u32 i) { return E2m1::encode_four(v[i], v[i + 2], v[i + 4], v[i + 6], E2M1_MAX); };
    return {every_other(0) | every_other(1) << 4, every_other(8) | every_other(9) << 4};
}

// Decodes the code in the top byte of `word`.
INLINE float decode_e4m3_top(u32 word) {
    float value = E4m3::decode_top(word);
    return fabsf(value) > E4M3_MAX ? float_of(QUIET_NAN) : value;
}

INLINE float decode_e4m3(u32 code) { return decode_e4m3_top(code << 24); }

INLINE void decode_e4m3(const Words4& codes, float (&out)[RUN]) {
#if HAS_CONVERSIONS
    EACH(i, RUN / 2) {
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)half_of(codes, i)));
        out[2 * i] = widen_f16(halves);
        out[2 * i + 1] = widen_f16(halves >> 16);
    }
#else
    EACH(i, RUN) out[i] = decode_e4m3_top(codes.word[i / 4] << (24 - 8 * (i % 4)));
#endif
}

INLINE float nf3_level(u32 rank) {
    return rank == 0 ? 0.1275f : rank == 1 ? 0.3563f : rank == 2 ? 0.6047f : 1.0f;
}

// Returns the code as a float. Ties go up.
INLINE float encode_nf3(float value) {
    // 1 from `edge` on, and 0 below it: arithmetic runs at twice the rate of comparisons.
    auto reaches = [&](float edge) {
        float below = float_of(edge > 0.0f ? bits_of(edge) - 1 : bits_of(edge) + 1);
        return __saturatef(fmaf(value, 0x1p40f, -below * 0x1p40f));
    };
    return reaches(-0.80235f) + reaches(-0.4805f) + reaches(-0.2419f) + (value >= 0.0f ? 1.0f : 0.0f) +
           reaches(0.2419f) + reaches(0.4805f) + reaches(0.80235f);
}

INLINE float decode_nf3(u32 code) { return code < 4 ? -nf3_level(3 - code) : nf3_level(code - 4); }

INLINE float decode_e8m0(u32 byte) { return float_of(byte == 0 ? 1 << 22 : byte == 255 ? QUIET_NAN : byte << 23); }
