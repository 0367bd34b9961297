// Storage formats and index arithmetic. The module is compiled once for each value of STORAGE_<dtype> and INDEX_BITS.

#define DEVICE static __device__ __forceinline__

typedef unsigned long long u64;
typedef long long i64;

DEVICE double infinity() { return __uint_as_float(0x7f800000u); }
DEVICE bool is_finite(double value) { return fabs(value) < infinity(); }
DEVICE bool is_normal(double value) { return is_finite(value) && fabs(value) >= 0x1p-1022; }

#if defined(STORAGE_float16)
typedef unsigned short Stored;
#define REBIAS ((127u - 15u) << 23)

DEVICE float widen(Stored stored) {
    unsigned magnitude = stored & 0x7fffu;
    unsigned bits = magnitude < 0x0400u   ? __float_as_uint(magnitude * 0x1p-24f)
                    : magnitude < 0x7c00u ? (magnitude << 13) + REBIAS
                                          : magnitude << 13 | 0x7f800000u;
    return __uint_as_float(bits | (stored & 0x8000u) << 16);
}

DEVICE Stored narrow_float(float value) {
    if (value != value) return 0x7e00;
    float magnitude = fabsf(value);
    unsigned bits = __float_as_uint(magnitude);
    // Above one half, float32 has the spacing of float16's subnormals.
    unsigned rounded = magnitude < 0x1p-14f ? __float_as_uint(magnitude + 0.5f) - __float_as_uint(0.5f)
                                            : (bits - REBIAS + 0x0fffu + (bits >> 13 & 1u)) >> 13;
    return (rounded < 0x7c00u ? rounded : 0x7c00u) | (__float_as_uint(value) >> 16 & 0x8000u);
}
#elif defined(STORAGE_bfloat16)
typedef unsigned short Stored;

DEVICE float widen(Stored stored) { return __uint_as_float((unsigned)stored << 16); }

DEVICE Stored narrow_float(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}
#elif defined(STORAGE_float32)
typedef float Stored;
#else
typedef double Stored;
#endif

#if defined(STORAGE_float16) || defined(STORAGE_bfloat16)
#define STORAGE_16_BITS

// Keeps inexactness in float32's last bit, so that the second rounding acts as the only one.
DEVICE Stored narrow(double value) {
    float nearest = (float)value;
    if (nearest == value || value != value) return narrow_float(nearest);
    bool went_up = fabsf(nearest) > fabs(value);
    return narrow_float(__uint_as_float((__float_as_uint(nearest) - went_up) | 1u));
}

// One of PyTorch's roundings to storage.
DEVICE float rounded(float value) { return widen(narrow_float(value)); }
#else
DEVICE Stored widen(Stored stored) { return stored; }
DEVICE Stored narrow(double value) { return (Stored)value; }
#endif

#if INDEX_BITS == 32
typedef unsigned Index;
typedef int Offset;
DEVICE Index multiply_high(Index a, Index b) { return __umulhi(a, b); }
#else
typedef u64 Index;
typedef i64 Offset;
DEVICE Index multiply_high(Index a, Index b) { return __umul64hi(a, b); }
#endif

// Division by a multiply and a shift, for numbers below 2^(INDEX_BITS - 1). The host chooses the constants.
struct Divider {
    u64 divisor, multiplier, shift;
};

DEVICE Index floor_divide(Index n, const Divider& by) {
    return (multiply_high(n, (Index)by.multiplier) + n) >> (unsigned)by.shift;
}

DEVICE Index remainder_of(Index n, const Divider& by) { return n - floor_divide(n, by) * (Index)by.divisor; }

DEVICE Index ceil_divide(Index n, const Divider& by) { return floor_divide(n, by) + (remainder_of(n, by) != 0); }
