// Number types, and strided stacks of matrices as the kernels see them. cuda/structs.py fills in these structs.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Holds a real number, which has one part, or a complex one, which has two.
template <class Part, int COUNT> struct alignas(sizeof(Part) * COUNT) Number {
    using Real = Part;
    static constexpr int PARTS = COUNT;
    Part part[COUNT];
};
using float32 = Number<float, 1>;
using float64 = Number<double, 1>;
using complex64 = Number<float, 2>;
using complex128 = Number<double, 2>;

__device__ __forceinline__ u32 ceil_div(u32 count, u32 group) { return (count + group - 1) / group; }

// Holds several array axes that together act as one index, with the fastest first.
struct Axes {
    i64 count, size[6], stride[6];

    // Returns the offset of an index, in the unit of the strides.
    __device__ __forceinline__ i64 offset(u32 index) const {
        i64 sum = 0;
        int axis = 0;
#pragma unroll 1
        for (; axis + 1 < int(count); ++axis) {
            const u32 outer = index / u32(size[axis]);
            sum += (index - outer * u32(size[axis])) * stride[axis];
            index = outer;
        }
        return sum + index * stride[axis];
    }
};

// Describes one matrix of a group whose shapes differ.
struct Member {
    char* data;
    i64 rows, columns, row_stride, column_stride;
};

// Says how the rest of a square matrix follows from the one triangle that is read. It mirrors core/stack.py.
enum Structure { GENERAL, SYMMETRIC, HERMITIAN, TRIANGULAR, UNIT };

// Describes a window of `matrices` x `rows` x `columns` entries. Indices count from its corner, and strides in bytes.
struct View {
    char* data;
    const Member* members;  // If this is set, the members replace `data` and the axes.
    i64 conjugate, first_matrix, first_row, first_column, matrices, rows, columns;
    i64 structure, triangle;  // The triangle is 1 if the upper one is read, and -1 if the lower.
    Axes matrix_axes, row_axes, column_axes;

    // These two return the window's size in one matrix, which is smaller for a small member of a group.
    __device__ __forceinline__ int rows_of(u32 matrix) const {
        return members ? min(rows, members[first_matrix + matrix].rows - first_row) : rows;
    }
    __device__ __forceinline__ int columns_of(u32 matrix) const {
        return members ? min(columns, members[first_matrix + matrix].columns - first_column) : columns;
    }
    // An entry lies at the address of its row plus the offset of its column.
    __device__ __forceinline__ char* row_address(u32 matrix, u32 row) const {
        matrix += first_matrix, row += first_row;
        if (members) return members[matrix].data + row * members[matrix].row_stride;
        return data + matrix_axes.offset(matrix) + row_axes.offset(row);
    }
    __device__ __forceinline__ i64 column_offset(u32 matrix, u32 column) const {
        column += first_column;
        return members ? column * members[first_matrix + matrix].column_stride : column_axes.offset(column);
    }

    // The remaining methods are for a structured matrix. Their reference is core/windows.py.

    // Returns how far an entry is from the diagonal. It is negative outside the stored triangle.
    __device__ __forceinline__ int depth(u32 row, u32 column) const {
        return int(triangle) * (int(first_column + column) - int(first_row + row));
    }
    // Returns the address of an entry, or if `mirrored`, that of its image across the diagonal.
    __device__ __forceinline__ const char* address(u32 row, u32 column, bool mirrored) const {
        row += first_row, column += first_column;
        const u32 down = mirrored ? column : row, across = mirrored ? row : column;
        return data + down * row_axes.stride[0] + across * column_axes.stride[0];
    }
    // Returns an entry of the full matrix, whichever triangle it is in.
    template <class Element> __device__ __forceinline__ Element entry(u32 row, u32 column) const {
        const int inside = depth(row, column);
        if (structure >= TRIANGULAR && inside < (structure == UNIT)) return {typename Element::Real(inside == 0)};
        Element value = *reinterpret_cast<const Element*>(address(row, column, inside < 0));
        auto& imag = value.part[Element::PARTS - 1];
        if (Element::PARTS == 2 && structure == HERMITIAN && inside <= 0) imag = inside ? -imag : 0;
        return value;
    }
};
