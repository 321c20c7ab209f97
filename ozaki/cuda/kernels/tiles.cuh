// The multiply kernels share this code, which lists the tiles and the terms of each, and stores their sums.
//
// The macro WIDE says that sums are kept whole, and not reduced by their modulus. MAGNITUDES says that the planes
// hold the proof's BF16 numbers. STRASSEN says that they are the operands of Strassen's products, so that a tile
// stands for the same tile of all four quadrants.
#pragma once
#include "gate.cuh"
#include "residue.cuh"
#include "rows.cuh"
#include "sums.cuh"

// Locates one factor's planes, as encode.cu writes them. A tile may read past the last row; those sums are dropped.
struct Planes {
    const char* data;
    i64 chunk_stride, plane_stride, matrix_stride, forms, digits;
    Axes matrix_axes;  // These lead from a matrix of the result to this factor's.
    Table rows;

    __device__ __forceinline__ u64 occupancy(u32 matrix, u32 row) const {
        return rows.occupancy_around(matrix_axes.offset(matrix), row);
    }
};

// Describes one output plane of each diagonal of digits: the forms that are multiplied, and the modulus that reduces
// their sum. It mirrors schemes/scheme.py.
struct Sum {
    Modulus modulus;
    u32 weights, bias;  // These are 256^i mod p for the bytes of an accumulator, and -2^31 mod p.
    u8 pairs, left_form[2], right_form[2], padding[3];
};

// This is the argument of the multiply kernels.
struct Product {
    Gate gate;
    Planes left, right;
    Sums out;
    i64 matrices, first_chunk, chunks;  // Unless it starts at chunk 0 of k, a launch adds to the earlier sums.
    i64 triangle;  // This is 1 or -1 if only the upper or lower triangle of a square is wanted.
    i64 lowest_diagonal, sum_count;
    Sum sums[96];
};

// Locates a square of SIDE x SIDE entries of one output plane.
template <int SIDE> struct Tile {
    u32 matrix, plane, row, column;
    bool wanted;

    // Returns how many tiles a plane has down and across. A triangle is folded into a rectangle, in which its
    // row r shares a line with its row n - 1 - r.
    static __device__ __forceinline__ uint2 grid(const Product& product) {
        constexpr u32 SPAN = STRASSEN ? 2 * SIDE : SIDE;
        const u32 down = ceil_div(product.out.rows, SPAN), across = ceil_div(product.out.groups, SPAN / GROUP);
        return product.triangle ? make_uint2((down + 1) / 2, down + 1) : make_uint2(down, across);
    }

    static __device__ __forceinline__ u32 count(const Product& product) {
        return grid(product).x * grid(product).y * u32(product.out.planes * product.matrices);
    }

    // Tiles run down bands of a few rows, so that those in flight share their operands in L2.
    __device__ __forceinline__ Tile(const Product& product, u32 index) {
        constexpr u32 BAND = 2048 / SIDE;
        const u32 down = grid(product).x, across = grid(product).y;
        const u32 layer = index / (down * across), place = index - layer * down * across;
        matrix = layer / u32(product.out.planes), plane = layer - matrix * u32(product.out.planes);
        const u32 band = place / (BAND * across), within = place - band * BAND * across;
        const u32 height = min(BAND, down - band * BAND), step = within / height;
        u32 y = band * BAND + within - step * height, x = band % 2 ? across - 1 - step : step;
        wanted = true;
        if (product.triangle && x > y) {
            wanted = across - 2 - y != y;
            y = across - 2 - y, x = across - 1 - x;
        }
        row = (product.triangle > 0 ? x : y) * SIDE, column = (product.triangle > 0 ? y : x) * SIDE;
    }

    // Returns the chunks in which neither factor is all zero. If there are none, the first is multiplied all the same.
    __device__ __forceinline__ Occupied chunks(const Product& product) const {
        if (STRASSEN) return {~0ull, 0, u32(product.chunks), 31};
        const u64 both = product.left.occupancy(matrix, row) & product.right.occupancy(matrix, column);
        return {both, u32(product.first_chunk), u32(product.chunks), u32(product.left.rows.shift) + MAGNITUDES};
    }
};

// Lists the pairs of planes whose products add up to one output plane.
struct Terms {
    const Sum& sum;
    int diagonal, first_digit, count;

    __device__ __forceinline__ Terms(const Product& product, u32 plane)
        : sum(product.sums[plane % u32(product.sum_count)]) {
        diagonal = product.lowest_diagonal + plane / u32(product.sum_count);
        first_digit = max(0, diagonal - int(product.right.digits) + 1);
        count = (min(diagonal, int(product.left.digits) - 1) - first_digit + 1) * sum.pairs;
        if (STRASSEN) count = product.left.digits;  // Strassen's operands are stored as if they were digits.
    }

