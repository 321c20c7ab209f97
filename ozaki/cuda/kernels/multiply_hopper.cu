// This kernel makes every INT8 product of a scheme in one persistent launch on Hopper. The reference is
// cpu/multiply.py.
//
// A cluster of two blocks computes a 256 x 256 tile, each block 128 rows of it. In a block, one producer
// warp fills a ring of stages and two consumer warpgroups multiply 64 rows each. The blocks need the
// same rows of the right factor, so each fetches half and multicasts it to both.
//
// Each stage has two barriers:
//   full[stage]   consumers wait for the producer's arrival and all the stage's bytes, some sent by the peer;
//   empty[stage]  the producer waits for every consumer warp of both blocks, as it writes into both.
// With a tile's first stage comes its ticket. A stage with no bytes and an empty ticket ends the work.
#include "hopper.cuh"
#include "tiles.cuh"

constexpr int CLUSTER = 2, CONSUMERS = 2, STAGES = 4;
constexpr int CONSUMER_REGISTERS = STRASSEN ? 224 : 208;
constexpr int ROWS = 64 * CONSUMERS, SIDE = ROWS * CLUSTER;
constexpr u32 LEFT_BYTES = ROWS * CHUNK, RIGHT_BYTES = SIDE * CHUNK, STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES;

// Tells the consumers which tile comes next, and how many chunks it has.
struct alignas(16) Ticket {
    u32 chunks, matrix, plane, sum, row, column;
};
__shared__ Ticket tickets[STAGES];

// Keeps a thread's place in the ring of stages, and gives the addresses of that stage's operands and barriers.
struct Ring {
    u32 base, stage = 0, parity = 0;

    __device__ __forceinline__ u32 left() const { return base + stage * STAGE_BYTES; }
    __device__ __forceinline__ u32 right() const { return left() + LEFT_BYTES; }
    __device__ __forceinline__ u32 full() const { return base + STAGES * STAGE_BYTES + 16 * stage; }
    __device__ __forceinline__ u32 empty() const { return full() + 8; }
    __device__ __forceinline__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Starts the copies of consecutive chunks of both factors, each into the next stage as that becomes free.
__device__ __forceinline__ void fill(Ring& ring, const Product& product, u32 rank, const char* left, const char* right,
                                     int chunks) {
#pragma unroll 1
    for (; chunks > 0; --chunks, ring.advance()) {
        barrier_wait(ring.empty(), ring.parity ^ 1);
        barrier_arrive_expecting(ring.full(), STAGE_BYTES);
        bulk_copy(ring.left(), left, LEFT_BYTES, ring.full());
        bulk_multicast(ring.right() + rank * LEFT_BYTES, right, LEFT_BYTES, ring.full(), (1 << CLUSTER) - 1);
        left += product.left.chunk_stride, right += product.right.chunk_stride;
    }
}

// Runs the producer warp, which feeds the ring with all of this cluster's tiles. Locating a tile takes longer than the
// ring lasts, so the lanes locate 32 at once, and then take turns to copy.
__device__ __forceinline__ void produce(const Product& product, Ring ring, u32 rank) {
    const u32 lane = threadIdx.x % 32, clusters = gridDim.x / CLUSTER, count = Tile<SIDE>::count(product);
    for (u32 round = lane; (round - lane) * clusters < count; round += 32) {
        // The place changes with the round, or regular blocks of zeros would leave some clusters all the light tiles.
        const u32 index = round * clusters + (blockIdx.x / CLUSTER + round) % clusters;
        const Tile<SIDE> tile(product, min(index, count - 1));
        const Terms terms(product, tile.plane);
        const Occupied chunks = tile.chunks(product);
        const u32 size = chunks.size(), first = size ? chunks.from(0) : 0;
        const u32 first_end = max(chunks.end_of_run(first), 1u), sum = &terms.sum - product.sums;
        const Ticket ticket = {terms.count * max(size, 1u), tile.matrix, tile.plane, sum, tile.row, tile.column};
        const char* left = terms.left(product, 0, tile.matrix, tile.row + rank * ROWS);
        const char* right = terms.right(product, 0, tile.matrix, tile.column + rank * ROWS);

        for (u32 turns = __ballot_sync(~0u, index < count && tile.wanted); turns; turns &= turns - 1) {
            const u32 turn = __ffs(turns) - 1;
            if (lane == turn) barrier_wait(ring.empty(), ring.parity ^ 1), tickets[ring.stage] = ticket;
            for (int term = 0; lane == turn;) {
                for (u32 start = first, end = first_end; start < chunks.count; end = chunks.end_of_run(start)) {
                    fill(ring, product, rank, left + start * product.left.chunk_stride,
                         right + start * product.right.chunk_stride, end - start);
                    start = chunks.from(end);
                }
                if (++term == terms.count) break;
                left = terms.left(product, term, tile.matrix, tile.row + rank * ROWS);
                right = terms.right(product, term, tile.matrix, tile.column + rank * ROWS);
            }
            ring.stage = __shfl_sync(~0u, ring.stage, turn), ring.parity = __shfl_sync(~0u, ring.parity, turn);
        }
    }
    if (lane) return;
    barrier_wait(ring.empty(), ring.parity ^ 1);
    tickets[ring.stage].chunks = 0;
    barrier_arrive_expecting(ring.full(), 0);
}

// Multiplies and holds one warpgroup's 64 rows of a tile.
struct Accumulator {
    Ring ring;
    u32 consumer, last_stage;
    int sums[128];

