// A table of matrix products on the f64 tensor cores. A block of threads has one tile. Its stages run through all the
// segments of its problem without a pause, and fragments that the tile lacks are skipped.

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int EACH_M = ROWS / (16 * WARPS_M), EACH_N = COLUMNS / (8 * WARPS_N);
constexpr int SIZE = sizeof(Element), VECTOR = 16 / SIZE;

struct Arguments {
    const Element* factors[2];
    Element* output;
    const Index* records;
    long long start;
};

typedef Vector<Index, 4> Record;

// Copies BYTES to shared memory in the background. Those past `valid` become zeros, and are not read.
template <int BYTES> DEVICE void copy_async(unsigned to, const void* from, int valid) {
    if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES), "r"(valid));
}

// One factor's way to its stages. A stage is lines of terms if TERMS_FIRST, and else lines along the tile's side.
template <int SIDE, bool TERMS_FIRST, int PITCH> struct Feed {
    static constexpr int LENGTH = TERMS_FIRST ? DEPTH : SIDE, LINES = TERMS_FIRST ? SIDE : DEPTH;
    static constexpr int ALONG = TERMS_FIRST ? PITCH : 1, STEP = TERMS_FIRST ? 1 : PITCH, BYTES = LINES * PITCH * SIZE;

    // The next stage's first element, and the strides within its lines and between them.
    const Element* from;
    Index within, between;
    bool is_aligned;

    METHOD void begin(const Element* origin, const Record& walk, Index first, Index entry) {
        from = origin + (walk.at[0] + first * walk.at[1] + entry * walk.at[3]);
        within = walk.at[TERMS_FIRST ? 2 : 1], between = walk.at[TERMS_FIRST ? 1 : 2];
        is_aligned = within == 1 && between % VECTOR == 0 && (unsigned long long)from % 16 == 0;
    }

    // Terms past the end become zeros. Rows or columns past the end may hold anything, as their sums are not stored.
    template <int COUNT> METHOD void copy(unsigned to, int side, int terms) {
        constexpr int ACROSS = LENGTH / COUNT, DOWN = THREADS / ACROSS;
        int at = threadIdx.x % ACROSS * COUNT, line = threadIdx.x / ACROSS;
        int valid = max(0, min(COUNT, (TERMS_FIRST ? terms : side) - at)) * SIZE;
        int lines = (TERMS_FIRST ? side : terms) - line;
        const Element* own = from + ((long long)at * within + (long long)line * between);
        to += (line * PITCH + at) * SIZE;
        FOR(turn, LINES / DOWN) {
            bool exists = turn * DOWN < lines;
            if (exists || !TERMS_FIRST) copy_async<COUNT * SIZE>(to + turn * DOWN * PITCH * SIZE, own, exists ? valid : 0);
            own += (long long)DOWN * between;
        }
    }

    METHOD void advance(unsigned to, int side, int terms) {
        if (VECTOR > 1 && is_aligned) copy<VECTOR>(to, side, terms);
        else copy<1>(to, side, terms);
        from += (long long)DEPTH * (TERMS_FIRST ? within : between);
    }
};

typedef Feed<ROWS, X_TERMS_FIRST, X_PITCH> X;
typedef Feed<COLUMNS, Y_TERMS_FIRST, Y_PITCH> Y;
typedef Real Sums[PARTS][EACH_M][EACH_N][4];

