// The part of a tile kernel that is the same for every step: the products, and the pipeline that feeds them.

#if MATH == WARPGROUP

// Describes the part of a swizzled matrix that starts at row or column `outer` and at term `k`.
template <bool K_MINOR, int ROWS> DEVICE unsigned long long describe(int matrix, int outer, int k) {
    int row = K_MINOR ? outer : k, column = K_MINOR ? k : outer;
    unsigned start = shared_address(matrix) + column / 64 * (ROWS * 128) + row * 128 + column % 64 * 2;
    unsigned long long panel = K_MINOR ? 1 : ROWS * 128 / 16, eight_rows = 1024 / 16;
    return (start >> 4 & 0x3fff) | panel << 16 | eight_rows << 32 | 1ull << 62;
}

DEVICE void multiply(Sums& sums, int a, int b) {
    begin_products();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16)
#pragma unroll
        for (int m = 0; m < EACH_M; m++)
            wgmma(sums[0][0][m], describe<A_K_MINOR, A_ROWS>(a, (m * WARPS_M + WARP_M / 4 * 4) * 16, k),
                  describe<B_K_MINOR, B_ROWS>(b, 0, k));
    commit_products();
}

#elif MATH == HALF

DEVICE void multiply(Sums& sums, int a, int b) {
    int row = LANE % 8, low = LANE / 8 % 2 * 8, high = LANE / 16 * 8;
    a += WARP_G * A_G + (WARP_M * 16 + low) * A_OUTER + high * A_K + row * (A_K_MINOR ? A_OUTER : A_K);
    b += WARP_G * B_G + WARP_N * EACH_N * 8 * B_OUTER + low * B_K + row * (B_K_MINOR ? B_OUTER : B_K);
#pragma unroll
    for (int g = 0; g < EACH_G; g++)
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) {
            unsigned left[EACH_M][4], right[EACH_N * 2];
#pragma unroll
            for (int m = 0; m < EACH_M; m++)
                load_four<!A_K_MINOR>(left[m], a + g * WARPS_G * A_G + m * WARPS_M * 16 * A_OUTER + k * A_K);
#pragma unroll
            for (int n = 0; n < EACH_N; n += 2) {
                int from = b + g * WARPS_G * B_G + n * 8 * B_OUTER + k * B_K;
                if (n + 1 < EACH_N) load_four<!B_K_MINOR>(right + 2 * n, from + high * B_OUTER);
                else load_two<!B_K_MINOR>(right + 2 * n, from);
            }
#pragma unroll
            for (int m = 0; m < EACH_M; m++)
#pragma unroll
                for (int n = 0; n < EACH_N; n++) MMA_HALF(sums[0][g][m][n], left[m], right + 2 * n);
        }
}

#else

#if MATH == DOUBLE
typedef double Factor;
DEVICE Factor factor(double value) { return value; }
#else
typedef unsigned Factor;
DEVICE Factor factor(float value) { return round_tf32(value); }
#endif

DEVICE void multiply(Sums& sums, int a, int b) {
    a += WARP_G * A_G + (WARP_M * 16 + LANE / 4) * A_OUTER + LANE % 4 * A_K;
    b += WARP_G * B_G + (WARP_N * EACH_N * 8 + LANE / 4) * B_OUTER + LANE % 4 * B_K;
#pragma unroll
    for (int g = 0; g < EACH_G; g++)
#pragma unroll
        for (int k = 0; k < DEPTH; k += 8) {
            // The real parts, the imaginary parts, and for the left factor their negatives.
            Factor left[3][4], right[EACH_N][2][2];
#pragma unroll
            for (int n = 0; n < EACH_N; n++)
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    B x = *(const B*)(shared + b + g * WARPS_G * B_G + n * 8 * B_OUTER + (k + i * 4) * B_K);
                    right[n][0][i] = factor(re(x));
                    if (PARTS == 2) right[n][1][i] = factor(B_CONJUGATE ? -im(x) : im(x));
                }
#pragma unroll
            for (int m = 0; m < EACH_M; m++) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    int row = m * WARPS_M * 16 + i % 2 * 8;
                    A x = *(const A*)(shared + a + g * WARPS_G * A_G + row * A_OUTER + (k + i / 2 * 4) * A_K);
                    left[0][i] = factor(re(x));
                    if (PARTS == 2) left[1 + A_CONJUGATE][i] = factor(im(x));
                    if (PARTS == 2) left[2 - A_CONJUGATE][i] = factor(-im(x));
                }
