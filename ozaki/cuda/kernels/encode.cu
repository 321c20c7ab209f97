// Encode scales each row, rounds it to integers and writes planes of bytes. The reference is cpu/encode.py.
// The macro DIGIT_BITS is the width of a digit, or 0 if each integer is a single digit. With MAGNITUDES, a variant has
// the kernels that write the proof's operand instead.
#include "planes.cuh"

#if !MAGNITUDES
// This many blocks must fit on a multiprocessor, which limits the registers.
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
    const Place place(view, encode.block());
    if (side.skips(place)) return;
    const Strip strip(view, place, side.panel.shifts);
    const int exponent = strip.row < view.rows ? side.scaling.exponent(side.panel.rows.at(strip.matrix, strip.row)) : 0;
    const Destination destination(strip, side.planes, side.digits * side.forms, side.plain);

    double rest[OWNED][PARTS];
    // So many digits lie below an entry's last bit. They are left out of its scale, which could otherwise overflow.
    int zeros[OWNED][PARTS] = {};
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
#else
// Writes the proof's operand: the magnitudes, or their fourth roots, cut toward zero to BF16. They fill twice as many
// chunks of half as many columns. Nonzero ones are raised to at least LEAST. The constants mirror planning/proof.py.
template <bool ROOTED> __device__ __forceinline__ void write_magnitudes(const Encode& encode) {
    constexpr int TOP = 44;
    constexpr float LEAST = 1.0 / (1ull << 62);
    if (!encode.gate.opens()) return;
    const Encoded& side = encode.side();
    const View& view = side.panel.view;
    Place place(view, encode.block());
    if (side.skips(place)) return;
    const Strip strip(view, place, side.panel.shifts);
    const int exponent = TOP - side.panel.rows.at(strip.matrix, min(strip.row, u32(view.rows) - 1)).top;
    const auto magnitude = [&](int i) {
        const double real = strip.scaled(i, 0, exponent), imag = strip.scaled(i, PARTS - 1, exponent);
        const float x = real, y = imag;
        // A number's bits are about its logarithm, and a quarter of that gives its fourth root.
        const int bits = max(__double2hiint(real) & 0x7fffffff, __double2hiint(imag) & 0x7fffffff);
        const u32 root = 2u * max(bits - ((1023 + TOP) << 20), -(512 << 20)) + ((127 + TOP) << 23);
        const float size = ROOTED ? __uint_as_float(root) : PARTS == 1 ? fabsf(x) : sqrtf(x * x + y * y);
        const bool is_zero = strip.value[i].part[0] == 0 && strip.value[i].part[PARTS - 1] == 0;
        return is_zero ? 0 : __float_as_uint(fmaxf(size, LEAST));
    };
    const auto word = [&](int i) { return __byte_perm(magnitude(2 * i), magnitude(2 * i + 1), 0x7632); };
    place.chunks *= 2, place.chunk *= 2;
#pragma unroll
    for (int w = 0; w < OWNED / 2; w += 4, ++place.chunk)
        __stcs(Destination(place, side.planes, 1).first, make_uint4(word(w), word(w + 1), word(w + 2), word(w + 3)));
}

constexpr int MAGNITUDE_BLOCKS = BALANCED ? 1 : 3;

extern "C" __global__ __launch_bounds__(THREADS, MAGNITUDE_BLOCKS) void encode_magnitudes(
    const __grid_constant__ Encode encode) {
    write_magnitudes<false>(encode);
}

extern "C" __global__ __launch_bounds__(THREADS, MAGNITUDE_BLOCKS) void encode_roots(
    const __grid_constant__ Encode encode) {
    write_magnitudes<true>(encode);
}
#endif
