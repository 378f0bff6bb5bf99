// One step's products by `wgmma` on pairs of 8-bit floats.

// Adds the products of the stages at `a` and `b`, and calls `meanwhile` once they are under way. These instructions keep
// only 14 bits of a sum, so they sum this step alone and ordinary additions do the rest.
template <class Action> DEVICE void multiply(Accumulators& sums, int a, int b, Action meanwhile) {
    Accumulators step;
    begin_products();
    start_products<0>(step, a, 0, b, 0);
    FOR(k, DEPTH / 16 - 1) start_products<1>(step, a, k * 16 + 16, b, k * 16 + 16);
    commit_products();
    meanwhile();
    await_products<0>();
    FOR(m, EACH_M) FOR(n, EACH_N) FOR(i, 4) pin(step[0][0][m][n][i]), sums[0][0][m][n][i] += step[0][0][m][n][i];
}

// Each step has waited for its own products.
DEVICE void await_sums(Accumulators&) {}
