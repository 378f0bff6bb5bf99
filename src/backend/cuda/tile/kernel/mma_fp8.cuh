// One step's products by `wgmma` on pairs of 8-bit floats.

// Adds the products of the stages at `a` and `b`, and calls `meanwhile` once the last of them are under way. These
// instructions keep only 14 bits of a sum, so they sum this step alone and ordinary additions do the rest. A warpgroup's
// sets of rows take turns at the registers for that, and another warpgroup multiplies while this one adds.
template <class Action> DEVICE void multiply(Accumulators& sums, int a, int b, Action meanwhile) {
    FOR(m, EACH_M) {
        Real step[EACH_N][4];
        int row = m * WARPS_M * 16;
        begin_products();
        atom<0>(step, descriptor<A>(a, row, 0), descriptor<B>(b, 0, 0));
        FOR(k, DEPTH / 16 - 1) atom<1>(step, descriptor<A>(a, row, k * 16 + 16), descriptor<B>(b, 0, k * 16 + 16));
        commit_products();
        if (m == EACH_M - 1) meanwhile();
        await_products<0>();
        FOR(n, EACH_N) FOR(i, 4) pin(step[n][i]), sums[0][0][m][n][i] += step[n][i], pin(sums[0][0][m][n][i]);
    }
}

// Each step has waited for its own products.
DEVICE void await_sums(Accumulators&) {}
