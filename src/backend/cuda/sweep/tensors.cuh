// The tensors of a sweep: those that TMA brings to shared memory, and those that threads load themselves.
//
// Of a tile, a thread has two rows that are 8 apart, and two neighbouring columns of every 8. Its element `[n][i]` is in
// its row `i / 2`, and in its column `8 * n + i % 2`.

enum Kind { SUM, EXTREME, BEST, ONLINE, STORED };
constexpr int BATCH_AXES = 3, PANEL = 64;

struct alignas(8) Word { int value; };
struct Entry { int at[BATCH_AXES]; };

// A tensor along the batch, its rows and one more axis.
struct Plane {
    char* origin;
    long long batch[BATCH_AXES], down, across;

    template <class Element> METHOD Element* row(const Entry& entry, int row) const {
        long long offset = row * down;
        FOR(axis, BATCH_AXES) offset += entry.at[axis] * batch[axis];
        return (Element*)origin + offset;
    }
};

// A tile in swizzled panels. Bit `i` of AXES says whether the tensor has axis `i` of the batch.
template <bool TERMS_FIRST, int OUTER, int ALL_TERMS, int AXES> struct Operand {
    static constexpr bool K_MINOR = TERMS_FIRST;
    static constexpr int TERMS = ALL_TERMS, SWIZZLE = 2 * PANEL, ROWS = K_MINOR ? OUTER : TERMS;
    static constexpr int PANELS = ((K_MINOR ? TERMS : OUTER) + PANEL - 1) / PANEL, BYTES = PANELS * ROWS * SWIZZLE;

    // Starts the copy of the tile with this corner. What lies outside the tensor becomes 0.
    DEVICE void fetch(int to, const TensorMap* map, int barrier, const Entry& entry, int outer, int term) {
        FOR(panel, PANELS)
            copy_box(to + panel * ROWS * SWIZZLE, map, barrier, (K_MINOR ? term : outer) + panel * PANEL,
                     K_MINOR ? outer : term, AXES & 1 ? entry.at[0] : 0, AXES & 2 ? entry.at[1] : 0, AXES & 4 ? entry.at[2] : 0);
    }
};

template <int NUMBER> struct Score;

// How an extra varies along the columns. One that is PAIRED is contiguous, and has 16-bit floats in even rows.
enum Across { CONSTANT, STRIDED, CONTIGUOUS, PAIRED };

template <class Element, int COLUMNS, bool HAS_ROWS, Across ACROSS> struct Extra {
    static constexpr int ROWS = HAS_ROWS ? 2 : 1, RUNS = ACROSS == CONSTANT ? 1 : COLUMNS / 8;
    const Element* rows[ROWS];
    // Elements stay as they were loaded until they are used, so that nothing waits for them before.
    Element singles[ROWS][RUNS][2];
    unsigned pairs[ROWS][RUNS];

    // `row` is the thread's first, and `last` that of the matrix.
    METHOD void start(const Plane& plane, const Entry& entry, int row, int last) {
        FOR(h, ROWS) {
            rows[h] = plane.row<Element>(entry, min(row + 8 * h, last));
            if (ACROSS == CONSTANT) singles[h][0][0] = *rows[h];
        }
    }

    // `column` is the thread's first in the tile. Unless the tile IS_WHOLE, those past `last` get earlier elements.
    template <bool IS_WHOLE> METHOD void fetch(const Plane& plane, int column, int last) {
        if constexpr (ACROSS != CONSTANT) FOR(h, ROWS) FOR(n, RUNS) FOR(i, ACROSS == PAIRED ? 1 : 2) {
            long long step = ACROSS == STRIDED ? plane.across : 1;
            const Element* from = IS_WHOLE ? rows[h] + column * step + (8 * n + i) * step
                                           : rows[h] + min(column + 8 * n + i, last - (ACROSS == PAIRED)) * step;
            if (ACROSS == PAIRED) pairs[h][n] = __ldca((const unsigned*)from);
            else singles[h][n][i] = *from;
        }
    }

    METHOD float at(int n, int i) const {
        int h = i / 2 % ROWS;
        if constexpr (ACROSS == PAIRED) return re(Element{(unsigned short)(pairs[h][n] >> i % 2 * 16)});
        else return re(singles[h][n % RUNS][ACROSS == CONSTANT ? 0 : i % 2]);
    }
};
