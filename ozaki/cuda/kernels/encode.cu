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

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void encode(const __grid_constant__ Encode encode) {
    if (!encode.gate.opens()) return;
    const Encoded& side = encode.side();
    const View& view = side.panel.view;
    const Strip strip(view, Place(view, encode.block()), side.panel.shifts);
    const int exponent = strip.row < view.rows ? side.scaling.exponent(side.panel.rows.at(strip.matrix, strip.row)) : 0;
    const Destination destination(strip, side.planes, side.digits * side.forms);

    double rest[OWNED][PARTS];
    int zeros[OWNED][PARTS] = {};  // digits below an entry's last bit, left out of a scale that could overflow
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
#if DIGIT_BITS
            const int field = __double2hiint(strip.value[i].part[part]) >> 20 & 0x7ff;
            zeros[i][part] = max(field - 1075 + exponent + strip.shift(i), 0) / DIGIT_BITS;
#endif
            const double x = strip.scaled(i, part, exponent - zeros[i][part] * DIGIT_BITS);
            rest[i][part] = (DIGIT_BITS ? rint(x) : x) * unit_with_sign(part && view.conjugate);
        }
    }

#pragma unroll 1
    for (int number = 0; number < (DIGIT_BITS ? int(side.digits) : 1); ++number) {
        Digit digits[OWNED][PARTS];
#pragma unroll
        for (int i = 0; i < OWNED * PARTS; ++i) {
            double& x = rest[i / PARTS][i % PARTS];
            Digit& digit = digits[i / PARTS][i % PARTS];
            digit = nearest_integer(!DIGIT_BITS ? x : number < zeros[i / PARTS][i % PARTS] ? 0 : take_digit(x));
            digit.word[WORDS - 1] ^= OFFSET;
        }
        destination.write_forms(number, side.forms, digits);
    }
}

// The proof's operand: one plane of magnitudes, rounded down to the row's unit and clipped at 127.
extern "C" __global__ __launch_bounds__(THREADS) void encode_magnitudes(const __grid_constant__ Encode encode) {
    if (!encode.gate.opens()) return;
    const Encoded& side = encode.side();
    const View& view = side.panel.view;
    const Strip strip(view, Place(view, encode.block()), side.panel.shifts);
    const int unit = strip.row < view.rows ? side.panel.rows.at(strip.matrix, strip.row).unit : 0;
    Destination::write(Destination(strip, side.planes, 1).first, 0,
                       [&](int i) { return min(strip.magnitude(i, 4 - unit) >> 4, 127u); });
}