    __device__ __forceinline__ void release_last_stage() const {
        if (threadIdx.x % 32 < CLUSTER) barrier_arrive_at(last_stage, threadIdx.x % 32);
    }

    // Waits for the next tile's ticket, and returns false if the work has ended.
    __device__ __forceinline__ bool next(Ticket& ticket) const {
        barrier_wait(ring.full(), ring.parity);
        return (ticket = tickets[ring.stage]).chunks;
    }

    // Adds the products of so many stages to the sums, or replaces them if `fresh`. It returns with the last
    // multiplications still running.
    __device__ __forceinline__ void multiply(int chunks, bool fresh) {
        for (int chunk = 0; chunk < chunks; ++chunk, ring.advance()) {
            barrier_wait(ring.full(), ring.parity);
            const u64 left = matrix_descriptor(ring.left() + consumer * 64 * CHUNK);
            const u64 right = matrix_descriptor(ring.right());
            wgmma_begin();
#pragma unroll
            for (int byte = 0; byte < CHUNK; byte += 32)
                wgmma(sums, left + byte / 16, right + byte / 16, !fresh || chunk > 0 || byte > 0);
            wgmma_commit();
            wgmma_wait<1>();
            if (chunk > 0) release_last_stage();
            last_stage = ring.empty();
        }
    }

    // Waits for the last multiplications, and frees their stage.
    __device__ __forceinline__ void finish() {
        wgmma_wait<0>();
        pin(sums);
        release_last_stage();
    }

    __device__ __forceinline__ u32 warp_row(u32 rank) const {
        return rank * ROWS + consumer * 64 + threadIdx.x / 32 % 4 * 16;
    }
};

#if !STRASSEN
// Runs a consumer warpgroup, which multiplies and stores its rows of each tile until the producer has no more.
__device__ __forceinline__ void consume(const Product& product, Ring ring, u32 rank, u32 consumer) {
    Accumulator accumulator = {ring, consumer};
    Ticket tile;
    for (bool more = accumulator.next(tile); more;) {
        const auto own_outlet = [&] {
            return Outlet(product, tile.matrix, tile.plane, tile.row + accumulator.warp_row(rank), tile.column / GROUP);
        };
        if (MAGNITUDES) own_outlet().resume<SIDE / GROUP>(accumulator.sums), pin(accumulator.sums);
        accumulator.multiply(tile.chunks, !MAGNITUDES);
        // These are read while the last multiplications run. After the stores, the ticket would queue behind them.
        const Outlet outlet = own_outlet();
        const Sum sum = product.sums[tile.sum];
        more = accumulator.next(tile);
        accumulator.finish();
        outlet.store<SIDE / GROUP>(sum, accumulator.sums);
    }
}
#else
// These mirror schemes/strassen.py. The slots below FIRST are the quadrants.
enum Slot { FIRST = 4, SECOND };
struct Step {
    int fresh, addend, target;
};
__constant__ Step steps[] = {STRASSEN_STEPS};

// Runs a consumer warpgroup for Strassen's algorithm, in which seven products make a tile of each quadrant. Their
// partial sums wait in registers, as residues.
__device__ __forceinline__ void consume(const Product& product, Ring ring, u32 rank, u32 consumer) {
    Accumulator accumulator = {ring, consumer};
    uint4 first[2 * SIDE / GROUP] = {}, second[2 * SIDE / GROUP] = {};
    const uint2 grid = Tile<SIDE>::grid(product);
    for (Ticket tile; accumulator.next(tile);) {
#pragma unroll 1
        for (const Step& step : steps) {
            accumulator.multiply(product.chunks, step.fresh);
            const Sum sum = product.sums[tile.sum];
            const u32 row = step.target / 2 * grid.x * SIDE + tile.row + accumulator.warp_row(rank);
            const u32 group = (step.target % 2 * grid.y * SIDE + tile.column) / GROUP;
            const Outlet outlet(product, tile.matrix, tile.plane, row, group);
            accumulator.finish();
#pragma unroll
            for (int i = 0; i < 2 * SIDE / GROUP; ++i) {
                const uint4 addend = step.addend == FIRST ? first[i] : step.addend == SECOND ? second[i] : uint4{};
                const uint4 total = residues(sum, accumulator.sums + 32 * (i / 2), i % 2, addend);
                if (step.target == FIRST) first[i] = total;
                if (step.target == SECOND) second[i] = total;
                if (step.target < FIRST && i / 2 < outlet.groups) __stcs(outlet.piece<uint4>(i / 2, i % 2), total);
            }
        }
    }
}
#endif

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1) void multiply(
    const __grid_constant__ Product product) {
    if (!product.gate.opens()) return;
    const Ring ring = {(dynamic_shared_address() + 1023) & ~1023u};  // The swizzle repeats every 1024 bytes.
    if (threadIdx.x < STAGES) {
        const Ring own = {ring.base, threadIdx.x};
        barrier_init(own.full(), 1);
        barrier_init(own.empty(), CLUSTER * CONSUMERS * 4);
        publish_barriers();
    }
    cluster_sync();

    const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (warpgroup == CONSUMERS) {
        release_registers<504 - CONSUMERS * CONSUMER_REGISTERS>();
        if (threadIdx.x % 128 < 32) produce(product, ring, cluster_rank());
        __syncwarp();
    } else {
        claim_registers<CONSUMER_REGISTERS>();
        consume(product, ring, cluster_rank(), warpgroup);
    }
    cluster_sync();  // A block must outlive the arrivals that its peer sends it.
}
