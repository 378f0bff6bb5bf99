// Adds the products of one set of rows and all the columns of a warp.
//
// `left` has the fragments of the real parts, of the imaginary parts and of those negated, and `right` the first two. A
// complex product x·y is four real ones, in an order that follows the step's inputs, which are B and A if SWAPPED. So the
// imaginary part always gains re(x)·im(y) before im(x)·re(y), in every kernel. For real numbers `imaginary` is not used.
DEVICE void multiply_parts(Real (&real)[EACH_N][4], Real (&imaginary)[EACH_N][4], Fragment (&left)[3][4],
                           Fragment (&right)[EACH_N][2][2]) {
    FOR(n, EACH_N) {
        atom(real[n], left[0], right[n][0]);
        if (PARTS == 2) atom(imaginary[n], left[SWAPPED], right[n][!SWAPPED]);
    }
    FOR(n, EACH_N * (PARTS - 1)) {
        atom(real[n], left[2], right[n][1]);
        atom(imaginary[n], left[!SWAPPED], right[n][SWAPPED]);
    }
}
