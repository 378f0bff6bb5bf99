// The `wgmma` instructions that cover a warpgroup's part of a tile.

// Starts the products of 16 terms, from term `a_k` of one operand and `b_k` of the other. Unless ADD is set they
// replace the accumulators.
template <int ADD> DEVICE void start_products(Accumulators& sums, int a, int a_k, int b, int b_k) {
    FOR(m, EACH_M) {
        int row = (m * WARPS_M + warp_m() / 4 * 4) * 16;
        atom<ADD>(sums[0][0][m], descriptor<A>(a, row, a_k), descriptor<B>(b, 0, b_k));
    }
}
