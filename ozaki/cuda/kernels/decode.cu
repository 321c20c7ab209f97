// Decode rebuilds each entry's integer from its sums, rounds it once and stores it. The reference is cpu/decode.py.
//
// A variant serves a run of numbers of moduli. It has the shape of the greatest, and a table for each, which its
// argument chooses. It takes these macros:
//   FEWEST_SUMS, SUMS            the least and the most planes in each diagonal of digits
//   DIAGONALS, DIGIT_BITS        diagonals, and the bits between them
//   RESULT_BITS                  bits that hold the whole integer
//   LIMBS                        16-bit limbs for P, the product of the moduli; 0 if the sums are wide
//   PAIRS                        pairs of terms in each part
//   TERMS, TABLES, WEIGHTS       the tables below
//   FUSED                        whether alpha and beta, being powers of two, go in before the rounding
//   THREADS                      threads in a block, at least 128
//
// A block takes a square of 64 x 64, and each of its warps two rows at a time.
#include "gate.cuh"
#include "instructions.cuh"
#include "integer.cuh"
#include "result.cuh"
#include "sums.cuh"

constexpr int SIDE = GROUP, WORDS = (RESULT_BITS + 31) / 32;
constexpr int OWNED = 4;  // A thread takes columns c, c + 8, c + 16 and c + 24 of a row.
constexpr int ROWS_AT_ONCE = THREADS * OWNED / SIDE;
// This many blocks must fit on a multiprocessor; 0 leaves it open.
constexpr int BLOCKS = THREADS > 128 || PARTS > 1 || WORDS > 5 ? 0 : WORDS > 4 ? 8 : 9;

// These return which of its warp's two rows a thread takes, and the column of its entry i. In sums.cuh's order, the
// lanes' residues are consecutive words.
__device__ __forceinline__ u32 own_row() { return threadIdx.x % 32 / 16; }
__device__ __forceinline__ u32 own_column(int i) { return threadIdx.x % 2 * 32 + 8 * i + threadIdx.x % 16 / 2; }

#if LIMBS
// Describes a residue of one part of the result: sum number `first`, plus `sign` times the next sum.
// Two sums of a modulus are folded like this where their weights are equal or opposite.
struct Term {
    int first, sign;
    u32 modulus;

    // Returns a byte for each of four entries. It is congruent to the residue, but need not be below the modulus.
    __device__ __forceinline__ u32 bytes(const u32 (&sums)[SUMS]) const {
        if (!sign) return sums[first];
        const u32 a = sums[first], b = sign > 0 ? sums[first + 1] : modulus * 0x01010101 - sums[first + 1];
        const u32 sum = a + b;
        if (modulus <= 128) return sum;
        // A byte that carries holds at least 255, so it can spare the modulus, and then it carries no more.
        const u32 carries = ((a & b) | ((a | b) & ~sum)) >> 7 & 0x01010101;
        return sum - carries * modulus;
    }
};

// Holds one 16-bit limb of the constants of the Chinese remainder theorem. Terms that a scheme lacks have no weight.
struct alignas(16) Limb {
    u32 weights[PAIRS];  // Each word has those of a pair of terms.
    int negated_product;
};

// A scheme's table has the limbs of each part from the lowest up, and then one that holds the weights over P. The
// weights and P are multiplied by the power of two that makes P fill the limbs, and so the integers are too.
using LimbTable = Limb[PARTS][LIMBS + 1];
__device__ const LimbTable tables[] = {TABLES};
__shared__ LimbTable table;

// Copies a scheme's table to shared memory. The block must then synchronize.
__device__ __forceinline__ void load_table(u32 number) {
#pragma unroll
    for (u32 i = threadIdx.x; i < sizeof table / sizeof(uint4); i += THREADS)
        reinterpret_cast<uint4*>(table)[i] = reinterpret_cast<const uint4*>(tables[number])[i];
}

// Loads one diagonal's sums for a thread's entries, and rebuilds their integers by the Chinese remainder theorem.
// Each integer is Σ residue·weight - qP. The weights are cut into 16-bit limbs so that one dp2a handles a pair of
// terms, and one more limb, weight / P, gives q.
struct Diagonal {
    using Entry = u8;
    using Value = Integer<(LIMBS + 1) / 2>;
    u32 sums[SUMS];  // Each word has a byte for each entry.

