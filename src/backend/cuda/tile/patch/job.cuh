// A job: the matrices, rows and columns of a patch that one warp takes at a time.

DEVICE unsigned lane() { return threadIdx.x % 32; }

struct Job {
    unsigned g, m, n;

    METHOD Job(unsigned number)
        : g(JOBS[G] > 1 ? number / JOBS[N] / JOBS[M] : 0), m(number / JOBS[N] % JOBS[M]), n(number % JOBS[N]) {}
};

// A thread's columns come in runs of 2·SPANS[N]. These give the set of 8 that one is in, and which of its two it is
// there.
DEVICE int set_of(int column) { return column / (2 * SPANS[N]) * SPANS[N] + column % SPANS[N]; }
DEVICE int side_of(int column) { return column / SPANS[N] % 2; }

// The offsets in a tensor's image of the elements that a thread holds as it does sums: two rows and two columns of each
// set.
template <int TENSOR> struct Places {
    int matrices[EACH_G], rows[2 * EACH_M], columns[2 * EACH_N];

    METHOD Places(const Job& job) {
        Matrices::offsets<TENSOR>(matrices, job.g, 0), Rows::offsets<TENSOR>(rows, job.m, lane() / 4);
        Columns::offsets<TENSOR, 2>(columns, job.n, lane() % 4 * 2);
    }

    METHOD int of(int g, int row, int column) const {
        return matrices[g] + rows[row] + columns[side_of(column) * EACH_N + set_of(column)];
    }
};
