// A product's work on a job. Its threads gather their fragments from the images, and scatter their results.

typedef Real Accumulators[PARTS][EACH_G][EACH_M][EACH_N][4];

// The elements of one factor that a thread holds for one instruction's terms. It loads WIDTH neighbours along ROLE at
// once.
template <class Stored, int LINES, int ROLE, int WIDTH> struct Factor {
    static constexpr int SIZE = sizeof(Element), WORDS = (SIZE + 3) / 4;
    // The offsets of its matrices, and of its rows or columns.
    int matrices[EACH_G], lines[LINES];
    // A 16-bit element keeps the word that it came in.
    unsigned words[EACH_G][LINES][TERMS][WORDS];

    DEVICE int place(int g, int line, int term) { return (ROLE == G ? g : ROLE == K ? term : line) % WIDTH; }

    METHOD void load(int image, const int (&terms)[TERMS]) {
        FOR(g, EACH_G) FOR(line, LINES) FOR(term, SHALLOW ? TERMS / 2 : TERMS) if (place(g, line, term) == 0) {
            unsigned vector[(WIDTH * SIZE + 3) / 4];
            load_elements<Stored, WIDTH>(vector, image + matrices[g] + lines[line] + terms[term]);
            FOR(at, WIDTH) FOR(word, WORDS)
                words[g + (ROLE == G) * at][line + (ROLE == M || ROLE == N) * at][term + (ROLE == K) * at][word] =
                    vector[at * SIZE / 4 + word];
        }
    }

    // One fragment of the first or the second half of the terms. `mask` clears the terms that do not exist.
    METHOD Fragment fragment(int g, int line, int half, int part, unsigned mask) const {
        if constexpr (IS_HALF) {
            if (SHALLOW && half == 1) return 0;
            const auto* pair = words[g][line] + 2 * half;
            if (ROLE == K) return pair[0][0] & mask;
            return __byte_perm(pair[0][0], pair[1][0], place(g, line, 0) % 2 ? 0x7632 : 0x5410) & mask;
        } else {
            const unsigned* own = words[g][line][half] + part * WORDS / PARTS;
            if constexpr (WORDS == PARTS) return __uint_as_float(own[0] & mask);
            else return __hiloint2double(own[1] & mask, own[0] & mask);
        }
    }
};

struct Work {
    Accumulators sums = {};

    METHOD void run(const Job& job, int a, int b, unsigned limits, bool is_last, const Box<C, Result>& result) {
        if (ONE_STEP) clear();
        if (!HAS_EMPTY_STEPS || (limits & 1)) multiply(job, a, b, limits);
        if (is_last) store(job, result), clear();
    }

    METHOD void clear() {
        FOR(part, PARTS) FOR(g, EACH_G) FOR(m, EACH_M) FOR(n, EACH_N) FOR(i, 4) sums[part][g][m][n][i] = 0;
    }

