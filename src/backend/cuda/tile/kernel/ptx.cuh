// What every kernel of the tile family starts with. No header is included, as a user may have none.

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__

// An unrolled loop. An array that only such loops index stays in registers.
#define FOR(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

// Places in shared memory are byte offsets into this array.
extern __shared__ __align__(1024) char shared[];

DEVICE unsigned shared_address(int offset) { return (unsigned)__cvta_generic_to_shared(shared) + offset; }

// Hides a value's origin, so that what depends on it is not hoisted into registers for the whole kernel.
DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Orders this thread's ordinary writes to shared memory before accesses by `wgmma` and TMA, which use the async proxy.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
