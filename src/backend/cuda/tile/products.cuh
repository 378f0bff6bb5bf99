// The products of a tile kernel, for each kind of instruction.
//
// `multiply` adds one step's products to the sums, and calls `meanwhile` once the first of them are under way.

// Runs the statements for each sum in `sums`. `AT` finds the same one in any `Sums`.
#define EACH_SUM(...) FOR(part, PARTS) FOR(g, EACH_G) FOR(m, EACH_M) FOR(n, EACH_N) FOR(i, 4) { __VA_ARGS__; }
#define AT [part][g][m][n][i]

#if MATH == WARPGROUP || MATH == PLANES

// Describes the part of a swizzled matrix that starts at row or column `outer` and at term `k`.
template <bool K_MINOR, int ROWS, int WIDTH> DEVICE unsigned long long describe(int matrix, int outer, int k) {
    int row = K_MINOR ? outer : k, byte = 2 * (K_MINOR ? k : outer);
    unsigned start = shared_address(matrix) + byte / WIDTH * (ROWS * WIDTH) + row * WIDTH + byte % WIDTH;
    unsigned long long panel = K_MINOR ? 1 : ROWS * WIDTH / 16, eight_rows = 8 * WIDTH / 16, mode = 128 / WIDTH;
    return (start >> 4 & 0x3fff) | panel << 16 | eight_rows << 32 | mode << 62;
}

// Starts the products of 16 terms, from term `a_k` of one operand and `b_k` of the other.
template <int ADD> DEVICE void start_products(Sums& sums, int a, int a_k, int b, int b_k) {
    FOR(m, EACH_M)
        wgmma<ADD>(sums[0][0][m], describe<A_K_MINOR, A_ROWS, A_WIDTH>(a, (m * WARPS_M + WARP_M / 4 * 4) * 16, a_k),
                   describe<B_K_MINOR, B_ROWS, B_WIDTH>(b, 0, b_k));
}

#endif

#if MATH == WARPGROUP

template <class Action> DEVICE void multiply(Sums& sums, int a, int b, Action meanwhile) {
    begin_products();
    FOR(k, DEPTH / 16) start_products<1>(sums, a, k * 16, b, k * 16);
    commit_products();
    meanwhile();
    await_products<STAGES - 1 - AHEAD>();
}

#elif MATH == PLANES

template <class Action> DEVICE void multiply(Sums& sums, int a, int b, Action meanwhile) {
    const int plane = DEPTH / 3;
    Sums step;
    begin_products();
    FOR(size, 3) FOR(left, 3 - size) FOR(k, plane / 16) {
        int a_k = left * plane + k * 16, b_k = (2 - size - left) * plane + k * 16;
        if (size + left + k == 0) start_products<0>(step, a, a_k, b, b_k);
        else start_products<1>(step, a, a_k, b, b_k);
    }
    commit_products();
    meanwhile();
    await_products<0>();
    EACH_SUM(pin(step AT); sums AT += step AT)
}

#elif MATH == HALF

template <class Action> DEVICE void multiply(Sums& sums, int a, int b, Action meanwhile) {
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
            if (g + k == 0) meanwhile();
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

template <class Action> DEVICE void multiply(Sums& sums, int a, int b, Action meanwhile) {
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
            if (g + k == 0) meanwhile();
        }
}

#endif
