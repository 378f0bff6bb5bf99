
struct Parameters {
    const A* a;
    const B* b;
    C* c;
    const D* d;
    // The flags that a kernel with a gate looks at.
    const unsigned* unusual;
    double alpha[2], beta[2];
    // The elements from one part of a split sum to the next.
    long long outputs;
    Index strides[4][AXES];
    int extents[AXES];
    // The tiles along each axis.
    Divisor counts[AXES];
    // An item is one part of one tile's sum. It takes `steps_each` of the sum's `steps`.
    unsigned items, steps, steps_each;
#if BANDED
    // The tiles in a plane, in one of its bands, and in a row of a whole band and of the last one.
    Divisor plane, band, widths[2];
    unsigned columns;
#endif
};

#if BANDED
// The number, counted row by row, of the tile that comes at this place when they are counted band by band.
DEVICE unsigned unband(const Parameters& p, unsigned planes) {
    unsigned bands = take_digit(planes, p.plane), row = take_digit(bands, p.band), first = bands * p.widths[0].value;
    Divisor width = first + p.widths[0].value < p.columns ? p.widths[0] : p.widths[1];
    unsigned column = first + take_digit(row, width);
    return planes * p.plane.value + row * p.columns + column;
}
#endif

// Where a box starts in each tensor, and how many elements each axis has from there on.
struct Corner {
    Index a, b, c, d;
    int left[AXES];
};

// Where an element lies in the result and in the addend, from the corner.
struct Spot {
    Index c, d;
    bool inside;
};

// One thread's sums: real and imaginary parts, matrices, sets of 16 rows, sets of 8 columns, and two by two elements.
typedef Real Sums[PARTS][EACH_G][EACH_M][EACH_N][4];

