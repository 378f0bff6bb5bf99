// One step's products by `mma.sync` on f64 or TF32. Each thread loads its fragments element by element, and converts
// them.

DEVICE void convert(double& fragment, double value) { fragment = value; }
DEVICE void convert(unsigned& fragment, float value) { asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(fragment) : "f"(value)); }

// Adds the products of the stages at `a` and `b`, and calls `meanwhile` once the first of them are under way.
template <class Action> DEVICE void multiply(Accumulators& sums, int a, int b, Action meanwhile) {
    a += warp_g() * A::STRIDE_G + (warp_m() * 16 + lane() / 4) * A::STRIDE_OUTER + lane() % 4 * A::STRIDE_K;
    b += warp_g() * B::STRIDE_G + (warp_n() * EACH_N * 8 + lane() / 4) * B::STRIDE_OUTER + lane() % 4 * B::STRIDE_K;
    FOR(g, EACH_G) FOR(k, DEPTH / 8) {
        // The fragments are the real parts, the imaginary parts, and for the left factor the negated imaginary parts.
        Fragment left[3][4], right[EACH_N][2][2];
        FOR(n, EACH_N) FOR(i, 2) {
            int from = g * WARPS_G * B::STRIDE_G + n * 8 * B::STRIDE_OUTER + (k * 8 + i * 4) * B::STRIDE_K;
            B::Element x = *(const B::Element*)(shared + b + from);
            convert(right[n][0][i], re(x));
            if (PARTS == 2) convert(right[n][1][i], B::CONJUGATE ? -im(x) : im(x));
        }
        FOR(m, EACH_M) {
            FOR(i, 4) {
                int row = m * WARPS_M * 16 + i % 2 * 8;
                int from = g * WARPS_G * A::STRIDE_G + row * A::STRIDE_OUTER + (k * 8 + i / 2 * 4) * A::STRIDE_K;
                A::Element x = *(const A::Element*)(shared + a + from);
                convert(left[0][i], re(x));
                if (PARTS == 2) convert(left[1 + A::CONJUGATE][i], im(x));
                if (PARTS == 2) convert(left[2 - A::CONJUGATE][i], -im(x));
            }
            multiply_parts(sums[0][g][m], sums[PARTS - 1][g][m], left, right);
        }
        if (g + k == 0) meanwhile();
    }
}

// These products are synchronous, so nothing is left to wait for.
DEVICE void await_sums(Accumulators&) {}
