// The encode kernels share this code, which turns integers into planes of bytes.
//
// A plane is stored as [chunk of 128 columns][row][128 bytes], with the 16-byte pieces of row r
// permuted by r mod 8. That is the tensor cores' swizzled layout, so a tile is one contiguous copy.
// For cuBLAS it is plain instead: [row][chunk][128 bytes].
// The order of the columns within a chunk is ours to choose, as both factors get the same one.
//
// The macro WORDS is the number of 32-bit words in a digit, and FORMS fills the table `forms` below.
#pragma once
#include "integer.cuh"
#include "residue.cuh"
#include "strip.cuh"

// A digit is held with OFFSET added to its highest word, which makes all its words unsigned.
using Digit = Integer<WORDS>;
constexpr u32 OFFSET = 1u << 31;
constexpr u32 REFLECT = 0x7f7f7f7f;  // Flipping these bits makes each byte r the signed 127 - r.

// Says how one plane's bytes follow from a digit. The plane holds x = a·Re + b·Im as 127 - (127 - x) mod p, so byte i
// of a part has the weight -a·256^i or -b·256^i.
struct Form {
    u32 weights[PARTS][WORDS];
    u32 bias;            // This undoes the offset, and adds 127.
    u32 conjugate_bias;  // This is 0 unless the next form is a·Re - b·Im. It also keeps that difference positive.
    Modulus modulus;

    // Returns `sum` plus the bytes of one part, each times its weight.
    __device__ __forceinline__ u32 weighted(const Digit (&parts)[PARTS], int part, u32 sum) const {
#pragma unroll
        for (int w = 0; w < WORDS; ++w) sum = dp4a(parts[part].word[w], weights[part][w], sum);
        return sum;
    }
};
__constant__ Form forms[] = {FORMS};

// Describes the window of one factor that is encoded, and the planes that it goes to.
struct Encoded {
    Panel panel;
    Scaling scaling;
    i64 digits, forms, stored_rows;
    i64 complete;  // If this is set, even the blocks that multiply will skip are written.
    i64 plain;
    uint4* planes;

    // Returns whether a block is all zeros and can be left unwritten. The first chunk never is, because a tile with
    // no occupied chunk multiplies that one.
    __device__ __forceinline__ bool skips(const Place& place) const {
        const u32 bit = (u32(panel.view.first_column) / CHUNK + place.chunk) >> panel.rows.shift;
        return !(panel.rows.occupancy_around(place.matrix, place.row) >> bit & 1) && place.chunk && !complete;
    }
};

struct Encode {
    Gate gate;
    Sides<Encoded> factors;

    // The blocks run backwards, so that what measure read last is still in the cache.
    __device__ __forceinline__ const Encoded& side() const { return factors.of(gridDim.x - 1 - blockIdx.x); }
    __device__ __forceinline__ u32 block() const { return factors.within(gridDim.x - 1 - blockIdx.x); }
};

// Locates a thread's 16 bytes in each of a matrix's `count` planes.
struct Destination {
    uint4* first;
    i64 plane_stride;

    __device__ __forceinline__ Destination(const Place& place, uint4* planes, i64 count, bool plain = false) {
        const i64 pitch = place.strips * STRIP_ROWS;
        plane_stride = place.chunks * pitch * SHARERS;
        const i64 within = plain ? (i64(place.row) * place.chunks + place.chunk) * SHARERS + place.sharer
                                 : (place.chunk * pitch + place.row) * SHARERS + (place.sharer ^ place.row % 8);
        first = planes + place.matrix * count * plane_stride + within;
    }

    // Stores byte(0) to byte(15), with the bits of `flip` inverted in each word.
    template <class Byte> static __device__ __forceinline__ void write(uint4* target, u32 flip, Byte byte) {
        u32 words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w)
            words[w] = packed({byte(4 * w), byte(4 * w + 1), byte(4 * w + 2), byte(4 * w + 3)}) ^ flip;
        __stcs(target, make_uint4(words[0], words[1], words[2], words[3]));
    }

    // Writes the planes of one digit, or of the operand of one of Strassen's products.
    __device__ __forceinline__ void write_forms(int number, int form_count, const Digit (&digits)[OWNED][PARTS]) const {
        uint4* target = first + number * form_count * plane_stride;
#pragma unroll 1
        for (int f = 0; f < form_count; ++f, target += plane_stride) {
            const Form form = forms[f];
            if (PARTS == 1 || !form.conjugate_bias || f + 1 == form_count) {
                write(target, REFLECT, [&](int i) {
                    const u32 real = form.weighted(digits[i], 0, form.bias);
                    return form.modulus.remainder(PARTS == 1 ? real : form.weighted(digits[i], PARTS - 1, real));
                });
                continue;
            }
            // The two forms of 2M share their weighted parts, which are most of the work.
            u32 differences[OWNED];
            write(target, REFLECT, [&](int i) {
                const u32 real = form.weighted(digits[i], 0, form.bias), imag = form.weighted(digits[i], PARTS - 1, 0);
                differences[i] = real - imag + form.conjugate_bias;
                return form.modulus.remainder(real + imag);
            });
            ++f, target += plane_stride;
            write(target, REFLECT, [&](int i) { return form.modulus.remainder(differences[i]); });
        }
    }
};

// Returns x rounded to the nearest integer, with ties to even.
__device__ __forceinline__ Integer<WORDS> nearest_integer(double x) {
    int shift = 0;
    if (WORDS > 2) {
        shift = max((__double2hiint(x) >> 20 & 0x7ff) - 1023 - 61, 0);
        x = __hiloint2double(__double2hiint(x) - (shift << 20), __double2loint(x));
    }
    const i64 head = WORDS == 1 ? __double2int_rn(x) : __double2ll_rn(x);
    Integer<WORDS> integer;
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
        const int below = 32 * w - shift;
        integer.word[w] = below >= 0 ? u32(head >> min(below, 63)) : below > -32 ? u32(head) << -below : 0;
    }
    return integer;
}

// Returns -1 or 1.
__device__ __forceinline__ double unit_with_sign(bool negative) {
    return __hiloint2double(0x3ff00000 | u32(negative) << 31, 0);
}