// Adds the products of 8 terms, whose elements for this thread start at `x` and `y`. The warp has so many fragments.
template <bool WHOLE> DEVICE void multiply(Sums& sums, const Element* x, const Element* y, int down, int across) {
    // The fragments are the real parts, the imaginary parts, and for the left factor the negated imaginary parts.
    Fragment left[3][4], right[EACH_N][2][2];
    FOR(n, EACH_N) FOR(i, 2) {
        Element element = y[n * WARPS_N * 8 * Y::ALONG + i * 4 * Y::STEP];
        right[n][0][i] = re(element), right[n][1][i] = im(element);
    }
    FOR(m, EACH_M) if (WHOLE || m < down) {
        FOR(i, 4) {
            Element element = x[(m * WARPS_M * 16 + i % 2 * 8) * X::ALONG + i / 2 * 4 * X::STEP];
            left[0][i] = re(element), left[1][i] = im(element), left[2][i] = -im(element);
        }
        FOR(n, EACH_N) if (WHOLE || n < across) {
            FOR(part, PARTS) atom(sums[part][m][n], left[0], right[n][part]);
            if (PARTS == 2) atom(sums[0][m][n], left[2], right[n][1]);
            if (PARTS == 2) atom(sums[PARTS - 1][m][n], left[1], right[n][0]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) ENTRY(const Arguments arguments) {
    await_previous();
    const Record* tile = (const Record*)(arguments.records + arguments.start + (long long)blockIdx.x * TILE_ENTRIES);
    const int rows = tile[1].at[0], columns = tile[1].at[1], stages = tile[2].at[1];
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    // The warps take turns at the fragments, so that each has its share of a small tile.
    const int row = warp % WARPS_M * 16, column = warp / WARPS_M * 8;
    const int down = (rows - row + 16 * WARPS_M - 1) / (16 * WARPS_M);
    const int across = (columns - column + 8 * WARPS_N - 1) / (8 * WARPS_N);

    X x;
    Y y;
    Index segment = tile[0].at[0];
    // The terms of the current segment that are still to be copied, and four bits for each slot: its terms, in eights.
    int terms = 0;
    unsigned filled = 0;
    auto fill = [&](int stage, int slot) {
        if (stage < stages) {
            if (terms <= 0) {
                const Record* own = (const Record*)(arguments.records + segment);
                x.begin(arguments.factors[0], own[0], tile[1].at[2], tile[2].at[0]);
                y.begin(arguments.factors[1], own[1], tile[1].at[3], tile[2].at[0]);
                terms = own[2].at[0], segment += SEGMENT_ENTRIES;
            }
            unsigned to = shared_address(slot * (X::BYTES + Y::BYTES));
            x.advance(to, rows, terms);
            y.advance(to + X::BYTES, columns, terms);
            filled = filled & ~(15u << 4 * slot) | (min(terms, DEPTH) + 7) / 8 << 4 * slot;
            terms -= DEPTH;
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    Sums sums = {};
    const int x_first = (row + lane / 4) * X::ALONG + lane % 4 * X::STEP;
    const int y_first = X::BYTES / SIZE + (column + lane / 4) * Y::ALONG + lane % 4 * Y::STEP;
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; stage++) fill(stage, stage);
    _Pragma("unroll 1") for (int stage = 0, slot = 0; stage < stages; stage++, slot = slot + 1 == STAGES ? 0 : slot + 1) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fill(stage + STAGES - 1, slot == 0 ? STAGES - 1 : slot - 1);
        const Element* own = (const Element*)(shared + slot * (X::BYTES + Y::BYTES));
        const int eights = filled >> 4 * slot & 15;
        if (down == EACH_M && across == EACH_N && eights == DEPTH / 8) {
            FOR(k, DEPTH / 8) multiply<true>(sums, own + x_first + k * 8 * X::STEP, own + y_first + k * 8 * Y::STEP, 0, 0);
        } else {
            _Pragma("unroll 1") for (int k = 0; k < eights; k++)
                multiply<false>(sums, own + x_first + k * 8 * X::STEP, own + y_first + k * 8 * Y::STEP, down, across);
        }
    }

    Element* output = arguments.output + tile[0].at[2];
    const Index pitch = tile[0].at[3];
    const bool in_pairs = SIZE == 16 || (pitch % 2 == 0 && (unsigned long long)output % (2 * SIZE) == 0);
    FOR(m, EACH_M) FOR(half, 2) {
        const int own_row = row + m * WARPS_M * 16 + half * 8 + lane / 4;
        if (own_row < rows) FOR(n, EACH_N) {
            const int at = column + n * WARPS_N * 8 + lane % 4 * 2;
            Element* to = output + (own_row * pitch + at);
            const Real *real = sums[0][m][n] + 2 * half, *imaginary = sums[PARTS - 1][m][n] + 2 * half;
            if (in_pairs && at + 1 < columns) put_pair(to, real[0], imaginary[0], real[1], imaginary[1]);
            else FOR(i, 2) if (at + i < columns) put(to + i, real[i], imaginary[i]);
        }
    }
}
