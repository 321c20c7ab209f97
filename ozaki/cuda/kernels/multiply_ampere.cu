// This kernel multiplies the planes on any card from sm_80 on, with mma.sync and cp.async. The reference is
// cpu/multiply.py.
//
// A block of four warps computes a 128 x 128 tile, each warp 64 x 64 of it. Fragments are loaded one step
// ahead of their use, and chunks STAGES - 1 ahead. There is one barrier for each chunk, placed after the
// last fragment of a stage has been read: it both frees that stage and publishes the next.
#include "ampere.cuh"
#include "tiles.cuh"

constexpr int SIDE = 128, THREADS = 128, STAGES = 3, STEPS = CHUNK / 32;
constexpr u32 FACTOR_BYTES = SIDE * CHUNK, STAGE_BYTES = 2 * FACTOR_BYTES;

// Walks over the chunks of all a tile's terms, copying each into the next stage.
struct Loader {
    const Product& product;
    const Tile<SIDE>& tile;
    const Terms& terms;
    const Occupied chunks;
    u32 base, chunk = 0;
    const char *left = nullptr, *right = nullptr;
    int term = -1, chunks_left = 0, stage = -1;

    __device__ __forceinline__ void next_chunk() {
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        if (--chunks_left > 0) return move_to(chunks.from(chunk + 1));
        if (++term >= terms.count) return;
        chunks_left = max(chunks.size(), 1u), chunk = 0;
        left = terms.left(product, term, tile.matrix, tile.row) + 16 * threadIdx.x;
        right = terms.right(product, term, tile.matrix, tile.column) + 16 * threadIdx.x;
        if (chunks.size()) move_to(chunks.from(0));
    }

    __device__ __forceinline__ void move_to(u32 next) {
        left += (next - chunk) * product.left.chunk_stride, right += (next - chunk) * product.right.chunk_stride;
        chunk = next;
    }

    // Copies one share of the current chunk. Copying in shares spreads the copies among the multiplications.
    __device__ __forceinline__ void copy_share(int step) const {
        constexpr int SHARE = FACTOR_BYTES / STEPS;
        const u32 target = base + stage * STAGE_BYTES + 16 * threadIdx.x;
#pragma unroll
        for (int byte = step * SHARE; byte < (step + 1) * SHARE; byte += 16 * THREADS) {
            if (chunks_left > 0) copy_16_bytes(target + byte, left + byte);
            if (chunks_left > 0) copy_16_bytes(target + FACTOR_BYTES + byte, right + byte);
        }
    }
};

// Holds a warp's operands for one step: 64 rows of each factor, by 32 bytes of k.
struct Fragments {
    u32 left[4][4], right[4][4];

    __device__ __forceinline__ void load(u32 stage, int step) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        const u32 left_row = warp / 2 * 64 + lane % 16, left_piece = 2 * step + lane / 16;
        const u32 right_row = warp % 2 * 64 + lane / 16 * 8 + lane % 8, right_piece = 2 * step + lane / 8 % 2;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            load_matrices(left[i], stage + (left_row + 16 * i) * CHUNK + 16 * (left_piece ^ lane % 8));
            load_matrices(right[i],
                          stage + FACTOR_BYTES + (right_row + 16 * i) * CHUNK + 16 * (right_piece ^ lane % 8));
        }
    }

    __device__ __forceinline__ void multiply_into(int (&sums)[4][32]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
            for (int turn = 0; turn < 8; ++turn) {
                const int j = i % 2 ? 7 - turn : turn;  // Going back and forth always reuses an operand.
                mma(sums[i] + 4 * j, left[i], right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
            }
        }
    }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void multiply(const __grid_constant__ Product product) {
    if (!product.gate.opens()) return;
    const Tile<SIDE> tile(product, blockIdx.x);
    if (!tile.wanted) return;
    const Terms terms(product, tile.plane);
    const u32 base = dynamic_shared_address();

    Loader loader = {product, tile, terms, tile.chunks(product), base};
    for (int stage = 0; stage < STAGES - 1; ++stage) {
        loader.next_chunk();
#pragma unroll
        for (int step = 0; step < STEPS; ++step) loader.copy_share(step);
        commit_copies();
    }
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    const u32 warp = threadIdx.x / 32;
    const auto outlet = [&](int i) {
        return Outlet(product, tile.matrix, tile.plane, tile.row + warp / 2 * 64 + 16 * i,
                      tile.column / GROUP + warp % 2);
    };
    int sums[4][32] = {};
#pragma unroll
    for (int i = 0; i < 4 * MAGNITUDES; ++i) outlet(i).resume<1>(sums[i]);
    Fragments fragments[2];
    fragments[0].load(base, 0);
    u32 stage = 0;
#pragma unroll 1
    for (int left = terms.count * max(loader.chunks.size(), 1u); left > 0; --left) {
        loader.next_chunk();
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if (step < STEPS - 1) {
                loader.copy_share(step);
                if (step == STEPS - 2) loader.copy_share(STEPS - 1);
            } else {
                commit_copies();
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            fragments[(step + 1) % 2].load(base + stage * STAGE_BYTES, (step + 1) % STEPS);
            fragments[step % 2].multiply_into(sums);
        }
    }

    const Sum sum = terms.sum;
#pragma unroll
    for (int i = 0; i < 4; ++i) outlet(i).store<1>(sum, sums[i]);
}
