// A tile kernel: the scheduler hands out work items, the main loop sums each, and the epilogue stores it.

DEVICE void consume(const Arguments& p, Mainloop& mainloop) {
    epilogue::Epilogue epilogue;
#pragma unroll 1
    for (unsigned item = scheduler::first_item(); item < p.scheduler.items; item += scheduler::item_stride()) {
        Corner tile;
        scheduler::Steps steps = scheduler::locate(p, item, tile);
        epilogue.begin(item, steps);
        Accumulators sums;
        FOR(part, PARTS) FOR(g, EACH_G) FOR(m, EACH_M) FOR(n, EACH_N) FOR(i, 4) sums[part][g][m][n][i] = 0;
        mainloop.sum(p, tile, steps, sums, [&] { epilogue.overlap(p, item); });
        epilogue.finish(p, item, sums);
    }
}

DEVICE void run(const Arguments& p, Mainloop& mainloop) {
    if (PADDED_DEPTH) {
        // No copy ever writes the terms that round the depth up.
#pragma unroll 1
        for (int at = threadIdx.x * 16; at < RING_END; at += blockDim.x * 16) *(uint4*)(shared + at) = uint4{};
        __syncthreads();
    }
    if (scheduler::PICKS) await_previous();
    mainloop.cursor.begin(p);
    if (!scheduler::PICKS) await_previous();
    if (!scheduler::has_work(p.scheduler)) return;
    mainloop.start(p);
    mainloop.divide(p, [&] { consume(p, mainloop); });
}
