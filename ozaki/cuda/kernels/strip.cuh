// Measure and encode read an operand in strips. A block takes 32 rows by 128 columns, and eight adjacent threads
// share a row. A warp then touches whole 32-byte sectors whether rows or columns are adjacent in memory.
//
// The macro ELEMENT is the operand's type. BALANCED says whether column t is multiplied by 2^shifts[t], and
// STRUCTURED whether only one triangle is read.
#pragma once
#include "gate.cuh"
#include "rows.cuh"

using Element = ELEMENT;
constexpr int PARTS = Element::PARTS;
constexpr int STRIP_ROWS = 32, SHARERS = 8, OWNED = CHUNK / SHARERS;
constexpr int THREADS = STRIP_ROWS * SHARERS;

// Returns x · 2^n. It takes two steps, since 2^n itself may be out of range.
__device__ __forceinline__ double times_power_of_two(double x, int n) {
    n = max(-2044, min(n, 2044));
    const int half = n >> 1;
    return x * __hiloint2double((half + 1023) << 20, 0) * __hiloint2double((n - half + 1023) << 20, 0);
}

// Describes a window of a factor, with the records of its rows and the shifts of its columns.
struct Panel {
    View view;
    Table rows;
    const int* shifts;
};

// Lets one launch serve both factors. The blocks from `split` on take the second.
template <class Side> struct Sides {
    i64 split;
    Side sides[2];

    __device__ __forceinline__ const Side& of(u32 block) const { return sides[block >= u32(split)]; }
    // Returns a block's number among those that take the same factor.
    __device__ __forceinline__ u32 within(u32 block) const { return block >= u32(split) ? block - u32(split) : block; }
};

// Finds a thread's matrix, row and chunk when the blocks cover the first `rows` by `columns` of each matrix.
// `sharer` is its number among the threads that share the row.
struct Place {
    u32 matrix = 0, strips, chunks, row, chunk, sharer;

    __device__ __forceinline__ Place(const View& view, u32 block) : Place(view, block, view.rows, view.columns) {}

    __device__ __forceinline__ Place(const View& view, u32 block, u32 rows, u32 columns)
        : strips(ceil_div(rows, STRIP_ROWS)), chunks(ceil_div(columns, CHUNK)) {
        // Consecutive blocks walk along whichever direction is adjacent in memory.
        if (view.matrices > 1) matrix = block / (strips * chunks);
        const u32 place = block - matrix * strips * chunks;
        const bool down = view.row_axes.stride[0] == sizeof(Element);
        const u32 period = down ? strips : chunks, slow = place / period, fast = place - slow * period;
        chunk = down ? slow : fast;
        row = (down ? fast : slow) * STRIP_ROWS + threadIdx.x / SHARERS;
        sharer = threadIdx.x % SHARERS;
    }
};

// Loads one thread's share of the block, which is columns sharer, sharer + 8, ... of one row. Columns past the end
// are zero, and rows past the end repeat the last.
struct Strip : Place {
    Element value[OWNED];
    const int* shifts;

    __device__ __forceinline__ Strip(const View& view, const Place& place, const int* column_shifts) : Place(place) {
        __shared__ i64 offsets[CHUNK];
        __shared__ int chunk_shifts[CHUNK];
        shifts = chunk_shifts + sharer;

        const int columns = view.rows_of(matrix) > 0 ? view.columns_of(matrix) - int(chunk * CHUNK) : 0;
        const int own = min(int(row), view.rows_of(matrix) - 1);
        if (STRUCTURED && !BALANCED && columns >= CHUNK && read_off_diagonal(view, own)) return;
        const char* start = view.row_address(matrix, own);
        if (!STRUCTURED && !BALANCED && !view.members && view.column_axes.count == 1 && columns >= CHUNK) {
            const i64 stride = view.column_axes.stride[0];
            start += (view.first_column + chunk * CHUNK + sharer) * stride;
#pragma unroll
            for (int i = 0; i < OWNED; ++i, start += SHARERS * stride)
                value[i] = *reinterpret_cast<const Element*>(start);
            return;
        }

        __syncthreads();  // An earlier strip may still be reading the tables.
        if (int(threadIdx.x) < min(columns, CHUNK)) {
            const u32 column = chunk * CHUNK + threadIdx.x;
            offsets[threadIdx.x] = view.column_offset(matrix, column);
            if (BALANCED) chunk_shifts[threadIdx.x] = column_shifts[view.first_column + column];
        } else if (threadIdx.x < CHUNK) {
            offsets[threadIdx.x] = chunk_shifts[threadIdx.x] = 0;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const auto* address = reinterpret_cast<const Element*>(start + offsets[sharer + i * SHARERS]);
            value[i] = i * SHARERS >= columns - int(sharer) ? Element{}
                       : STRUCTURED ? view.entry<Element>(own, chunk * CHUNK + sharer + i * SHARERS)
                                    : *address;
        }
    }

    // Reads a block that lies wholly on one side of the diagonal. For any other it reads nothing and returns false.
    __device__ __forceinline__ bool read_off_diagonal(const View& view, u32 own) {
        const u32 top = row - threadIdx.x / SHARERS, left = chunk * CHUNK;
        const int first = view.depth(top + STRIP_ROWS - 1, left), last = view.depth(top, left + CHUNK - 1);
        const bool mirrored = max(first, last) < 0;
        if (!mirrored && min(first, last) <= 0) return false;
        const bool is_zero = mirrored && view.structure >= TRIANGULAR;
        const bool negates = mirrored && view.structure == HERMITIAN;
        const char* start = view.address(own, left + sharer, mirrored);
        const i64 stride = mirrored ? view.row_axes.stride[0] : view.column_axes.stride[0];
#pragma unroll
        for (int i = 0; i < OWNED; ++i, start += SHARERS * stride)
            value[i] = is_zero ? Element{} : *reinterpret_cast<const Element*>(start);
#pragma unroll
        for (int i = 0; i < OWNED; ++i)
            if (PARTS == 2 && negates) value[i].part[PARTS - 1] = -value[i].part[PARTS - 1];
        return true;
    }

    __device__ __forceinline__ int shift(int i) const { return BALANCED ? shifts[i * SHARERS] : 0; }

    // Returns one part of the thread's entry i, balanced and multiplied by 2^exponent.
    __device__ __forceinline__ double scaled(int i, int part, int exponent) const {
        return times_power_of_two(value[i].part[part], exponent + shift(i));
    }

    // Returns a lower bound of |value| · 2^exponent. Below 2048 it is short by less than 1 (real) or 3 (complex).
    __device__ __forceinline__ u32 magnitude(int i, int exponent) const {
        const u32 first = min(__double2uint_rz(fabs(scaled(i, 0, exponent))), 2047u);
        if (PARTS == 1) return first;
        const u32 second = min(__double2uint_rz(fabs(scaled(i, PARTS - 1, exponent))), 2047u);
        const u32 square = first * first + second * second;
        const u32 root = __float2uint_rn(square * rsqrtf(square + 0.25f));  // It is the root's floor, or one more.
        return root - (root * root > square);
    }
};