#pragma unroll
                for (int n = 0; n < EACH_N; n++) {
                    mma(sums[0][g][m][n], left[0], right[n][0]);
                    if (PARTS == 2) mma(sums[PARTS - 1][g][m][n], left[0], right[n][1]);
                }
#pragma unroll
                for (int n = 0; n < EACH_N * (PARTS - 1); n++) {
                    mma(sums[0][g][m][n], left[2], right[n][1]);
                    mma(sums[PARTS - 1][g][m][n], left[1], right[n][0]);
                }
            }
        }
}

#endif

// The next step along the sum whose operands are to be fetched. It runs ahead of the products, from tile to tile.
struct Cursor {
    unsigned item, step, end;
    int stage;
    Corner tile;
};

DEVICE void begin_item(const Parameters& p, Cursor& cursor) {
    unsigned split = locate_tile(p, cursor.item, cursor.tile);
    cursor.step = split * p.steps_each;
    cursor.end = min(cursor.step + p.steps_each, p.steps);
}

DEVICE void fetch_next(const Parameters& p, Cursor& cursor, Held& held) {
    if (cursor.item < p.items) {
        Corner corner = cursor.tile;
        locate_step(p, cursor.step, corner);
        if (!A_RESIDENT) fetch_a(p, corner, A_START + cursor.stage * A_BYTES, held);
        if (!B_RESIDENT) fetch_b(p, corner, B_START + cursor.stage * B_BYTES, held);
        cursor.stage = cursor.stage + 1 == STAGES ? 0 : cursor.stage + 1;
        if (ONE_STEP || ++cursor.step == cursor.end) {
            cursor.item += gridDim.x;
            begin_item(p, cursor);
        }
    }
    commit_copies();
}

#define EACH_SUM(sum, action)                                                                                   \
    _Pragma("unroll") for (int i = 0; i < PARTS * EACH_G * EACH_M * EACH_N * 4; i++) {                          \
        int m = i / 4 / EACH_N;                                                                                 \
        Real& sum = sums[m / EACH_M / EACH_G][m / EACH_M % EACH_G][m % EACH_M][i / 4 % EACH_N][i % 4];          \
        action;                                                                                                 \
    }

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) einfold_tile(const Parameters p) {
    if (PADDED_DEPTH) {
        // No copy ever writes the terms that round the depth up.
        for (int at = threadIdx.x * 16; at < C_START; at += THREADS * 16) *(uint4*)(shared + at) = uint4{};
        __syncthreads();
    }
    Cursor cursor;
    Held held;
    cursor.item = blockIdx.x;
    cursor.stage = 0;
    begin_item(p, cursor);
    if (A_RESIDENT || B_RESIDENT) {
        Corner corner = cursor.tile;
        locate_step(p, 0, corner);
        if (A_RESIDENT) fetch_a(p, corner, A_START, held), deposit_a(p, A_START, held);
        if (B_RESIDENT) fetch_b(p, corner, B_START, held), deposit_b(p, B_START, held);
    }
#pragma unroll 1
    for (int ahead = 0; ahead < AHEAD; ahead++) fetch_next(p, cursor, held);

    int stage = 0;
#pragma unroll 1
    for (unsigned item = blockIdx.x; item < p.items; item += gridDim.x) {
        Corner tile;
        unsigned steps = ONE_STEP ? 1 : min(p.steps_each, p.steps - locate_tile(p, item, tile) * p.steps_each);
        Sums sums;
        EACH_SUM(sum, sum = 0)
#pragma unroll 1
        do {
            int a = A_START + (A_RESIDENT ? 0 : stage * A_BYTES), b = B_START + (B_RESIDENT ? 0 : stage * B_BYTES);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
            if (!A_RESIDENT) deposit_a(p, a, held);
            if (!B_RESIDENT) deposit_b(p, b, held);
            await_copies<AHEAD - 1>();
#if MATH == WARPGROUP
            publish_shared();
            __syncthreads();
            multiply(sums, a, b);
            fetch_next(p, cursor, held);
            await_products<STAGES - 1 - AHEAD>();
#else
            __syncthreads();
            fetch_next(p, cursor, held);
            multiply(sums, a, b);
#endif
        } while (--steps);
#if MATH == WARPGROUP
        await_products<0>();
        EACH_SUM(sum, pin(sum))
#endif
        locate_tile(p, opaque(item), tile);
        store(p, tile, sums);
    }
}