    __device__ __forceinline__ Diagonal(const u8* rows, int count) {
        const u32* first = reinterpret_cast<const u32*>(rows) + threadIdx.x % 32;
#pragma unroll
        for (int s = 0; s < SUMS; ++s)
            sums[s] = s < FEWEST_SUMS || s < count ? __ldcs(first + s * PLANE_STRIDE / OWNED) : 0;
    }

    __device__ __forceinline__ void values(int part, Value (&out)[OWNED]) const {
        static constexpr Term terms[PARTS][PAIRS][2] = {TERMS};
        u32 zipped[PAIRS][OWNED / 2];  // Each entry has half a word.
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
            const u32 x = terms[part][pair][0].bytes(sums), y = terms[part][pair][1].bytes(sums);
            zipped[pair][0] = __byte_perm(x, y, 0x5140), zipped[pair][1] = __byte_perm(x, y, 0x7362);
        }
        const auto weighted = [&](const Limb& limb, int i, u32 sum) {
#pragma unroll
            for (int pair = 0; pair < PAIRS; ++pair) {
                const u32 weight = limb.weights[pair], bytes = zipped[pair][i / 2];
                sum = i % 2 ? dp2a_hi(weight, bytes, sum) : dp2a_lo(weight, bytes, sum);
            }
            return sum;
        };
        // Hiding the index makes the compiler read the table anew for each row, and not hold it all in registers.
        asm volatile("" : "+r"(part));
        const Limb fractions = table[part][LIMBS];
        int quotient[OWNED], carry[OWNED] = {};
#pragma unroll
        for (int i = 0; i < OWNED; ++i) quotient[i] = weighted(fractions, i, 1 << 15) >> 16;
#pragma unroll
        for (int number = 0; number < LIMBS; ++number) {
            const Limb limb = table[part][number];
#pragma unroll
            for (int i = 0; i < OWNED; ++i) {
                const int sum = weighted(limb, i, carry[i] + quotient[i] * limb.negated_product);
                u32& word = out[i].word[number / 2];
                word = number % 2 ? __byte_perm(word, sum, 0x5410) : sum;
                carry[i] = sum >> 16;
            }
        }
    }
};
#else
__device__ __forceinline__ void load_table(u32) {}

// Loads one diagonal's sums for a thread's entries. Wide sums need only be added with their signs.
struct Diagonal {
    using Entry = i64;
    using Value = Integer<2>;
    i64 sums[OWNED][SUMS];

    __device__ __forceinline__ Diagonal(const i64* rows, int) {
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
#pragma unroll
            for (int s = 0; s < SUMS; ++s) sums[i][s] = rows[s * PLANE_STRIDE + own_row() * SIDE + own_column(i)];
        }
    }

    __device__ __forceinline__ void values(int part, Value (&out)[OWNED]) const {
        constexpr int weights[PARTS][SUMS] = {WEIGHTS};
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            i64 value = 0;
#pragma unroll
            for (int s = 0; s < SUMS; ++s) value += weights[part][s] * sums[i][s];
            out[i] = {u32(value), u32(value >> 32)};
        }
    }
};
#endif

// Starts to bring a warp's two rows of residues into L2. They fill one line of each plane.
__device__ __forceinline__ void prefetch_residues(const Diagonal::Entry* rows, int sum_count) {
#pragma unroll
    for (int first = 0; first < DIAGONALS * SUMS; first += 32) {
        const u32 plane = first + threadIdx.x % 32;
        if (LIMBS && plane < DIAGONALS * sum_count) prefetch(rows + plane * PLANE_STRIDE);
    }
}

using Integers = Integer<WORDS>[PARTS];

// Rebuilds the integers of a thread's entries from the sums of its warp's two rows.
__device__ __forceinline__ void rebuild(const Diagonal::Entry* rows, int sum_count, Integers (&integers)[OWNED]) {
#pragma unroll 1
    for (int d = DIAGONALS - 1; d >= 0; --d) {
        const Diagonal diagonal(rows + d * sum_count * PLANE_STRIDE, sum_count);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            Diagonal::Value values[OWNED];
            diagonal.values(part, values);
#pragma unroll
            for (int i = 0; i < OWNED; ++i) {
                Integer<WORDS>& integer = integers[i][part];
                integer = DIAGONALS == 1 ? values[i].shifted<0, WORDS>() : integer.shifted<DIGIT_BITS, WORDS>();
                if (DIAGONALS > 1) integer.add(values[i]);
            }
        }
    }
}

