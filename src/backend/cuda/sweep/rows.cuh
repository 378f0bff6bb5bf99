// The states of a thread's two rows. Four neighbouring threads share each row.

typedef float Tile[COLUMNS / 8][4];

constexpr float LARGEST = 3.402823466e38f;

// What stands for an element outside the matrix.
DEVICE float padding() { return KIND == SUM ? 0 : __uint_as_float(GREATEST ? 0xff800000 : 0x7f800000); }
DEVICE float finite(float peak) { return fminf(fmaxf(peak, -LARGEST), LARGEST); }
DEVICE float partner(float own, int mask) { return __shfl_xor_sync(0xffffffff, own, mask); }
// NaN beats any number.
DEVICE bool beats(float x, float y) { return y == y && !(GREATEST ? x <= y : x >= y); }

// Stores the thread's numbers of one row, each times `factor`. Its first lies at `place` of `count` places.
template <int RUNS>
DEVICE void store_row(Output* row, const float (&x)[RUNS][4], int h, float factor, int place, int count, long long step) {
    FOR(n, RUNS) {
        int own = place + 8 * n;
        float first = x[n][2 * h] * factor, second = x[n][2 * h + 1] * factor;
        if (STORES_PAIRS && own < count) put_pair(row + own, first, 0.f, second, 0.f);
        if (!STORES_PAIRS && own < count) put(row + own * step, first, 0.f);
        if (!STORES_PAIRS && own + 1 < count) put(row + (own + 1) * step, second, 0.f);
    }
}

// `row` and `column` are the thread's first.
DEVICE void store_elements(const Tile& x, const Arguments& p, const Work& work, int row, int column) {
    FOR(h, 2) if (row + 8 * h < p.rows)
        store_row(p.output.row<Output>(work.entry, row + 8 * h), x, h, 1, column, p.columns, p.output.across);
}

struct Rows {
    // The total, the best element or the peak; and the column of the best, or the sum of the powers.
    float first[2], second[2] = {};
    // The sums of the second product, laid out as a tile is.
    float sums[WIDTH / 8][4] = {};

    METHOD Rows() { first[0] = first[1] = padding(); }

    METHOD void merge(int h, float element, float column) {
        if (KIND == SUM) first[h] += element;
        else if (beats(element, first[h])) first[h] = element, second[h] = column;
    }

    // Takes a tile, in which the thread's first column is `column`. Its elements become the weights of the values.
    METHOD void reduce(Tile& x, float column) {
        FOR(h, 2) {
            if constexpr (KIND == ONLINE) {
                float peaks[2] = {first[h], first[h]}, totals[2] = {};
                FOR(n, COLUMNS / 8) FOR(i, 2) peaks[i] = fmaxf(peaks[i], x[n][2 * h + i]);
                float peak = fmaxf(peaks[0], peaks[1]);
                if (HAS_VALUES) FOR(bit, 2) peak = fmaxf(peak, partner(peak, 1 << bit));
                float shift = finite(peak), factor = quick_exp(finite(first[h]) - shift);
                FOR(n, COLUMNS / 8) FOR(i, 2) totals[i] += x[n][2 * h + i] = quick_exp(x[n][2 * h + i] - shift);
                first[h] = peak, second[h] = fmaf(second[h], factor, totals[0] + totals[1]);
                if (HAS_VALUES) FOR(n, WIDTH / 8) FOR(i, 2) sums[n][2 * h + i] *= factor;
            } else if constexpr (!HAS_VALUES) {
                FOR(n, COLUMNS / 8) FOR(i, 2) merge(h, x[n][2 * h + i], column + (8 * n + i));
            }
        }
    }

    // Merges the states of the threads that share a row.
    METHOD void join(int h) {
        FOR(bit, 2) {
            float x = partner(first[h], 1 << bit), y = partner(second[h], 1 << bit);
            if constexpr (KIND == ONLINE) {
                float peak = fmaxf(first[h], x);
                second[h] = second[h] * quick_exp(finite(first[h]) - finite(peak)) + y * quick_exp(finite(x) - finite(peak));
                first[h] = peak;
            } else {
                if (KIND == BEST && !beats(first[h], x) && y < second[h]) first[h] = x, second[h] = y;
                merge(h, x, y);
            }
        }
    }

    // Leaves the state of a part for the kernel that merges the parts.
    METHOD void store_state(const Arguments& p, const Work& work, int h, int row, int place) {
        int fields = HEAD + (HAS_VALUES ? p.width : !HEAD);
        float* state = p.states + (((long long)work.part * p.entries + work.number) * p.rows + row) * fields;
        if (place == 0 && (HEAD || !HAS_VALUES)) state[0] = first[h];
        if (place == 0 && HEAD) state[1] = second[h];
        if (HAS_VALUES) FOR(n, WIDTH / 8) FOR(i, 2)
            if (place + 8 * n + i < p.width) state[HEAD + place + 8 * n + i] = sums[n][2 * h + i];
    }

    METHOD void store_outputs(const Arguments& p, const Work& work, int h, int row, int place) {
        Output* output = p.output.row<Output>(work.entry, row);
        if constexpr (HAS_VALUES) {
            store_row(output, sums, h, KIND == ONLINE ? 1 / second[h] : 1, place, p.width, p.output.across);
        } else if (place == 0) {
            put(output, KIND == ONLINE ? second[h] : first[h], 0.f);
            Second* other = p.second.row<Second>(work.entry, row);
            store_second(other, first[h], second[h]);
        }
    }

    template <class Element> DEVICE void store_second(Element* to, float x, float y) {
        // The peak has passed over any NaN, but the sum of the powers has not.
        if constexpr (HAS_SECOND && KIND == ONLINE) put(to, y == y ? x : y, 0.f);
        else if constexpr (HAS_SECOND) *to = (Element)y;
    }

    // `row` and `place` are the thread's first.
    METHOD void store(const Arguments& p, const Work& work, int row, int place) {
        FOR(h, 2) {
            join(h);
            if (row + 8 * h >= p.rows) continue;
            if (p.parts > 1) store_state(p, work, h, row + 8 * h, place);
            else store_outputs(p, work, h, row + 8 * h, place);
        }
    }
};

// The sums of earlier runs of BANKED columns, unless that is 0. Tensor cores truncate, so one long chain would come out too
// small. `volatile` keeps the bank out of the registers.
struct Bank {
    // What the sums are relative to; the sum of the powers, or the total; and the sums of the second product.
    volatile float peak[2], total[2], sums[WIDTH / 8][4];

    METHOD Bank() {
        if (!BANKED) return;
        FOR(h, 2) peak[h] = padding(), total[h] = 0;
        if (HAS_VALUES) FOR(n, WIDTH / 8) FOR(i, 4) sums[n][i] = 0;
    }

    // Adds up the sums of the bank and of `rows`. They end in the rows if `IS_LAST`, and else in the bank.
    template <bool IS_LAST> METHOD void join(Rows& rows) {
        FOR(h, 2) {
            const float factor = KIND == ONLINE ? quick_exp(finite(peak[h]) - finite(rows.first[h])) : 1;
            const auto add = [factor](volatile float& banked, float& own) {
                own = fmaf(banked, factor, own);
                if (!IS_LAST) banked = own, own = 0;
            };
            peak[h] = rows.first[h];
            add(total[h], KIND == ONLINE ? rows.second[h] : rows.first[h]);
            if (HAS_VALUES) FOR(n, WIDTH / 8) FOR(i, 2) add(sums[n][2 * h + i], rows.sums[n][2 * h + i]);
        }
    }
};
