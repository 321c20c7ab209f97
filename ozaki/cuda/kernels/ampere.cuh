// Wrappers for instructions of sm_80 and later. Shared memory is named by 32-bit addresses.
#pragma once
#include "view.cuh"

template <class T> __device__ __forceinline__ T* dynamic_shared() {
    extern __shared__ __align__(128) char bytes[];
    return reinterpret_cast<T*>(bytes);
}

__device__ __forceinline__ u32 dynamic_shared_address() {
    return u32(__cvta_generic_to_shared(dynamic_shared<char>()));
}

__device__ __forceinline__ void copy_16_bytes(u32 target, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Starts a copy of BYTES bytes to shared memory. Unless `copy` is true, it reads nothing and writes zeros.
template <int BYTES> __device__ __forceinline__ void copy_or_zero(void* shared, const void* source, bool copy) {
    const u32 target = __cvta_generic_to_shared(shared);
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(16 * copy)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES),
                     "r"(BYTES * copy)
                     : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups of copies are unfinished.
template <int PENDING> __device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four matrices of 8 x 16 bytes from shared memory. Lane 8i + r gives the address of row r of matrix i.
__device__ __forceinline__ void load_matrices(u32 (&fragment)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address)
                 : "memory");
}

#if MAGNITUDES
#define SHAPE_AND_TYPES "m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define SHAPE_AND_TYPES "m16n8k32.row.col.s32.s8.s8.s32"
#endif

// Adds a·bᵀ to d[0..3], for 16 and 8 rows of 32 bytes. They hold signed bytes, or BF16 numbers whose sums are floats.
__device__ __forceinline__ void mma(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned." SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Adds a·bᵀ to d[0..3], for 16 and 8 rows of four doubles.
__device__ __forceinline__ void mma(double* d, const double (&a)[2], double b) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
                 : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
    for (int r = 0; r < 2; ++r)
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+d"(d[2 * r]), "+d"(d[2 * r + 1])
                     : "d"(a[r]), "d"(b));
#endif
}
