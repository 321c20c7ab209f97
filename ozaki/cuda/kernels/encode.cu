// Encode: scale each row, round it to integers and write planes of bytes. Twin: cpu/encode.py.
// Macro: DIGIT_BITS, or 0 for a single digit.
#include "planes.cuh"

// Blocks on a multiprocessor, which limits the registers.
constexpr int BLOCKS = DIGIT_BITS || BALANCED ? 1 : WORDS > 2 ? 2 / PARTS : 4 / PARTS;

// Removes and returns the lowest digit of an integer, in [-base/2, base/2). Every step is exact.
__device__ __forceinline__ double take_digit(double& integer) {
    const double base = times_power_of_two(1, DIGIT_BITS);
    const double rest = rint(integer * times_power_of_two(1, -DIGIT_BITS)), digit = integer - rest * base;
    const bool carry = digit == base / 2;
    integer = carry ? rest + 1 : rest;
    return carry ? -digit : digit;
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void encode(
    const __grid_constant__ View view, const int* shifts, Table<Row> rows, Scaling scaling, i64 digit_count,
    i64 form_count, uint4* planes) {
    const Strip strip(view, Place(view), shifts);
    const int exponent = strip.row < view.rows ? scaling.exponent(rows.at(strip.matrix, strip.row)) : 0;
    const Destination destination(strip, planes, digit_count * form_count);

    double rest[OWNED][PARTS];
#pragma unroll
    for (int i = 0; i < OWNED * PARTS; ++i) {
        const double x = strip.scaled(i / PARTS, i % PARTS, exponent) * unit_with_sign(i % PARTS && view.conjugate);
        rest[i / PARTS][i % PARTS] = DIGIT_BITS ? rint(x) : x;
    }

#pragma unroll 1
    for (int number = 0; number < (DIGIT_BITS ? int(digit_count) : 1); ++number) {
        Digit digits[OWNED][PARTS];
#pragma unroll
        for (int i = 0; i < OWNED * PARTS; ++i) {
            double& x = rest[i / PARTS][i % PARTS];
            Digit& digit = digits[i / PARTS][i % PARTS];
            digit = nearest_integer(DIGIT_BITS ? take_digit(x) : x);
            digit.word[WORDS - 1] ^= OFFSET;
        }
        destination.write_forms(number, form_count, digits);
    }
}

// The proof's operand: one plane of magnitudes, rounded down to the row's unit and clipped at 127.
extern "C" __global__ __launch_bounds__(THREADS) void encode_magnitudes(const __grid_constant__ View view,
                                                                        const int* shifts, Table<Row> rows,
                                                                        uint4* planes) {
    const Strip strip(view, Place(view), shifts);
    const int unit = strip.row < view.rows ? rows.at(strip.matrix, strip.row).unit : 0;
    Destination::write(Destination(strip, planes, 1).first, 0,
                       [&](int i) { return min(strip.magnitude(i, 4 - unit) >> 4, 127u); });
}
