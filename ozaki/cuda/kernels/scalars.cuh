// Real and complex arithmetic for the solvers' kernels, and a matrix as they see it.
//
// Macros: ELEMENT, the type of the entries.
#pragma once
#include "view.cuh"

using Real = ELEMENT::Real;
constexpr bool COMPLEX = ELEMENT::PARTS == 2;
constexpr int IMAGINARY = ELEMENT::PARTS - 1;

// A matrix, or a batch whose members lie `pitch` apart. The strides count bytes. It mirrors core/matrix.py.
struct Matrix {
    char* address;
    i64 rows, columns, down, across, members, pitch;

    __device__ __forceinline__ Matrix member(u64 number) const {
        return {address + number * pitch, rows, columns, down, across, 1, 0};
    }

    __device__ __forceinline__ ELEMENT& operator()(int row, int column) const {
        return *reinterpret_cast<ELEMENT*>(address + row * down + column * across);
    }
};

__device__ __forceinline__ ELEMENT number(Real real, Real imaginary = 0) {
    ELEMENT x;
    x.part[IMAGINARY] = imaginary, x.part[0] = real;
    return x;
}

__device__ __forceinline__ ELEMENT conjugated(ELEMENT x, bool wanted = true) {
    return number(x.part[0], wanted ? -x.part[IMAGINARY] : x.part[IMAGINARY]);
}

__device__ __forceinline__ ELEMENT operator*(ELEMENT x, Real y) { return number(x.part[0] * y, x.part[IMAGINARY] * y); }

__device__ __forceinline__ ELEMENT operator*(ELEMENT x, ELEMENT y) {
    if (!COMPLEX) return x * y.part[0];
    const Real a = x.part[0], b = x.part[IMAGINARY], c = y.part[0], d = y.part[IMAGINARY];
    return number(fma(a, c, -b * d), fma(a, d, b * c));
}

// Returns z − x·y.
__device__ __forceinline__ ELEMENT less_product(ELEMENT z, ELEMENT x, ELEMENT y) {
    const Real a = x.part[0], b = x.part[IMAGINARY], c = y.part[0], d = y.part[IMAGINARY];
    if (!COMPLEX) return number(fma(-a, c, z.part[0]));
    return number(fma(b, d, fma(-a, c, z.part[0])), fma(-b, c, fma(-a, d, z.part[IMAGINARY])));
}

// Returns the size by which LAPACK chooses pivots.
__device__ __forceinline__ Real magnitude(ELEMENT x) {
    return COMPLEX ? fabs(x.part[0]) + fabs(x.part[IMAGINARY]) : fabs(x.part[0]);
}

// Returns the normal power of two that brings a positive number nearest to [1, 2).
__device__ __forceinline__ double unit_scale(double x) {
    return __hiloint2double((2046 - min(max(__double2hiint(x) >> 20, 1), 2045)) << 20, 0);
}
__device__ __forceinline__ float unit_scale(float x) {
    return __int_as_float((254 - min(max(__float_as_int(x) >> 23, 1), 253)) << 23);
}

// A reciprocal with its exponent kept apart, so that neither a huge nor a subnormal divisor overflows.
struct Divisor {
    ELEMENT inverse;
    Real scale;

    static __device__ __forceinline__ Divisor of(ELEMENT x) {
        const Real scale = unit_scale(fmax(fabs(x.part[0]), fabs(x.part[IMAGINARY])));
        const ELEMENT y = x * scale;
        if (!COMPLEX) return {number(1 / y.part[0]), scale};
        return {conjugated(y) * (1 / (y * conjugated(y)).part[0]), scale};
    }

    // Returns the same divisor in a form that cannot overflow on the way to a quotient that is just below overflow.
    __device__ __forceinline__ Divisor for_huge_quotients() const {
        const ELEMENT whole = inverse * scale;
        return scale > 1 && isfinite(magnitude(whole)) ? Divisor{whole, 1} : *this;
    }

    __device__ __forceinline__ ELEMENT divide(ELEMENT x) const { return x * scale * inverse; }
};
