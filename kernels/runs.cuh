// Loads and stores of floats. A run is some consecutive values, which one thread moves in vectors of 16 bytes.

INLINE float load_one(const void* values, u32 type, u64 index) {
    if (type == F32) return ((const float*)values)[index];
    if (type == BF16) return float_of((u32)((const u16*)values)[index] << 16);
    if (type == F16) return widen_f16(((const u16*)values)[index]);
    u32 byte = ((const u8*)values)[index];
    return type == SCALE_E4M3 ? decode_e4m3(byte) : decode_e8m0(byte);
}

// Loads every 32nd value from `first` on. One choice of type for all lets the loads overlap.
template <u32 N> INLINE void load_column(const void* values, u32 type, u64 first, float (&out)[N]) {
    if (type == F32) {
        EACH(i, N) out[i] = load_one((const float*)values + first, F32, WARP * i);
    } else if (type == BF16) {
        EACH(i, N) out[i] = load_one((const u16*)values + first, BF16, WARP * i);
    } else {
        EACH(i, N) out[i] = load_one((const u16*)values + first, F16, WARP * i);
    }
}

// Loads the values from `N * run` on.
template <u32 N> INLINE void load_run(const void* values, u32 type, u64 run, float (&out)[N]) {
    if (type == F32) {
        EACH(vector, N / 4) {
            Words4 words = ((const Words4*)values)[run * (N / 4) + vector];
            EACH(i, 4) out[4 * vector + i] = float_of(words.word[i]);
        }
        return;
    }
    Words4 halves[N / 8];
    EACH(vector, N / 8) halves[vector] = ((const Words4*)values)[run * (N / 8) + vector];
    if (type == BF16) {
        EACH(i, N) out[i] = float_of(half_of(halves[i / 8], i % 8) << 16);
    } else {
        EACH(i, N) out[i] = widen_f16(half_of(halves[i / 8], i % 8));
    }
}

template <u32 N> INLINE u32 largest_size_bits(const float (&values)[N]) {
    u32 size = 0;
    EACH(i, N) size = greater(size, size_bits(values[i]));
    return size;
}

// Replaces each value by `change(value, i)`, in a loop that is not unrolled, which keeps a rare path short.
// The values rotate, since an index that varies would move them from registers to memory.
template <class Change> INLINE void change_slowly(float (&values)[RUN], Change change) {
    _Pragma("unroll 1") for (u32 i = 0; i < RUN; i++) {
        float changed = change(values[0], i);
        EACH(at, RUN - 1) values[at] = values[at + 1];
        values[RUN - 1] = changed;
    }
}

// Stores the results of arithmetic as the values from `N * run` on.
template <u32 N> INLINE void store_run(void* out, u32 type, u64 run, const float (&values)[N]) {
    if (type == F32) {
        EACH(vector, N / 4) {
            Words4 words;
            EACH(i, 4) words.word[i] = bits_of(values[4 * vector + i]);
            ((Words4*)out)[run * (N / 4) + vector] = words;
        }
        return;
    }
    Words4 halves[N / 8];
    if (type == BF16) {
        EACH(i, N / 2) halves[i / 4].word[i % 4] = narrow_bf16(values[2 * i], values[2 * i + 1]);
    } else {
        EACH(i, N / 2) halves[i / 4].word[i % 4] = narrow_f16(values[2 * i]) | narrow_f16(values[2 * i + 1]) << 16;
    }
    EACH(vector, N / 8) ((Words4*)out)[run * (N / 8) + vector] = halves[vector];
}