// Scales an entry's integers back and rounds them. If FUSED, alpha and beta times the addend go in first.
__device__ __forceinline__ Result rounded_entry(const Entry& entry, Integers& integers) {
    const int exponent = entry.row.exponent + entry.column.exponent;
    const Target& target = entry.target;
    Result value = FUSED ? entry.addend() : Result{};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        Real& x = value.part[part];
        if (!FUSED) {
            x = rounded<Real>(integers[part], exponent);
            continue;
        }
        const double y = target.beta[0] < 0 ? -x : x;
        integers[part].negate_if(target.alpha[0] < 0);
        const int beta_exponent = target.addend.data ? ilogb(target.beta[0]) : 0;
        x = isfinite(y) ? rounded_sum<Real>(integers[part], exponent + ilogb(target.alpha[0]), y, beta_exponent) : y;
    }
    return value;
}

// Does what `rounded_entry` does, in fewer instructions, and returns whether it could. Rows are scaled to fill the
// range of the moduli, so it usually can: the integers need only reach the top 32 of their bits.
__device__ __forceinline__ bool try_rounding_entry(const Entry& entry, const Integers& integers, Result& value) {
    constexpr int UNUSED = 32 * WORDS - RESULT_BITS;
    if (FUSED || !LIMBS || DIAGONALS > 1) return false;
    const int exponent = entry.row.exponent + entry.column.exponent - UNUSED;
    bool done = true;
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
        done &= try_rounding(integers[part].shifted<UNUSED, WORDS>(), exponent, value.part[part]);
    return done;
}

struct Decode {
    Gate gate;
    Target target;
    Sums sums;
    Scaling left, right;
    i64 lowest_bit;  // This is the exponent of the integers' unit.
    i64 scheme;      // This is the number of its table.
    i64 sum_count;   // So many planes lie in each diagonal.
};

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void decode(const __grid_constant__ Decode decode) {
    if (!decode.gate.opens()) return;
    const Target& target = decode.target;
    const Sums& sums = decode.sums;
    const int sum_count = FEWEST_SUMS == SUMS ? SUMS : decode.sum_count;
    __shared__ Line lines[2 * SIDE];
    const u32 down = ceil_div(sums.rows, SIDE), across = sums.groups;
    const u32 matrix = blockIdx.x / (down * across), group = blockIdx.x % across;
    const u32 first_row = blockIdx.x / across % down * SIDE;
    const i64 above_diagonal = target.lead + group * SIDE - first_row;
    if (!PLAIN && target.triangle * above_diagonal < 0) return;

    const auto* square = sums.at<Diagonal::Entry>(matrix, 0, group, first_row);
    const u32 rows = min(u32(SIDE), u32(sums.rows) - first_row), warp_row = threadIdx.x / 32 * 2;
    prefetch_residues(square + warp_row * SIDE, sum_count);
    load_table(decode.scheme);
    if (threadIdx.x < 2 * SIDE) {
        const bool is_row = threadIdx.x < SIDE;
        Row measured = {};
        Line line = is_row ? row_line(target, matrix, first_row + threadIdx.x, measured)
                           : column_line(target, matrix, group * SIDE + threadIdx.x - SIDE, measured);
        line.exponent = is_row ? decode.lowest_bit - decode.left.exponent(measured) : -decode.right.exponent(measured);
        lines[threadIdx.x] = line;
    }
    __syncthreads();

#pragma unroll 1
    for (u32 row = warp_row; row < rows; row += ROWS_AT_ONCE) {
        const auto entry = [&](int i) { return Entry{target, lines[row + own_row()], lines[SIDE + own_column(i)]}; };
        if (row + ROWS_AT_ONCE < rows) prefetch_residues(square + (row + ROWS_AT_ONCE) * SIDE, sum_count);
#pragma unroll
        for (int i = 0; i < OWNED; ++i) entry(i).prefetch_addend();
        Integers integers[OWNED] = {};
        rebuild(square + row * SIDE, sum_count, integers);

        Result values[OWNED];
        bool all_rounded = true;
#pragma unroll
        for (int i = 0; i < OWNED; ++i) all_rounded &= try_rounding_entry(entry(i), integers[i], values[i]);
        if (!all_rounded) {
#pragma unroll(WORDS > 8 ? 1 : OWNED)
            for (int i = 0; i < OWNED; ++i)
                if (!FUSED || entry(i).decoded()) values[i] = rounded_entry(entry(i), integers[i]);
        }
#pragma unroll(WORDS > 8 ? 1 : OWNED)
        for (int i = 0; i < OWNED; ++i)
            if (entry(i).decoded()) entry(i).store(FUSED ? values[i] : entry(i).combined(values[i]));
    }
}
