// This code computes a tile of the product in FP64, on the tensor cores, straight from the factors as they lie.
//
// It is a real product of 128 x 128, of which each of eight warps has 32 x 64. A complex one is taken as real
// too: the parts of the left factor and of the result lie side by side, and each entry of the right factor
// stands for the 2 x 2 matrix that multiplies by it. The barriers are those of multiply_ampere.cu.
//
// The macros LEFT and RIGHT are the factors' types. LEFT_DOWN and RIGHT_DOWN say whether their rows are adjacent in
// memory, FLAT whether k is a single axis of both, and STRUCTURED whether either is read from one triangle.
#pragma once
#include "ampere.cuh"
#include "result.cuh"

constexpr int THREADS = 256, HEIGHT = 128, WIDTH = 128 / PARTS, DEPTH = 16 / PARTS, STAGES = 3, STEPS = 4;
constexpr u32 FACTOR_BYTES = 128 * 16 * 8, STAGE_BYTES = 2 * FACTOR_BYTES;

__device__ __forceinline__ i64 offset_along_k(const View& view, u32 column) {
    return FLAT ? column * view.column_axes.stride[0] : view.column_axes.offset(column);
}

// These two return the row and the real column of the tile in which a thread's sums[index] lies.
__device__ __forceinline__ u32 row_of(u32 index) {
    return threadIdx.x / 32 % 4 * 32 + index / 32 * 16 + index % 4 / 2 * 8 + threadIdx.x % 32 / 4;
}
__device__ __forceinline__ u32 column_of(u32 index) {
    return threadIdx.x / 128 * 64 + index % 32 / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
}

// Keeps ROWS x DEPTH entries of one factor in each stage of shared memory, in the order that they have in the factor.
// Each copy takes RUN of them.
template <class Element, bool DOWN, int ROWS, int RUN> struct Staged {
    static constexpr int COPIES = ROWS * DEPTH / THREADS / RUN, LINE = DOWN ? ROWS : DEPTH;
    const View& view;
    char* first_stage;
    u32 first_row;
    const char* starts[DOWN ? 1 : COPIES];  // These are the starts of the rows that this thread copies from.

    // Returns the row and column at which so many copies end.
    static __device__ __forceinline__ uint2 entry(u32 copies) {
        const u32 along = copies * RUN % LINE, line = copies * RUN / LINE;
        return DOWN ? make_uint2(along, line) : make_uint2(line, along);
    }

    // Returns the address of the entry at own + fixed, where `fixed` is a constant that shares no bit with `own`. The
    // swizzle keeps four rows by four columns in different banks, and this form leaves the compiler constant offsets.
    __device__ __forceinline__ Element* at(u32 stage, uint2 own, uint2 fixed) const {
        constexpr u32 SWIZZLED = DOWN ? 15 : DEPTH - 1;
        const auto place = [](uint2 e) {
            return DOWN ? e.y * LINE + (e.x ^ e.y % 4 * 4) : e.x * LINE + (e.y ^ e.x % 4 * (DEPTH / 4));
        };
        Element* const first = reinterpret_cast<Element*>(first_stage + stage * STAGE_BYTES);
        return first + (place(own) ^ (place(fixed) & SWIZZLED)) + (place(fixed) & ~SWIZZLED);
    }

    __device__ __forceinline__ Staged(const View& view, char* first_stage, u32 first_row, const char* const* rows)
        : view(view), first_stage(first_stage), first_row(first_row) {
#pragma unroll
        for (int i = 0; i < (DOWN ? 1 : COPIES); ++i) starts[i] = rows[entry(threadIdx.x + i * THREADS).x];
    }

    // Copies one share of a stage, whose columns start at `first`, with zeros past k. Copying in shares spreads the
    // copies among the multiplications.
    __device__ __forceinline__ void copy_share(u32 stage, u32 first, int step) const {
#pragma unroll
        for (int i = step * COPIES / STEPS; i < (step + 1) * COPIES / STEPS; ++i) {
            const uint2 own = entry(threadIdx.x), fixed = entry(i * THREADS);
            const u32 column = first + own.y + fixed.y;
            const char* source = starts[DOWN ? 0 : i] + offset_along_k(view, column);
            if (STRUCTURED && view.structure && column < u32(view.columns)) {
                const u32 row = min(first_row + own.x + fixed.x, u32(view.rows) - 1);
                const int inside = view.depth(row, column);
                if (inside <= 0 && view.structure != SYMMETRIC) {  // The entry differs from what is stored.
                    *at(stage, own, fixed) = view.entry<Element>(row, column);
                    continue;
                }
                source = view.address(row, column, inside < 0);
            }
            copy_or_zero<RUN * sizeof(Element)>(at(stage, own, fixed), source, column < u32(view.columns));
        }
    }

    // Returns the real part (0) or the imaginary part (1) of a staged entry. A real entry's part 1 is zero.
    __device__ __forceinline__ double part(u32 stage, uint2 own, uint2 fixed, u32 which) const {
        const double value = at(stage, own, fixed)->part[which % Element::PARTS];
        return Element::PARTS == PARTS || !which ? value : 0;
    }
};

