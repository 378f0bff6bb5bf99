// The PTX instructions that tile kernels use. No header is included, as a user may have none.

#define DEVICE static __device__ __forceinline__

extern __shared__ __align__(1024) char shared[];

DEVICE unsigned shared_address(int offset) { return (unsigned)__cvta_generic_to_shared(shared) + offset; }

// Hides a value's origin, so that what depends on it is not hoisted into registers for the whole kernel.
DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// A kernel may start before the one ahead of it has ended. It must touch no device memory until this returns.
DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts a copy of the first `valid` of BYTES bytes into shared memory. The others become zero.
template <int BYTES> DEVICE void copy_part(int to, const void* from, int valid) {
#if __CUDA_ARCH__ >= 800
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(valid) : "memory");
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(valid), "n"(BYTES) : "memory");
#else
    for (int at = 0; at < BYTES; at += 2)
        *(short*)(shared + to + at) = at < valid ? *(const short*)((const char*)from + at) : 0;
#endif
}

// Starts a copy of BYTES bytes into shared memory, or of zeros where they lie outside the tensor.
template <int BYTES> DEVICE void copy(int to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
    if (BYTES == 16)
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
                     :: "r"(shared_address(to)), "l"(from), "r"((int)inside) : "memory");
    else
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], %3, p; }"
                     :: "r"(shared_address(to)), "l"(from), "r"((int)inside), "n"(BYTES) : "memory");
#else
    struct __align__(BYTES) Words { unsigned at[BYTES / 4]; };
    *(Words*)(shared + to) = inside ? *(const Words*)from : Words{};
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Loads four 8x8 matrices of 16-bit elements. Each lane names one row.
template <bool TRANSPOSE> DEVICE void load_four(unsigned* to, int row) {
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

template <bool TRANSPOSE> DEVICE void load_two(unsigned* to, int row) {
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1]) : "r"(shared_address(row)) : "memory");
}

#define MMA_F32(shape, type)                                                                                    \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                                         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                       \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c += a b, for 16x16 by 16x8.
DEVICE void mma_f16(float* c, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
    MMA_F32("m16n8k16", "f16");
#else
#pragma unroll
    for (int k = 0; k < 2; k++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
}

DEVICE void mma_bf16(float* c, const unsigned* a, const unsigned* b) { MMA_F32("m16n8k16", "bf16"); }

// c += a b, for 16x8 by 8x8.
DEVICE void mma(float* c, const unsigned* a, const unsigned* b) { MMA_F32("m16n8k8", "tf32"); }

DEVICE void mma(double* c, const double* a, const double* b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1]) : "d"(a[i]), "d"(b[i / 2]));
#endif
}

DEVICE unsigned round_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

DEVICE float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two values into one word, the first in its low half.
DEVICE unsigned round_f16(float low, float high) {
    unsigned bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(bits) : "f"(low), "f"(high));
#endif
    return bits;
}

DEVICE unsigned round_bf16(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
}

// Hopper's asynchronous products, which four warps issue together.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}
