// A tile, and each thread's share of it.

// One thread's sums: real and imaginary parts, matrices, sets of 16 rows, sets of 8 columns, and two by two elements.
typedef Real Accumulators[PARTS][EACH_G][EACH_M][EACH_N][4];

// The place of a thread in its warp, and of the warp along the rows, the columns and the batch.
DEVICE unsigned lane() { return threadIdx.x % 32; }
DEVICE unsigned warp_m() { return threadIdx.x / 32 % WARPS_M; }
DEVICE unsigned warp_n() { return threadIdx.x / 32 / WARPS_M % WARPS_N; }
DEVICE unsigned warp_g() { return threadIdx.x / 32 / WARPS_M / WARPS_N % WARPS_G; }

// Waits for the THREADS threads that multiply. A producer's come after those, and take no part.
DEVICE void meet() {
    if (HAS_PRODUCER) asm volatile("bar.sync 1, %0;" :: "n"(THREADS) : "memory");
    else __syncthreads();
}

// The first element of a box.
struct Corner {
    // Its offset in each tensor: A, B, the result, and then the epilogue's inputs.
    Index offset[TENSORS];
    // Its coordinate along each axis, and the elements that the axis has from there on.
    int start[AXES], left[AXES];
    // For each jump whose positions are listed, the tile's; -1 if that is outside its axis.
    int picked[JUMPS > 0 ? JUMPS : 1];
};
