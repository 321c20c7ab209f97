// Wrappers for Hopper's instructions. Shared memory is named by 32-bit addresses.
#pragma once
#include "view.cuh"

__device__ __forceinline__ u32 dynamic_shared_address() {
    extern __shared__ char dynamic_shared[];
    return u32(__cvta_generic_to_shared(dynamic_shared));
}

__device__ __forceinline__ u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

__device__ __forceinline__ u32 cluster_size() {
    u32 blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    return blocks;
}

__device__ __forceinline__ void cluster_sync() {
    asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
}

// These two lower and raise the registers of each thread of a warpgroup to COUNT.
template <int COUNT> __device__ __forceinline__ void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> __device__ __forceinline__ void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

__device__ __forceinline__ void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;\n\tfence.proxy.async;" ::: "memory");
}

// Every thread of the cluster calls these two in turn. After the second, all blocks' new barriers can be used.
__device__ __forceinline__ void announce_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;\n\tbarrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void await_barriers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Returns once the phase of this parity is complete. On a fresh barrier, parity 1 counts as complete.
__device__ __forceinline__ void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{\n\t.reg .pred done;\n"
        "retry:\n\t"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n\t"
        "@!done bra retry;\n}" ::"r"(barrier), "r"(parity)
        : "memory");
}

// Does as barrier_wait does, and makes what other blocks of the cluster have stored visible too.
__device__ __forceinline__ void barrier_wait_for_cluster(u32 barrier, u32 parity) {
    asm volatile(
        "{\n\t.reg .pred done;\n"
        "retry:\n\t"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n\t"
        "@!done bra retry;\n}" ::"r"(barrier), "r"(parity)
        : "memory");
}

// Arrives at a barrier, and makes its phase wait for so many bytes of bulk copies as well.
__device__ __forceinline__ void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives at the barrier of the same address in block `rank` of the cluster.
__device__ __forceinline__ void barrier_arrive_at(u32 barrier, u32 rank) {
    asm volatile(
        "{\n\t.reg .b32 remote;\n\t"
        "mapa.shared::cluster.u32 remote, %0, %1;\n\t"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier), "r"(rank)
        : "memory");
}

// Starts a store to this address in block `rank` of the cluster, whose barrier counts the bytes as they land.
__device__ __forceinline__ void store_at(u32 target, uint4 words, u32 barrier, u32 rank) {
    asm volatile(
        "{\n\t.reg .b32 target, barrier;\n\t"
        "mapa.shared::cluster.u32 target, %0, %2;\n\t"
        "mapa.shared::cluster.u32 barrier, %1, %2;\n\t"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [target], {%3, %4, %5, %6}, [barrier];\n}"
        ::"r"(target), "r"(barrier), "r"(rank), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
}

// Starts a copy from global to shared memory, whose bytes the barrier counts as they land.
__device__ __forceinline__ void bulk_copy(u32 target, const void* source, u32 bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(target), "l"(source), "r"(bytes), "r"(barrier)
                 : "memory");
}

// Does as bulk_copy does, in every block of the cluster whose bit is set in `blocks`.
__device__ __forceinline__ void bulk_multicast(u32 target, const void* source, u32 bytes, u32 barrier,
                                               unsigned short blocks) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(target), "l"(source), "r"(bytes), "r"(barrier), "h"(blocks)
        : "memory");
}

// Returns wgmma's descriptor of K-major rows of 128 swizzled bytes, with eight rows in every 1024 bytes.
__device__ __forceinline__ u64 matrix_descriptor(u32 address) {
    return (address & 0x3ffff) >> 4 | 1ull << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> __device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving reads of the accumulators above the wait for them.
__device__ __forceinline__ void pin(int (&d)[128]) {
#pragma unroll
    for (int i = 0; i < 128; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

#define FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)

#if MAGNITUDES
#define SHAPE_AND_TYPES "m64n256k16.f32.bf16.bf16"
#define SIGNS_AND_ORDERS ", 1, 1, 0, 0"
#else
#define SHAPE_AND_TYPES "m64n256k32.s32.s8.s8"
#define SIGNS_AND_ORDERS ""
#endif

// Starts d = a·bᵀ, plus d if `add`, for 64 and 256 rows of 32 bytes. They hold signed bytes, or BF16 numbers whose
// sums are floats.
__device__ __forceinline__ void wgmma(int (&d)[128], u64 a, u64 b, bool add) {
    asm volatile(
        "{\n\t.reg .pred add;\n\t"
        "setp.ne.b32 add, %130, 0;\n\t"
        "wgmma.mma_async.sync.aligned." SHAPE_AND_TYPES
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
        " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
        " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63,"
        " %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
        " %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
        " %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
        " %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127},"
        " %128, %129, add" SIGNS_AND_ORDERS ";\n}"
        : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80), SIXTEEN(96), SIXTEEN(112)
        : "l"(a), "l"(b), "r"(int(add)));
}
