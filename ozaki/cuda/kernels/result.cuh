// Decode and repair share this code, which decides which of them writes an entry, and applies the epilogue. The
// reference is cpu/result.py.
//
// The macro RESULT is the result's type. PLAIN says that there is no epilogue, triangle or level to heed.
#pragma once
#include "instructions.cuh"
#include "rows.cuh"

using Result = RESULT;
using Real = Result::Real;
constexpr int PARTS = Result::PARTS;

enum Activation { NO_ACTIVATION, RELU, GELU };

// Says where a block's entries go, and what is applied to them on the way.
struct Target {
    View out, addend, bias;  // The last two have null data if they are absent.
    double alpha[2], beta[2];  // Each run writes these.
    i64 activation, hermitian;
    i64 mirrored;  // In this second half of a rank-2k update beta is 1, and a Hermitian product is conjugated.
    i64 triangle;  // This is 1 or -1 if only the upper or lower triangle is written.
    i64 lead;      // The window's first column is this far to the right of the diagonal.
    Table left_rows, right_rows;
    Axes left_matrix, right_matrix;  // These lead from a matrix of the result to those of its factors.
    Levels levels;                   // Its data is null if all entries are proved.
    i64 level;                       // Entries above this level are repaired.
};

// A line is NONFINITE if its row of a factor holds an Inf or NaN, and OUTSIDE if it lies past the result's edge.
enum State { FINITE, NONFINITE, OUTSIDE };

// Describes a row or a column of a tile of the result. An entry's addresses and exponent are the sums of its two
// lines' fields.
struct alignas(16) Line {
    i64 out;
    int state, exponent;
    i64 addend, bias, level;
    int index;
};

// These two describe a row and a column of the result, and copy the record of the factor's row to `measured`.
__device__ __forceinline__ Line row_line(const Target& target, u32 matrix, u32 row, Row& measured) {
    const auto address = [&](const View& view) { return !PLAIN && view.data ? i64(view.row_address(matrix, row)) : 0; };
    if (int(row) >= target.out.rows_of(matrix)) return {0, OUTSIDE};
    measured = target.left_rows.at(target.left_matrix.offset(matrix), row);
    const i64 level = PLAIN ? 0 : matrix * target.levels.matrix_stride + row * target.levels.row_stride;
    const i64 out = i64(target.out.row_address(matrix, row));
    return {out, int(measured.nonfinite), 0, address(target.addend), address(target.bias), level, int(row)};
}

__device__ __forceinline__ Line column_line(const Target& target, u32 matrix, u32 column, Row& measured) {
    const auto offset = [&](const View& view) { return !PLAIN && view.data ? view.column_offset(matrix, column) : 0; };
    if (int(column) >= target.out.columns_of(matrix)) return {0, OUTSIDE};
    measured = target.right_rows.at(target.right_matrix.offset(matrix), column);
    const i64 out = target.out.column_offset(matrix, column);
    return {out,    int(measured.nonfinite),  0, offset(target.addend), offset(target.bias),
            column, int(target.lead + column)};
}

template <class Value> __device__ __forceinline__ void add(Value& sum, const Value& term) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) sum.part[part] += term.part[part];
}

// Stands for the entry of the result in which a row and a column meet.
struct Entry {
    const Target& target;
    const Line &row, &column;

    __device__ __forceinline__ bool in_triangle() const {
        return PLAIN || int(target.triangle) * (column.index - row.index) >= 0;
    }
    // These two return whether decode writes the entry, and whether repair does.
    __device__ __forceinline__ bool decoded() const {
        if ((row.state | column.state) != FINITE || !in_triangle()) return false;
        return PLAIN || !target.levels.data || target.levels.data[row.level + column.level] <= int(target.level);
    }
    __device__ __forceinline__ bool repaired() const {
        return (row.state | column.state) < OUTSIDE && in_triangle() && !decoded();
    }

    __device__ __forceinline__ Result addend() const {
        return target.addend.data ? *reinterpret_cast<const Result*>(row.addend + column.addend) : Result{};
    }

    __device__ __forceinline__ void prefetch_addend() const {
        if (!PLAIN && target.addend.data && (row.state | column.state) == FINITE && in_triangle())
            prefetch(reinterpret_cast<const Result*>(row.addend + column.addend));
    }

    // Returns alpha·product + beta·addend.
    __device__ __forceinline__ Result combined(Result product) const {
        if (PLAIN) return product;
        Result value = times(target.alpha, product);
        if (PARTS == 2 && target.mirrored && target.hermitian) value.part[PARTS - 1] = -value.part[PARTS - 1];
        if (target.addend.data) add(value, target.mirrored ? addend() : times(target.beta, addend()));
        return value;
    }

    // Adds the bias, applies the activation, and writes the entry.
    __device__ __forceinline__ void store(Result value) const {
        if (!PLAIN) {
            if (target.bias.data) add(value, *reinterpret_cast<const Result*>(row.bias + column.bias));
            Real& x = value.part[0];
            if (target.activation == RELU) x = x < 0 ? 0 : x;
            if (target.activation == GELU) x = Real(0.5) * erfc(x * Real(-0.70710678118654752440)) * x;
            if (PARTS == 2 && target.hermitian && row.index == column.index) value.part[PARTS - 1] = 0;
        }
        // A store that is not known to be global would make the compiler read the lines again.
        *static_cast<Result*>(__cvta_global_to_generic(row.out + column.out)) = value;
    }

    // Returns factor·x. A real factor scales each part alone.
    static __device__ __forceinline__ Result times(const double (&factor)[2], const Result& x) {
        const Real real = factor[0], imag = factor[1];
        Result result = x;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            if (real != 1) result.part[part] *= real;
            if (PARTS == 2 && imag != 0) result.part[part] += (part ? imag : -imag) * x.part[PARTS - 1 - part];
        }
        return result;
    }
};
