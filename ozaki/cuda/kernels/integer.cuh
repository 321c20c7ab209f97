// Two's-complement integers of many words, and their rounding to floating point. The reference is cpu/integers.py.
// Every index is a constant after unrolling, so the words stay in registers.
#pragma once
#include "instructions.cuh"

template <int SIZE> struct Integer {
    u32 word[SIZE];

    // Returns a word of ones if the integer is negative, and otherwise zero.
    __device__ __forceinline__ u32 sign() const { return u32(int(word[SIZE - 1]) >> 31); }

    // Returns word w, with zeros below the integer and its sign above.
    __device__ __forceinline__ u32 at(int w) const { return w < 0 ? 0 : w < SIZE ? word[w] : sign(); }

    // Returns this integer times 2^BITS, in OTHER words.
    template <int BITS, int OTHER> __device__ __forceinline__ Integer<OTHER> shifted() const {
        Integer<OTHER> result;
#pragma unroll
        for (int w = 0; w < OTHER; ++w)
            result.word[w] = __funnelshift_l(at(w - BITS / 32 - 1), at(w - BITS / 32), BITS % 32);
        return result;
    }

    template <int OTHER> __device__ __forceinline__ void add(const Integer<OTHER>& other) {
        u64 carry = 0;
#pragma unroll
        for (int w = 0; w < SIZE; ++w) {
            carry += u64(word[w]) + other.at(w);
            word[w] = u32(carry);
            carry >>= 32;
        }
    }

    __device__ __forceinline__ void negate_if(bool negate) {
        u64 carry = negate;
#pragma unroll
        for (int w = 0; w < SIZE; ++w) {
            carry += word[w] ^ -u32(negate);
            word[w] = u32(carry);
            carry >>= 32;
        }
    }
};

// Describes a floating-point type by its bits of precision and its largest exponent. `scaled` returns x · 2^n, where
// both that and x are normal numbers.
template <class Real> struct Format;
template <> struct Format<double> {
    static constexpr int PRECISION = 53, LARGEST = 1023;
    static __device__ __forceinline__ double power_of_two(int n) { return __hiloint2double((n + LARGEST) << 20, 0); }
    static __device__ __forceinline__ double scaled(double x, int n) {
        return __hiloint2double(__double2hiint(x) + (u32(n) << 20), __double2loint(x));
    }
};
template <> struct Format<float> {
    static constexpr int PRECISION = 24, LARGEST = 127;
    static __device__ __forceinline__ float power_of_two(int n) { return __uint_as_float((n + LARGEST) << 23); }
    static __device__ __forceinline__ float scaled(float x, int n) {
        return __uint_as_float(__float_as_uint(x) + (u32(n) << 23));
    }
};

// Holds the leading 64 bits of three words, which round as the whole integer does, because the last one is sticky.
// `rest` is nonzero if any bit below the three words is set.
struct Head {
    i64 bits;
    int spare;  // So many repeats of the sign were dropped. It is 31 if the high word held nothing else.

    __device__ __forceinline__ Head(u32 high, u32 middle, u32 low, u32 rest) {
        spare = 30 - highest_unlike_sign(high);
        const u32 tail = __funnelshift_l(low, middle, spare) | min(rest | low << spare, 1u);
        bits = u64(__funnelshift_l(middle, high, spare)) << 32 | tail;
    }
};

// Returns head · 2^exponent, rounded once, where 2^exponent itself is out of range. The head has 63 bits or is zero.
template <class Real> __device__ __noinline__ Real rounded_far_out(i64 head, int exponent) {
    constexpr int LAST_PLACE = 2 - Format<Real>::LARGEST - Format<Real>::PRECISION;
    const int lost = LAST_PLACE - exponent;
    if (lost <= 63 - Format<Real>::PRECISION) return ldexp(Real(head), exponent);
    const u64 size = head < 0 ? -u64(head) : head;
    const u64 units = lost > 63 ? 0 : (size + (1ull << (lost - 1)) - 1 + (size >> lost & 1)) >> lost;
    return ldexp(head < 0 ? -Real(units) : Real(units), LAST_PLACE);
}

// Returns x · 2^exponent, rounded once to nearest even. That holds for subnormal results and overflow too.
template <class Real, int SIZE> __device__ __forceinline__ Real rounded(const Integer<SIZE>& x, int exponent) {
    // Find the three words from the highest one that is more than a repeated sign.
    u32 high = x.word[0], middle = 0, low = 0, sticky = 0, passed = 0;
    int top = 0;
#pragma unroll
    for (int w = 1; w < SIZE; ++w) {
        passed |= x.at(w - 3);
        if (int(x.word[w]) != int(x.word[w - 1]) >> 31)
            high = x.word[w], middle = x.word[w - 1], low = x.at(w - 2), sticky = passed, top = w;
    }
    const Head head(high, middle, low, sticky);
    exponent += 32 * top - 32 - head.spare;
    if (abs(exponent) >= Format<Real>::LARGEST) return rounded_far_out<Real>(head.bits, exponent);
    return Real(head.bits) * Format<Real>::power_of_two(exponent);
}

// Does what `rounded` does, without a search or a branch, and returns whether it could. It cannot if the top word of x
// is all sign, or if the result may be subnormal or overflow.
template <class Real, int SIZE>
__device__ __forceinline__ bool try_rounding(const Integer<SIZE>& x, int exponent, Real& result) {
    constexpr int LARGEST = Format<Real>::LARGEST;
    u32 rest = 0;
#pragma unroll
    for (int w = 0; w < SIZE - 3; ++w) rest |= x.word[w];
    const Head head(x.at(SIZE - 1), x.at(SIZE - 2), x.at(SIZE - 3), rest);
    exponent += 32 * (SIZE - 2) - head.spare;
    result = Format<Real>::scaled(Real(head.bits), exponent);
    // The head rounds to between 2^62 and 2^63, and normal numbers start at 2^(1 - LARGEST).
    return head.spare < 31 & u32(exponent + 62 - (1 - LARGEST)) < 2 * LARGEST - 1;
}

// Returns x · 2^exponent + y · 2^y_exponent, rounded once, for a finite y.
//
// x gets four more words on each side. A y beyond either end is moved to that end: the smaller term can
// then still only break a tie, which it does in the same direction.
template <class Real, int SIZE>
__device__ __forceinline__ Real rounded_sum(const Integer<SIZE>& x, int exponent, double y, int y_exponent) {
    constexpr int WIDER = SIZE + 8, HIGHEST = 32 * (SIZE + 6);
    const u64 bits = __double_as_longlong(y), fraction = bits << 12 >> 12;
    const int field = bits >> 52 & 0x7ff, zeros = field ? 0 : __clzll(fraction | 1) - 11;
    const u64 mantissa = field ? fraction | 1ull << 52 : fraction << zeros;
    y_exponent += max(field, 1) - 1075 - zeros;

    u32 any = 0;
#pragma unroll
    for (int w = 0; w < SIZE; ++w) any |= x.word[w];
    exponent -= 128;
    if (mantissa && (!any || y_exponent - exponent > HIGHEST)) exponent = y_exponent - HIGHEST;
    const int place = max(y_exponent - exponent, 0);

    Integer<WIDER> sum;
#pragma unroll
    for (int w = 0; w < WIDER; ++w) {
        const int below = 32 * w - place;
        sum.word[w] = below >= 0 ? u32(mantissa >> min(below, 63)) : below > -32 ? u32(mantissa) << -below : 0;
    }
    sum.negate_if(bits >> 63);
    sum.add(x.template shifted<128, WIDER>());
    return rounded<Real>(sum, exponent);
}