    // Adds the products of the images at `a` and `b`.
    METHOD void multiply(const Job& job, int a, int b, unsigned limits) {
        Factor<StoredA, 2 * EACH_M, A_ROLE, A_WIDTH> left;
        Factor<StoredB, EACH_N, B_ROLE, B_WIDTH> right;
        Matrices::offsets<A>(left.matrices, job.g, 0), Rows::offsets<A>(left.lines, job.m, lane() / 4);
        Matrices::offsets<B>(right.matrices, job.g, 0), Columns::offsets<B>(right.lines, job.n, lane() / 4);
        int in_a[TERMS], in_b[TERMS];
        auto add = [&](unsigned first_mask, unsigned second_mask) {
            unsigned masks[2] = {first_mask, second_mask};
            left.load(a, in_a), right.load(b, in_b);
            FOR(g, EACH_G) {
                // The fragments are the real parts, the imaginary parts, and for the left factor those negated.
                Fragment x[3][4], y[EACH_N][2][2];
                FOR(n, EACH_N) FOR(part, PARTS) FOR(i, 2) {
                    y[n][part][i] = right.fragment(g, n, i, part, masks[i]);
                    if (part == 1 && B_CONJUGATE) y[n][part][i] = -y[n][part][i];
                }
                FOR(m, EACH_M) {
                    FOR(part, PARTS) FOR(i, 4) x[part][i] = left.fragment(g, 2 * m + i % 2, i / 2, part, masks[i / 2]);
                    if (PARTS == 2) FOR(i, 4) x[2][i] = A_CONJUGATE ? x[1][i] : -x[1][i], x[1][i] = -x[2][i];
                    multiply_parts(sums[0][g][m], sums[PARTS - 1][g][m], x, y);
                }
            }
        };

        // An image holds other elements where a step has no terms, so both factors are cleared there. Unless the step
        // HAS_HOLES, its terms all come before those places.
        constexpr unsigned DEPTH = 4 * TERMS;
        unsigned terms = length_of(limits, K);
        unsigned whole = HAS_HOLES && ((limits ^ LIMITS) & TERM_FIELDS) ? 0 : terms / DEPTH;
#pragma unroll UNROLL
        for (unsigned slice = 0; slice < (SIZES[K] < DEPTH ? 0 : whole); slice++) {
            Terms::offsets<A, 1, false>(in_a, slice, lane() % 4), Terms::offsets<B, 1, false>(in_b, slice, lane() % 4);
            add(~0u, ~0u);
        }
        auto add_masked = [&](unsigned slice) {
            unsigned spots[2 * TERMS], masks[2] = {};
            if (HAS_HOLES) look_up(spots, FAR_TABLES[K], slice * 4 + lane() % 4);
            FOR(i, TERMS) {
                unsigned term = Terms::first(slice, lane() % 4) + Terms::distance(i);
                bool exists = HAS_HOLES ? is_inside(limits, spots[2 * i + 1]) : term < terms;
                masks[2 * i / TERMS] |= !exists ? 0 : IS_HALF ? 0xffffu << i % 2 * 16 : ~0u;
            }
            Terms::offsets<A>(in_a, slice, lane() % 4), Terms::offsets<B>(in_b, slice, lane() % 4);
            add(masks[0], masks[1]);
        };
#pragma unroll 1
        for (unsigned slice = whole; HAS_HOLES && slice * DEPTH < terms; slice++) add_masked(slice);
        if (!HAS_HOLES && terms % DEPTH != 0) add_masked(SIZES[K] < DEPTH ? 0 : whole);
    }

    // Rounds the sums, and stores them in the result's image, or if DIRECT in device memory.
    METHOD void store(const Job& job, const Box<C, Result>& box) const {
        Places<C> places(job);
        unsigned far_matrices[2 * EACH_G], far_rows[4 * EACH_M], far_columns[4 * EACH_N];
        if constexpr (DIRECT) {
            look_up(far_matrices, FAR_TABLES[G], job.g), look_up(far_rows, FAR_TABLES[M], job.m * 8 + lane() / 4);
            look_up(far_columns, FAR_TABLES[N], job.n * 4 + lane() % 4);
        }
        FOR(g, EACH_G) FOR(row, 2 * EACH_M) FOR(column, 2 * EACH_N) {
            if ((C_ROLE == G ? g : C_ROLE == M ? row : column) % C_WIDTH != 0) continue;
            Compute values[C_WIDTH][2];
            FOR(at, C_WIDTH) FOR(part, 2) {
                int i = row + (C_ROLE == M) * at, j = column + (C_ROLE == N) * at;
                Real sum = sums[part % PARTS][g + (C_ROLE == G) * at][i / 2][set_of(j)][i % 2 * 2 + side_of(j)];
                // Adding zero drops the sign of a zero, which would otherwise depend on how much padding the sum had.
                values[at][part] = (Compute)sum + (Compute)0;
            }
            if constexpr (DIRECT) {
                int slot = side_of(column) * EACH_N + set_of(column);
                const unsigned *x = far_matrices + 2 * g, *y = far_rows + 2 * row, *z = far_columns + 2 * slot;
                if (is_inside(box.limits, x[1] | y[1] | z[1])) put_vector(box.origin + (*x + *y + *z), values);
            } else {
                put_vector((Result*)at_offset(box.image + places.of(g, row, column)), values);
            }
        }
    }

    DEVICE void put_vector(Result* to, const Compute (&values)[C_WIDTH][2]) {
        if constexpr (C_WIDTH == 1) put(to, values[0][0], values[0][1]);
        else {
            union { ResultBits bits; Result at[C_WIDTH]; } vector;
            FOR(i, C_WIDTH / 2) {
                const Compute *x = values[2 * i], *y = values[2 * i + 1];
                put_pair(vector.at + 2 * i, x[0], x[1], y[0], y[1]);
            }
            if constexpr (DIRECT) __stwb((ResultBits*)to, vector.bits);
            else *(ResultBits*)to = vector.bits;
        }
    }
};
