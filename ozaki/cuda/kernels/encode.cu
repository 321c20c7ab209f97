// Encode: scale each row, round it to integers and write planes of bytes. Twin: cpu/encode.py.
//
// A plane is stored as [chunk of 128 columns][row][128 bytes], with the 16-byte pieces of row r
// permuted by r mod 8. That is the tensor cores' swizzled layout, so a tile is one contiguous copy.
// The order of the columns within a chunk is ours to choose, as both factors get the same one.
//
// Macros: WORDS, 32-bit words in a digit; DIGIT_BITS, or 0 for a single digit; FORMS, the table below.
#include "residue.cuh"
#include "strip.cuh"

// Blocks on a multiprocessor, which limits the registers.
constexpr int ENCODE_BLOCKS = DIGIT_BITS || BALANCED ? 1 : WORDS > 2 ? 2 / PARTS : 4 / PARTS;

// A plane holds (a·Re + b·Im) mod p. Byte i of a part counts a·256^i or b·256^i, reduced mod p.
struct Form {
    u32 weights[PARTS][WORDS];
    u32 bias;  // undoes the offset that made the words unsigned, and adds 128
    Modulus modulus;
};
__constant__ Form forms[] = {FORMS};

struct Destination {
    uint4* next;
    i64 plane_stride;

    __device__ __forceinline__ Destination(const View& view, const Strip& strip, uint4* planes, i64 count) {
        const i64 pitch = ceil_div(view.rows, STRIP_ROWS) * STRIP_ROWS;
        plane_stride = strip.chunks * pitch * SHARERS;
        next = planes + strip.matrix * count * plane_stride + (strip.chunk * pitch + strip.row) * SHARERS +
               (strip.sharer ^ strip.row % 8);
    }

    template <class Byte> __device__ __forceinline__ void write(u32 flip, Byte byte) {
        u32 words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w)
            words[w] = packed({byte(4 * w), byte(4 * w + 1), byte(4 * w + 2), byte(4 * w + 3)}) ^ flip;
        __stcs(next, make_uint4(words[0], words[1], words[2], words[3]));
        next += plane_stride;
    }
};

// The integer nearest to x, plus 2^(32·WORDS - 1).
__device__ __forceinline__ void to_words(double x, u32 (&words)[WORDS]) {
    int shift = 0;
    if (WORDS > 2) {
        shift = max((__double2hiint(x) >> 20 & 0x7ff) - 1023 - 61, 0);
        x = __hiloint2double(__double2hiint(x) - (shift << 20), __double2loint(x));
    }
    const i64 head = WORDS == 1 ? __double2int_rn(x) : __double2ll_rn(x);
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
        const int below = 32 * w - shift;
        words[w] = below >= 0 ? u32(head >> min(below, 63)) : below > -32 ? u32(head) << -below : 0;
    }
    words[WORDS - 1] ^= 1u << 31;
}

// Removes and returns the lowest digit of an integer, in [-base/2, base/2). Every step is exact.
__device__ __forceinline__ double take_digit(double& integer) {
    const double base = times_power_of_two(1, DIGIT_BITS);
    const double rest = rint(integer * times_power_of_two(1, -DIGIT_BITS)), digit = integer - rest * base;
    const bool carry = digit == base / 2;
    integer = carry ? rest + 1 : rest;
    return carry ? -digit : digit;
}

extern "C" __global__ __launch_bounds__(THREADS, ENCODE_BLOCKS) void encode(const __grid_constant__ View view,
                                                             const int* shifts, Table<Row> rows,
                                                             Scaling scaling, i64 digits, i64 form_count,
                                                             uint4* planes) {
    const Strip strip(view, shifts);
    const int exponent = strip.row < view.rows ? scaling.exponent(rows.at(strip.matrix, strip.row)) : 0;
    Destination destination(view, strip, planes, digits * form_count);

    const double imaginary_sign = __hiloint2double(0x3ff00000 | u32(view.conjugate) << 31, 0);
    double rest[OWNED][PARTS];
#pragma unroll
    for (int i = 0; i < OWNED * PARTS; ++i) {
        const double x = strip.scaled(i / PARTS, i % PARTS, exponent) * (i % PARTS ? imaginary_sign : 1);
        rest[i / PARTS][i % PARTS] = DIGIT_BITS ? rint(x) : x;
    }

#pragma unroll 1
    for (int digit = 0; digit < (DIGIT_BITS ? int(digits) : 1); ++digit) {
        u32 words[OWNED][PARTS][WORDS];
#pragma unroll
        for (int i = 0; i < OWNED * PARTS; ++i) {
            double& x = rest[i / PARTS][i % PARTS];
            to_words(DIGIT_BITS ? take_digit(x) : x, words[i / PARTS][i % PARTS]);
        }
#pragma unroll 1
        for (int f = 0; f < int(form_count); ++f) {
            const Form form = forms[f];
            destination.write(0x80808080, [&](int i) {
                u32 sum = form.bias;
#pragma unroll
                for (int w = 0; w < PARTS * WORDS; ++w)
                    sum = __dp4a(words[i][w / WORDS][w % WORDS], form.weights[w / WORDS][w % WORDS], sum);
                return form.modulus.remainder(sum);
            });
        }
    }
}

// The proof's operand: one plane of magnitudes, rounded down to the row's unit and clipped at 127.
extern "C" __global__ __launch_bounds__(THREADS) void encode_magnitudes(const __grid_constant__ View view,
                                                                        const int* shifts, Table<Row> rows,
                                                                        uint4* planes) {
    const Strip strip(view, shifts);
    const int unit = strip.row < view.rows ? rows.at(strip.matrix, strip.row).unit : 0;
    Destination(view, strip, planes, 1).write(0, [&](int i) { return min(strip.magnitude(i, 4 - unit) >> 4, 127u); });
}
