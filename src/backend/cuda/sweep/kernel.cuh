// The main loop of a sweep: for each tile of columns, its scores, its elements, and their product with the values.

template <int RUNS> DEVICE void pin(float (&sums)[RUNS][4]) {
    FOR(n, RUNS) FOR(i, 4) pin(sums[n][i]);
}

// Where a block has its multiprocessor to itself, its two warpgroups take turns at their elements. Otherwise they would
// work on them at the same time, and leave the tensor cores idle.
constexpr bool TAKE_TURNS = READERS == 256 && BLOCKS == 1;

DEVICE void await_turn(int group) {
    if (TAKE_TURNS) asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory");
}

// `is_wanted` says whether the other warpgroup has a tile left.
DEVICE void pass_turn(int group, bool is_wanted) {
    if (TAKE_TURNS && is_wanted) asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory");
}

// Starts the products of one score. `row` is the first of the warpgroup within the block, and `previous` the slot that the
// products before may still be reading.
template <int SCORE>
DEVICE void start_score(Tile& sums, Slot& previous, Slot& ring, const Arguments& p, int row) {
    typedef typename Score<SCORE>::A A;
    typedef typename Score<SCORE>::B B;
    int chunk = 0;
#pragma unroll 1
    do {
        Slot slot = take(ring);
        int a = IS_RESIDENT ? Score<SCORE>::AT : slot.start() + B::BYTES, b = slot.start();
        begin_products();
        FOR(k, A::TERMS / 16)
            score_atom<!A::K_MINOR, !B::K_MINOR>(sums, descriptor<A>(a, row, 16 * k), descriptor<B>(b, 0, 16 * k), k + chunk > 0);
        commit_products();
        await_products<1>();
        if (SCORE + chunk > 0) release(previous);
        previous = slot;
    } while (++chunk < chunks(p, SCORE));
}

DEVICE void make_scores(Tile (&scores)[SCORES], Slot& ring, const Arguments& p, int row) {
    Slot previous;
    EACH_SCORE(start_score<SCORE>(scores[SCORE], previous, ring, p, row);)
    await_products<0>();
    release(previous);
}

// Puts the elements in the place of the first score. `row` and `column` are the thread's first.
template <bool IS_INSIDE> DEVICE void make_elements(Tile (&scores)[SCORES], Extras& extras, const Arguments& p, int row, int column) {
    FOR(n, COLUMNS / 8) FOR(i, 4) {
        float x[OPERANDS];
        FOR(score, SCORES) x[score] = scores[score][n][i];
        x[SCORES] = row + i / 2 * 8, x[SCORES + 1] = (float)column + (8 * n + i % 2);
        EACH_EXTRA(x[SCORES + 2 + EXTRA] = extra.at(n, i);)
        float element = term<IS_INSIDE>(p, x);
        scores[0][n][i] = IS_INSIDE || 8 * n + i % 2 < p.columns - column ? element : padding();
    }
}

// Two runs of a tile are a first factor of 16 terms as they lie in the registers.
DEVICE void round_weights(unsigned (&rounded)[COLUMNS / 4], const Tile& weights) {
    FOR(at, COLUMNS / 4) {
        rounded[at] = round_pair(weights[at / 2][at % 2 * 2], weights[at / 2][at % 2 * 2 + 1]);
        asm volatile("" : "+r"(rounded[at]));
    }
}

DEVICE void add_values(Rows& rows, const unsigned* rounded, Slot& ring) {
    Slot slot = take(ring);
    pin(rows.sums);
    begin_products();
    FOR(k, COLUMNS / 16) value_atom<!Values::K_MINOR>(rows.sums, rounded + 4 * k, descriptor<Values>(slot.start(), 0, 16 * k));
    commit_products();
    await_products<0>();
    pin(rows.sums);
    release(slot);
}

DEVICE void read_ring(const Arguments& p, const Work& work, int group) {
    const int top = work.row + 64 * group;
    const int row = work.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    // Between these columns the band holds all the rows of the warpgroup.
    const int bottom = min(top + 64, p.rows) - 1, inside_first = extreme<true>(p.lower, top, bottom);
    const int inside_end = min(extreme<false>(p.upper, top, bottom) + 1, p.columns);

    Slot ring;
    Extras extras;
    EACH_EXTRA(extra.start(plane, work.entry, row, p.rows - 1);)
    Rows rows;
    Bank bank;
    Tile scores[SCORES] = {};
    if (IS_RESIDENT) await_phase(RESIDENT, 0);
    pass_turn(group, group == 1 && work.first < work.end);
#pragma unroll 1
    for (int column = work.first; column < work.end; column += COLUMNS) {
        if constexpr (BANKED > 0) if (column % BANKED == 0) bank.join<false>(rows);
        if (column + COLUMNS <= p.columns) { EACH_EXTRA(extra.fetch<true>(plane, column + pair, 0);) }
        else { EACH_EXTRA(extra.fetch<false>(plane, column + pair, p.columns - 1);) }
        // The first product replaces the scores, so their old values need no registers until then.
        FOR(score, SCORES) FOR(n, COLUMNS / 8) FOR(i, 4) asm volatile("" : "=f"(scores[score][n][i]));
        make_scores(scores, ring, p, 64 * group);
        await_turn(group);
        FOR(score, SCORES) pin(scores[score]);
        if (column >= inside_first && column + COLUMNS <= inside_end) make_elements<true>(scores, extras, p, row, column + pair);
        else make_elements<false>(scores, extras, p, row, column + pair);
        unsigned rounded[COLUMNS / 4];
        if constexpr (KIND == STORED) store_elements(scores[0], p, work, row, column + pair);
        else rows.reduce(scores[0], column + pair);
        if constexpr (HAS_VALUES) round_weights(rounded, scores[0]);
        else FOR(h, 2) pin(rows.first[h]), pin(rows.second[h]);
        pass_turn(group, group == 0 || column + COLUMNS < work.end);
        if constexpr (HAS_VALUES) add_values(rows, rounded, ring);
    }
    if constexpr (BANKED > 0) bank.join<true>(rows);
    if constexpr (KIND != STORED) rows.store(p, work, row, work.place + pair);
}

DEVICE void sweep(const Arguments& p, const Maps& maps) {
    make_barriers();
    // A shuffle tells the compiler that the warpgroup is the same for the whole warp.
    const int group = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
    const Work work(p);
    await_previous();
    // The warpgroup that copies gives its registers to the others, unless they all have the most already.
    constexpr bool LENDS = THREADS * BLOCKS > 256;
    if (group == READERS / 128) {
        if (LENDS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COPYING_REGISTERS));
        if (threadIdx.x == READERS) fill_ring(p, maps, work);
    } else {
        if (LENDS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(READING_REGISTERS));
        read_ring(p, work, group);
    }
}