// Runs the pipeline that copies both factors through shared memory and multiplies them.
template <int RUN> struct NativeTile {
    Staged<LEFT, LEFT_DOWN, HEIGHT, RUN> left;
    Staged<RIGHT, RIGHT_DOWN, WIDTH, RUN> right;

    struct Fragments {
        double left[2][2], right[8];
    };

    __device__ __forceinline__ void load(Fragments& fragments, u32 stage, int step) const {
        // Part q of the left entry adds to part p of the result, through the right one's part p ^ q.
        const u32 group = threadIdx.x % 32 / 4, p = group % PARTS, q = threadIdx.x % PARTS;
        const u32 flip = ((q & ~p) ^ (q & u32(left.view.conjugate)) ^ ((p ^ q) & u32(right.view.conjugate))) << 31;
        const u32 own = threadIdx.x % 4 / PARTS, fixed = 4 * step / PARTS,
                  column = (threadIdx.x / 128 * 64 + group) / PARTS;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            fragments.left[i / 2][i % 2] = left.part(stage, make_uint2(row_of(0), own), make_uint2(8 * i, fixed), q);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const double x = right.part(stage, make_uint2(column, own), make_uint2(8 * j / PARTS, fixed), p ^ q);
            fragments.right[j] = __hiloint2double(__double2hiint(x) ^ flip, __double2loint(x));
        }
    }

    __device__ __forceinline__ void multiply(const Occupied& chunks, bool wanted, double (&sums)[64]) const {
        u32 first = chunks.from(0) * CHUNK, filling = 0;
        const auto copy_share = [&](int step) {
            left.copy_share(filling, first, step), right.copy_share(filling, first, step);
        };
        const auto finish_stage = [&] {
            commit_copies();
            filling = filling + 1 == STAGES ? 0 : filling + 1;
            if (first < chunks.count * CHUNK && (first += DEPTH) % CHUNK == 0)
                first = chunks.from(first / CHUNK) * CHUNK;
        };
        for (int stage = 0; stage < STAGES - 1; ++stage) {
#pragma unroll
            for (int step = 0; step < STEPS; ++step) copy_share(step);
            finish_stage();
        }
        wait_for_copies<STAGES - 2>();
        __syncthreads();

        Fragments fragments[2];
        load(fragments[0], 0, 0);
        u32 stage = 0;
#pragma unroll 1
        for (u32 remaining = chunks.size() * (CHUNK / DEPTH); remaining > 0; --remaining) {
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                if (step < STEPS - 1) {
                    copy_share(step);
                    if (step == STEPS - 2) copy_share(STEPS - 1);
                } else {
                    finish_stage();
                    wait_for_copies<STAGES - 2>();
                    __syncthreads();
                    stage = stage + 1 == STAGES ? 0 : stage + 1;
                }
                if (!wanted) continue;
                load(fragments[(step + 1) % 2], stage, (step + 1) % STEPS);
                const Fragments& now = fragments[step % 2];
#pragma unroll
                for (int i = 0; i < 16; ++i) mma(sums + 4 * i, now.left[i / 8], now.right[i % 8]);
            }
        }
        wait_for_copies<0>();
        __syncthreads();
    }
};

// Adds the tile that starts at this row and column to each thread's `sums`. The whole block calls it. `starts` has the
// addresses of the left factor's rows and then of the right's. A warp whose sums are not `wanted` only helps to copy.
// Doubles are copied two at a time if all lie in aligned pairs, which is faster.
__device__ __forceinline__ void multiply_tile(const View& left, const View& right, u32 row, u32 column,
                                              const char* const* starts, const Occupied& chunks, bool wanted,
                                              double (&sums)[64]) {
    constexpr bool MAY_PAIR = FLAT && !STRUCTURED && PARTS == 1 && sizeof(LEFT) == 8 && sizeof(RIGHT) == 8;
    bool paired = false;
    if constexpr (MAY_PAIR) {
        const u32 own = threadIdx.x;
        const i64 start = i64(starts[own]), stride = (own < HEIGHT ? left : right).column_axes.stride[0];
        if (own < HEIGHT ? LEFT_DOWN : RIGHT_DOWN)
            paired = own % 2 || ((start | stride) % 16 == 0 && starts[own + 1] == starts[own] + 8);
        else paired = start % 16 == 0 && stride == 8 && left.columns % 2 == 0;
    }
    char* const stages = dynamic_shared<char>();
    if (__syncthreads_and(paired) && MAY_PAIR)
        NativeTile<1 + MAY_PAIR>{{left, stages, row, starts}, {right, stages + FACTOR_BYTES, column, starts + HEIGHT}}
            .multiply(chunks, wanted, sums);
    else
        NativeTile<1>{{left, stages, row, starts}, {right, stages + FACTOR_BYTES, column, starts + HEIGHT}}
            .multiply(chunks, wanted, sums);
}
