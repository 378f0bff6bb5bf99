// The entry point of a tile kernel, and the pipeline that feeds its products.

// The next step along the sum whose operands are to be fetched. It runs ahead of the products, from tile to tile.
struct Cursor {
    unsigned item, step, end;
    int stage;
    // Flips each time that the stages have all been used.
    unsigned parity;
    Corner tile;
};

DEVICE void next_stage(int& stage, unsigned& parity) {
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    if (BULK) parity ^= stage == 0;
}

#if BULK
// Each stage has a barrier for its copies to arrive at, and one for the warps that have read it.
#define FILLED(stage) (BARRIERS + (stage) * 16)
#define EMPTIED(stage) (BARRIERS + (stage) * 16 + 8)
#define MAPS , const __grid_constant__ Map map_a, const __grid_constant__ Map map_b
#define FETCH_NEXT() fetch_next(p, cursor, map_a, map_b)
// Whether a step's products are still under way when `multiply` returns.
#define LAGS (MATH == WARPGROUP && AHEAD < STAGES - 1)

DEVICE void release(int stage) {
    __syncwarp();
    if (LANE == 0) arrive(EMPTIED(stage));
}
#else
#define MAPS
#define FETCH_NEXT() fetch_next(p, cursor, held)
#endif

DEVICE void begin_item(const Parameters& p, Cursor& cursor) {
    unsigned split = locate_tile(p, cursor.item, cursor.tile);
    cursor.step = split * p.steps_each;
    cursor.end = min(cursor.step + p.steps_each, p.steps);
}

DEVICE void advance(const Parameters& p, Cursor& cursor) {
    next_stage(cursor.stage, cursor.parity);
    if (ONE_STEP || ++cursor.step == cursor.end) {
        cursor.item += gridDim.x;
        begin_item(p, cursor);
    }
}

#if BULK
DEVICE void fetch_next(const Parameters& p, Cursor& cursor, const Map& map_a, const Map& map_b) {
    if (threadIdx.x == 0 && cursor.item < p.items) {
        Corner corner = cursor.tile;
        locate_step(p, cursor.step, corner);
        await_phase(EMPTIED(cursor.stage), cursor.parity ^ 1);
        expect(FILLED(cursor.stage), BULK_BYTES);
        fetch_boxes_a(p, corner, A_START + cursor.stage * A_BYTES, map_a, FILLED(cursor.stage));
        fetch_boxes_b(p, corner, B_START + cursor.stage * B_BYTES, map_b, FILLED(cursor.stage));
        advance(p, cursor);
    }
    __syncwarp();
}
#else
DEVICE void fetch_next(const Parameters& p, Cursor& cursor, Held& held) {
    if (cursor.item < p.items) {
        Corner corner = cursor.tile;
        locate_step(p, cursor.step, corner);
        if (!A_RESIDENT) fetch_a(p, corner, A_START + cursor.stage * A_BYTES, held);
        if (!B_RESIDENT) fetch_b(p, corner, B_START + cursor.stage * B_BYTES, held);
        advance(p, cursor);
    }
    commit_copies();
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) einfold_tile(const Parameters p MAPS) {
    if (PADDED_DEPTH) {
        // No copy ever writes the terms that round the depth up.
#pragma unroll 1
        for (int at = threadIdx.x * 16; at < C_START; at += THREADS * 16) *(uint4*)(shared + at) = uint4{};
        __syncthreads();
    }
    Cursor cursor;
    Held held = {};
    cursor.item = blockIdx.x;
    cursor.stage = cursor.parity = 0;
    begin_item(p, cursor);
    await_previous();
    if (FLAGS > 0) {
        unsigned unusual = 0;
        for (int at = threadIdx.x; at < FLAGS; at += THREADS) unusual |= p.unusual[at];
        if ((__syncthreads_or(unusual) != 0) != FOR_UNUSUAL) return;
    }
#pragma unroll 1
    for (unsigned step = 0; step < (A_RESIDENT || B_RESIDENT ? p.steps : 0); step++) {
        Corner corner = cursor.tile;
        locate_step(p, step, corner);
        int a = A_START + step * A_BYTES, b = B_START + step * B_BYTES;
        if (A_RESIDENT) fetch_a(p, corner, a, held), deposit_a(p, a, held);
        if (B_RESIDENT) fetch_b(p, corner, b, held), deposit_b(p, b, held);
    }
#if BULK
    // A real loop: where these are only predicated, racecheck takes every thread to make them, at any address.
#pragma unroll 1
    for (int at = opaque(threadIdx.x == 0 ? 0 : STAGES); at < STAGES; at++)
        make_barrier(opaque(FILLED(at)), 1), make_barrier(opaque(EMPTIED(at)), THREADS / 32);
    commit_copies();
    await_copies<0>();
    publish_shared();
    __syncthreads();
#endif
#pragma unroll 1
    for (int ahead = 0; ahead < AHEAD; ahead++) FETCH_NEXT();

    int stage = 0;
    unsigned parity = 0;
#pragma unroll 1
    for (unsigned item = blockIdx.x; item < p.items; item += gridDim.x) {
        Corner tile;
        unsigned step = ONE_STEP ? 0 : locate_tile(p, item, tile) * p.steps_each;
        unsigned end = ONE_STEP ? 1 : min(step + p.steps_each, p.steps);
#if DEFERS
        // The results of the tile before leave during this one's steps, some batches in each.
        unsigned drained = item == blockIdx.x ? BATCHES : 0, quota = (BATCHES - 1) / (end - step) + 1;
#endif
#if BULK
        // The stage of this tile's step before, if there was one.
        int previous = -1;
#endif
        Sums sums;
        EACH_SUM(sums AT = 0)
#pragma unroll 1
        do {
            int a = A_START + (A_RESIDENT ? step : stage) * A_BYTES;
            int b = B_START + (B_RESIDENT ? step : stage) * B_BYTES;
#if BULK
            // Staged results pass from thread to thread, so the warps still meet once a tile.
            if (STAGED && previous < 0) __syncthreads();
            await_phase(FILLED(stage), parity);
#else
            if (!A_RESIDENT) deposit_a(p, a, held);
            if (!B_RESIDENT) deposit_b(p, b, held);
            await_copies<AHEAD - 1>();
            align_a(p, a, held), align_b(p, b, held);
#if MATH == WARPGROUP || MATH == PLANES
            publish_shared();
#endif
            __syncthreads();
#endif
            if (!FETCHES_LATE) FETCH_NEXT();
            multiply(sums, a, b, [&] {
                if (FETCHES_LATE) FETCH_NEXT();
#if DEFERS
                if (drained < BATCHES) {
                    locate_tile(p, opaque(item - gridDim.x), tile);
                    drain(p, tile, drained, drained + quota);
                }
                drained += quota;
#endif
            });
#if BULK
            if (!LAGS || previous >= 0) release(LAGS ? previous : stage);
            previous = stage;
#endif
            next_stage(stage, parity);
        } while (++step < end);
#if MATH == WARPGROUP
        await_products<0>();
        EACH_SUM(pin(sums AT))
#endif
#if BULK
        if (LAGS) release(previous);
#endif
        locate_tile(p, opaque(item), tile);
        store(p, tile, sums);
#if DEFERS
        if (item + gridDim.x >= p.items) __syncthreads(), drain(p, tile, 0, BATCHES);
#endif
    }
}
