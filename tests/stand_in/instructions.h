// What PTX needs beyond C++'s operators, once ptx_to_cpp.py has translated it.
#pragma once

#include <math.h>

#include "device.h"

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define AS __builtin_bit_cast

// A GPU's arithmetic gives one NaN of each type, where a CPU's keeps an operand's sign and payload.
static inline u16 bits_of(f16 value) { return value != value ? 0x7fff : AS(u16, value); }
static inline u32 bits_of(f32 value) { return value != value ? 0x7fffffff : AS(u32, value); }
static inline u64 bits_of(f64 value) { return value != value ? 0xfff8000000000000 : AS(u64, value); }

// Both prefer a number to NaN.
template <class T> static inline T least(T a, T b) { return a < b || b != b ? a : b; }
template <class T> static inline T greatest(T a, T b) { return a > b || b != b ? a : b; }

static inline f32 saturate(f32 value) { return least(greatest(value, 0.0f), 1.0f); }

// The next three take and return bits. They go by the values of the codes, and so share no trick with the kernels.
static inline u16 to_bf16(u32 bits) {
    f32 value = AS(f32, bits);
    if (value != value) return 0x7fff;
    int exponent = greatest(ilogbf(value), -126) - 7;
    return AS(u32, isinf(value) ? value : (f32)ldexp(nearbyint(ldexp((f64)value, -exponent)), exponent)) >> 16;
}

static inline u16 e4m3_to_f16(u8 code) {
    if (code % 128 == 127) return 0x7fff;
    int exponent = code / 8 % 16, mantissa = code % 8;
    f32 size = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
    return AS(u16, (f16)(code < 128 ? size : -size));
}

static inline u8 to_e4m3(u32 bits) {
    f32 size = fabsf(AS(f32, bits));
    if (size != size) return 0x7f;
    size = least(size, 448.0f);
    int exponent = greatest(ilogbf(size), -6);
    return (bits >> 31 << 7) + 8 * (exponent + 6) + (int)nearbyintf(ldexpf(size, 3 - exponent));
}

// Only the top 32 bits of the operand and of the result count.
static inline f64 rough_reciprocal(f64 value) {
    const u64 TOP = ~0ull << 32;
    return AS(f64, AS(u64, 1 / AS(f64, AS(u64, value) & TOP)) & TOP);
}

static inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (u32 i = 0; i < 4; i++) {
        u32 choice = selector >> (4 * i), byte = ((u64)high << 32 | low) >> (8 * (choice & 7)) & 255;
        result |= (choice & 8 ? byte / 128 * 255 : byte) << (8 * i);
    }
    return result;
}

static inline u32 insert_bits(u32 field, u32 word, u32 from, u32 length) {
    u32 mask = ((1ull << length) - 1) << from;
    return (word & ~mask) | (field << from & mask);
}

static inline u32 reverse_bits(u32 word) {
    u32 result = 0;
    for (u32 i = 0; i < 32; i++) result |= (word >> i & 1) << (31 - i);
    return result;
}

static inline u64 aligned(u64 address, u32 bytes) {
    if (address % bytes) fault("an address in device memory is not aligned");
    return address;
}

static inline u32 lane() { return threadIdx.x % 32; }

static inline u32 shuffle(u32 value, u32 from_lane, u32 mask) {
    if (mask != ~0u) fault("a shuffle does not name the whole warp");
    return exchange(value, from_lane);
}
