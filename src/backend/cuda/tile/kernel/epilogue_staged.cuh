// The epilogue that stages results in shared memory, from where they leave in the order of device memory. If it DEFERS,
// they leave during the next tile's products, in BATCHES that are spread over its steps.

namespace epilogue {

struct Epilogue {
    // The batches of the tile before that have left, and how many leave in each step.
    unsigned drained, quota;

    METHOD void begin(unsigned item, scheduler::Steps steps) {
        drained = item == scheduler::first_item() ? BATCHES : 0;
        quota = (BATCHES - 1) / (steps.end - steps.next) + 1;
        // Staged results pass from thread to thread, so the warps must meet once between two tiles.
        if (!Mainloop::SYNCS_EACH_STEP) meet();
    }

    METHOD void overlap(const Arguments& p, unsigned item) {
        if (DEFERS && drained < BATCHES)
            drain(p.epilogue, scheduler::tile_of(p, item - scheduler::item_stride()), drained, drained + quota);
        drained += quota;
    }

    METHOD void finish(const Arguments& p, unsigned item, Accumulators& sums) {
        Corner tile = scheduler::tile_of(p, item);
        unsigned row = first_row(), column = first_column();
        if (HAS_INPUTS) row = opaque(row), column = opaque(column);
        apply_function(p.epilogue, tile, row, column, sums);
        if (DEFERS) meet();
        FOR(g, EACH_G) FOR(m, EACH_M) FOR(half, 2) {
            unsigned matrix = warp_g() + g * WARPS_G, down = m * WARPS_M * 16 + half * 8;
            int line = opaque(START + staged_g(matrix) + staged_m(row, down));
            if (matrix >= SIZE_G || row + down >= SIZE_M) continue;
            FOR(n, EACH_N) {
                Pair x = pair_of(sums, g, m, n, half);
                Element* to0 = (Element*)(shared + line + staged_n(column, n * 8));
                Element* to1 = (Element*)(shared + line + staged_n(column, n * 8 + 1));
                if (PAIRED) {
                    if (column + n * 8 < SIZE_N) put_pair(to0, x.re0, x.im0, x.re1, x.im1);
                } else {
                    if (column + n * 8 < SIZE_N) put(to0, x.re0, x.im0);
                    if (column + n * 8 + 1 < SIZE_N) put(to1, x.re1, x.im1);
                }
            }
        }
        bool is_last = item + scheduler::item_stride() >= p.scheduler.items;
        if (!DEFERS || is_last) meet(), drain(p.epilogue, tile, 0, BATCHES);
    }
};

}
