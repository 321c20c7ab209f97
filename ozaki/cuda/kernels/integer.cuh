// Two's-complement integers of many words, and their rounding to floating point. Twin: cpu/integers.py.
// Every index is a constant after unrolling, so the words stay in registers.
#pragma once
#include "view.cuh"

template <int SIZE> struct Integer {
    u32 word[SIZE];

    __device__ __forceinline__ u32 sign() const { return u32(int(word[SIZE - 1]) >> 31); }

    // Word w, with zeros below the integer and its sign above.
    __device__ __forceinline__ u32 at(int w) const { return w < 0 ? 0 : w < SIZE ? word[w] : sign(); }

    // this · 2^BITS, in an integer of another size.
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

// x · 2^exponent, rounded once to nearest even. Subnormal results and overflow included.
template <class Real, int SIZE> __device__ __forceinline__ Real rounded(Integer<SIZE> x, int exponent) {
    constexpr int PRECISION = sizeof(Real) == 8 ? 53 : 24, LARGEST = sizeof(Real) == 8 ? 1023 : 127;
    const bool negative = x.sign();
    x.negate_if(negative);

    u32 high = 0, middle = 0, low = 0, sticky = 0, passed = 0;
    int top = 0;
#pragma unroll
    for (int w = 0; w < SIZE; ++w) {
        passed |= x.at(w - 3);
        if (w == 0 || x.word[w]) high = x.word[w], middle = x.at(w - 1), low = x.at(w - 2), sticky = passed, top = w;
    }
    const int zeros = __clz(high | 1);
    u64 head = u64(__funnelshift_l(middle, high, zeros)) << 32 | __funnelshift_l(low, middle, zeros);
    head |= (sticky | low << zeros) != 0;
    exponent += 32 * top + 31 - zeros;

    if (exponent <= -LARGEST) {
        const int lost = min(1 - LARGEST - exponent, 63);
        head = head >> lost | (head << (64 - lost) != 0);
        exponent = 1 - LARGEST;
    }
    const u64 kept = head >> (64 - PRECISION);
    const bool up = (head << PRECISION | (kept & 1)) > 1ull << 63;
    u64 bits = (u64(exponent + LARGEST - 1) << (PRECISION - 1)) + kept + up;
    if (exponent > LARGEST) bits = u64(2 * LARGEST + 1) << (PRECISION - 1);
    if (!high) bits = 0;
    bits |= u64(negative) << (8 * sizeof(Real) - 1);
    return sizeof(Real) == 8 ? Real(__longlong_as_double(bits)) : Real(__uint_as_float(u32(bits)));
}

// x · 2^exponent + y · 2^y_exponent, rounded once, for a finite y.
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
