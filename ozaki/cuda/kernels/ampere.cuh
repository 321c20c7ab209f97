// The instructions of sm_80 and later, one small function each. Shared memory is named by 32-bit addresses.
#pragma once
#include "view.cuh"

__device__ __forceinline__ u32 dynamic_shared_address() {
    extern __shared__ __align__(128) char dynamic_shared[];
    return u32(__cvta_generic_to_shared(dynamic_shared));
}

__device__ __forceinline__ void copy_16_bytes(u32 target, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 x 16 bytes. Lane 8i + r gives the address of row r of matrix i.
__device__ __forceinline__ void load_matrices(u32 (&fragment)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address)
                 : "memory");
}

// d[0..3] += a·bᵀ for 16 x 32 and 8 x 32 signed bytes.
__device__ __forceinline__ void mma(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
