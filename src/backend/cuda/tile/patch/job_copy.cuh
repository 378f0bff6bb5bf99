// A copy's work on a job. Its threads move their elements from one image to the other, bit for bit or widened.

struct Work {
    static constexpr int SIZE = sizeof(Element), WORDS = (SIZE + 3) / 4;

    METHOD void run(const Job& job, int a, int, unsigned, bool, const Box<C, Result>& result) {
        // A 16-bit element keeps the word that it came in.
        unsigned words[2 * EACH_M][2 * EACH_N][WORDS];
        auto place = [](int row, int column) { return (A_ROLE == M ? row : column) % A_WIDTH; };
        Places<A> from(job);
        FOR(row, 2 * EACH_M) FOR(column, 2 * EACH_N) if (place(row, column) == 0) {
            unsigned vector[(A_WIDTH * SIZE + 3) / 4];
            load_elements<StoredA, A_WIDTH>(vector, a + from.of(0, row, column));
            FOR(at, A_WIDTH) FOR(word, WORDS)
                words[row + (A_ROLE == M) * at][column + (A_ROLE == N) * at][word] = vector[at * SIZE / 4 + word];
        }
        Places<C> to(job);
        FOR(row, 2 * EACH_M) FOR(column, 2 * EACH_N) if ((C_ROLE == M ? row : column) % C_WIDTH == 0) {
            constexpr int DOWN = C_ROLE == M, ACROSS = C_ROLE == N;
            union { ResultBits bits; unsigned words[(C_WIDTH * SIZE + 3) / 4]; } vector;
            FOR(at, (C_WIDTH * SIZE + 3) / 4) {
                int element = at * 4 / SIZE, i = row + DOWN * element, j = column + ACROSS * element;
                unsigned low = place(i, j) % 2 ? 0x32 : 0x10, high = place(i + DOWN, j + ACROSS) % 2 ? 0x7600 : 0x5400;
                if (SIZE > 2) vector.words[at] = words[i][j][at % WORDS];
                else vector.words[at] = __byte_perm(words[i][j][0], words[i + DOWN][j + ACROSS][0], low | high);
            }
            // Bytes were held in 16 bits each.
            if (sizeof(Result) == 1) FOR(at, (C_WIDTH + 3) / 4)
                vector.words[at] = __byte_perm(vector.words[2 * at], vector.words[C_WIDTH > 2 ? 2 * at + 1 : 0], 0x6420);
            *(ResultBits*)at_offset(result.image + to.of(0, row, column)) = vector.bits;
        }
    }
};
