// How the sums of a finished tile become elements of the result.

#define FOR(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define RE(i) sums[0][g][m][n][2 * half + (i)]
#define IM(i) sums[PARTS - 1][g][m][n][2 * half + (i)]

DEVICE Spot operator+(Spot x, Spot y) { return Spot{x.c + y.c, x.d + y.d, x.inside && y.inside}; }

// Runs `action` on each pair of neighbouring columns that this thread has in a row, with their places in `spots`.
#define EACH_PAIR(...)                                                                                          \
    FOR(g, EACH_G) FOR(n, EACH_N) FOR(m, EACH_M) FOR(half, 2) {                                                 \
        Spot line = spot_g(p, tile, WARP_G + g * WARPS_G) + spot_m(p, tile, row + m * WARPS_M * 16 + half * 8); \
        Spot spots[2] = {line + spot_n(p, tile, column + n * 8), line + spot_n(p, tile, column + n * 8 + 1)};   \
        __VA_ARGS__                                                                                             \
    }

// Multiplies by a scalar, which has no imaginary part unless the sums do.
DEVICE void scale(Real& x, Real& y, const double* by) {
    Real u = by[0], v = by[1], old = x;
    x = PARTS == 2 ? old * u - y * v : old * u;
    if (PARTS == 2) y = old * v + y * u;
}

DEVICE void store(const Parameters& p, const Corner& tile, Sums& sums) {
    unsigned row = WARP_M * 16 + LANE / 4, column = WARP_N * EACH_N * 8 + LANE % 4 * 2;
    if (!STAGED || ADDEND) row = opaque(row), column = opaque(column);
    if (ALPHA) FOR(g, EACH_G) FOR(m, EACH_M) FOR(n, EACH_N) FOR(half, 2) FOR(i, 2) scale(RE(i), IM(i), p.alpha);
    // The addend may be the result itself, so all its loads come before any store.
    if (ADDEND) EACH_PAIR(FOR(i, 2) {
        D old = spots[i].inside ? p.d[tile.d + spots[i].d] : D{};
        Real x = re(old), y = D_CONJUGATE ? -im(old) : im(old);
        if (BETA) scale(x, y, p.beta);
        RE(i) += x;
        if (PARTS == 2) IM(i) += y;
    })
#if STAGED
    if (DEFERS) __syncthreads();
    FOR(g, EACH_G) FOR(m, EACH_M) FOR(half, 2) {
        unsigned matrix = WARP_G + g * WARPS_G, down = m * WARPS_M * 16 + half * 8;
        int line = opaque(C_START + staged_g(matrix) + STAGED_M(row, down));
        if (matrix >= SIZE_G || row + down >= SIZE_M) continue;
        FOR(n, EACH_N) {
#if PAIRED
            if (column + n * 8 < SIZE_N) put((C*)(shared + line + STAGED_N(column, n * 8)), RE(0), IM(0), RE(1), IM(1));
#else
            FOR(i, 2) if (column + n * 8 + i < SIZE_N)
                put((C*)(shared + line + STAGED_N(column, n * 8 + i)), RE(i), IM(i));
#endif
        }
    }
    if (!DEFERS) __syncthreads(), drain(p, tile, 0, BATCHES);
#elif PAIRED
    EACH_PAIR(if (spots[0].inside) put(p.c + (tile.c + spots[0].c), RE(0), IM(0), RE(1), IM(1));)
#else
    EACH_PAIR(FOR(i, 2) if (spots[i].inside) put(p.c + (tile.c + spots[i].c), RE(i), IM(i));)
#endif
}