    // These two return the address of a row in the first chunk of one term's left plane, and of its right plane.
    __device__ __forceinline__ const char* left(const Product& product, int term, u32 matrix, u32 row) const {
        if (STRASSEN) return start(product.left, term, sum.left_form[0], matrix, row);
        return start(product.left, first_digit + term / sum.pairs, sum.left_form[term % sum.pairs], matrix, row);
    }
    __device__ __forceinline__ const char* right(const Product& product, int term, u32 matrix, u32 row) const {
        if (STRASSEN) return start(product.right, term, sum.right_form[0], matrix, row);
        const int digit = diagonal - first_digit - term / sum.pairs;
        return start(product.right, digit, sum.right_form[term % sum.pairs], matrix, row);
    }

    static __device__ __forceinline__ const char* start(const Planes& planes, int digit, int form, u32 matrix,
                                                        u32 row) {
        const i64 plane = digit * planes.forms + form;
        const char* own = planes.data + planes.matrix_axes.offset(matrix) * planes.matrix_stride;
        return own + plane * planes.plane_stride + i64(row) * CHUNK;
    }
};

// Returns a thread's 16 entries of its row r, plus the bytes of `addend`, as residues in sums.cuh's order.
//
// A warp holds 16 rows by 64 columns. fragments[4j + 2r + e] is the entry in row lane / 4 + 8r and
// column 8j + 2(lane mod 4) + e, as both kinds of tensor-core instruction leave it.
__device__ __forceinline__ uint4 residues(const Sum& sum, const int* fragments, int r, uint4 addend) {
    const auto reduced = [&](int word, u32 old) {
        u32 bytes[4];
#pragma unroll
        for (int b = 0; b < 4; ++b) {
            const u32 entry = fragments[16 * (word % 2) + 4 * b + 2 * r + word / 2] ^ 1u << 31;
            bytes[b] = sum.modulus.remainder(dp4a(entry, sum.weights, sum.bias + (old >> 8 * b & 255)));
        }
        return packed(bytes);
    };
    return make_uint4(reduced(0, addend.x), reduced(1, addend.y), reduced(2, addend.z), reduced(3, addend.w));
}

#if MAGNITUDES
using Stored = float;
#elif WIDE
using Stored = i64;
#else
using Stored = u8;
#endif

// Stores a warp's 16 rows of sums. Rows past the last land in the padding of their square.
struct Outlet {
    char* first;
    u32 group_bytes;
    int groups;
    bool accumulate;

    __device__ __forceinline__ Outlet(const Product& product, u32 matrix, u32 plane, u32 row, u32 group) {
        const Sums& out = product.out;
        const u32 lane = threadIdx.x % 32;
        first = reinterpret_cast<char*>(out.at<Stored>(matrix, plane, group, row + lane / 4)) +
                lane % 4 * (MAGNITUDES ? 8 : 16);
        group_bytes = u32(out.planes) * PLANE_STRIDE * sizeof(Stored);
        groups = row < out.rows ? int(out.groups) - int(group) : 0;
        accumulate = product.first_chunk;
    }

    // Returns the address of this thread's first piece of its row r in a group.
    template <class Piece> __device__ __forceinline__ Piece* piece(int group, int r) const {
        return reinterpret_cast<Piece*>(first + group * group_bytes + r * 8 * GROUP * sizeof(Stored));
    }

    // Loads the earlier sums into the accumulators, or zeros if there are none. Floats must be taken up before the
    // multiplications, or a cut along k would change how they round.
    template <int GROUPS> __device__ __forceinline__ void resume(int* fragments) const {
#pragma unroll
        for (int i = 0; i < 16 * GROUPS; ++i) {
            const int2 old = accumulate && i / 16 < groups ? piece<int2>(i / 16, i % 2)[i % 16 / 2 * 4] : int2{};
            fragments[2 * i] = old.x, fragments[2 * i + 1] = old.y;
        }
    }

    // Stores GROUPS groups of accumulators. Integer sums are added to any earlier ones, and reduced unless WIDE.
    template <int GROUPS> __device__ __forceinline__ void store(const Sum& sum, const int* fragments) const {
        if (!WIDE && !accumulate && groups >= GROUPS) {  // The usual case runs without a branch.
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; ++i)
                __stcs(piece<uint4>(i / 2, i % 2), residues(sum, fragments + i / 2 * 32, i % 2, uint4{}));
            return;
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; ++i) {
            if (i / 2 >= groups) break;
            if (!WIDE) {
                uint4& target = *piece<uint4>(i / 2, i % 2);
                target = residues(sum, fragments + i / 2 * 32, i % 2, accumulate ? target : uint4{});
                continue;
            }
            const int* entries = fragments + i / 2 * 32 + i % 2 * 2;
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                if (MAGNITUDES) {
                    piece<int2>(i / 2, i % 2)[4 * j] = make_int2(entries[4 * j], entries[4 * j + 1]);
                    continue;
                }
                longlong2& target = piece<longlong2>(i / 2, i % 2)[4 * j];
                const longlong2 old = accumulate ? target : make_longlong2(0, 0);
                target = make_longlong2(old.x + entries[4 * j], old.y + entries[4 * j + 1]);
            }
        }
    }
};
