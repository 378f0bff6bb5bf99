// The `wgmma` instructions that cover a warpgroup's part of a tile.

// The bytes from the start of a stage of A to this warpgroup's first row. The shuffle tells the compiler that the whole
// warp has the same value, so descriptors are made in uniform registers.
DEVICE int own_rows() { return place_in_stage<A>(WARPS_M > 4 ? __shfl_sync(~0u, warp_m() / 4 * 64, 0) : 0, 0); }

// Starts the products of 16 terms, from term `a_k` of one operand and `b_k` of the other. `a` is at the warpgroup's own
// rows. Unless ADD is set they replace the accumulators.
template <int ADD> DEVICE void start_products(Accumulators& sums, int a, int a_k, int b, int b_k) {
    FOR(m, EACH_M) atom<ADD>(sums[0][0][m], descriptor<A>(a, m * WARPS_M * 16, a_k), descriptor<B>(b, 0, b_k));
}
