// Remainders by a modulus up to 256, in two full-rate floating-point instructions.
#pragma once
#include "instructions.cuh"

struct Modulus {
    float inverse;  // This is 1/p, rounded up.
    float negated;  // This is -p.

    // Returns value mod p, for a value below 2^23. Such an integer is a subnormal float with the same bits, and
    // subnormal results are rounded to whole units, so the first product is the exact quotient.
    __device__ __forceinline__ u32 remainder(u32 value) const {
        const float units = __uint_as_float(value);
        return __float_as_uint(__fmaf_rn(__fmul_rz(units, inverse), negated, units));
    }
};

// Returns the low bytes of four words as one word.
__device__ __forceinline__ u32 packed(const u32 (&bytes)[4]) {
    return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
}
