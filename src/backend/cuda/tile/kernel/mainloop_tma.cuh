// The main loop with TMA. One thread starts the copies, and each warp waits for its own data alone, so that one
// warpgroup multiplies while another adds or stores. That thread is the first of those that multiply, or of a further
// warpgroup, the producer, which does nothing else and so refills a stage as soon as it is free.

struct Mainloop {
    static constexpr bool SYNCS_EACH_STEP = false;

    const TensorMap *map_a, *map_b;
    scheduler::Cursor cursor;
    Ring writing, reading;

    // Each stage has a barrier for its copies to arrive at, and one for the warps that have read it.
    DEVICE int full(int stage) { return BARRIERS + stage * 16; }
    DEVICE int empty(int stage) { return BARRIERS + stage * 16 + 8; }

    // Tells the thread that copies that this warp has read the stage.
    DEVICE void release(int stage) {
        __syncwarp();
        if (lane() == 0) arrive(empty(stage));
    }

    // Starts the copies of the next step, once its stage is free.
    METHOD void fetch(const Arguments& p) {
        Corner corner = cursor.corner(p);
        await_phase(empty(writing.stage), writing.parity ^ 1);
        arrive_expecting(full(writing.stage), A::TMA_BYTES + B::TMA_BYTES);
        A::fetch_boxes(corner, stage_of<A>(writing.stage, 0), map_a, full(writing.stage));
        B::fetch_boxes(corner, stage_of<B>(writing.stage, 0), map_b, full(writing.stage));
        writing.advance();
        cursor.advance(p);
    }

    METHOD void fetch_next(const Arguments& p) {
        if (HAS_PRODUCER) return;
        if (threadIdx.x == 0 && !cursor.is_done(p)) fetch(p);
        __syncwarp();
    }

    // Has the threads that multiply call `consume`. A producer gives them most of its registers, and starts all copies.
    template <class Action> METHOD void divide(const Arguments& p, Action consume) {
        if (HAS_PRODUCER && __shfl_sync(~0u, threadIdx.x, 0) >= THREADS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
#pragma unroll 1
            while (threadIdx.x == THREADS && !cursor.is_done(p)) fetch(p);
        } else {
            if (HAS_PRODUCER) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(CONSUMER_REGISTERS));
            consume();
        }
    }

    // Fills the pipeline.
    METHOD void start(const Arguments& p) {
        A a = {};
        B b = {};
        if (!HAS_PRODUCER || threadIdx.x < THREADS) fetch_resident(p, cursor.tile, a, b);
        // This is a real loop: where the calls are only predicated, racecheck takes every thread to make them.
#pragma unroll 1
        for (int at = opaque(threadIdx.x == 0 ? 0 : STAGES); at < STAGES; at++)
            make_barrier(opaque(full(at)), 1), make_barrier(opaque(empty(at)), THREADS / 32);
        commit_copies();
        await_copies<0>();
        fence_async_proxy();
        __syncthreads();
#pragma unroll 1
        for (int step = 0; step < PREFETCH; step++) fetch_next(p);
    }

    // Adds the products of these steps of a tile to `sums`, and calls `meanwhile` once in each step.
    template <class Action>
    METHOD void sum(const Arguments& p, const Corner&, scheduler::Steps steps, Accumulators& sums, Action meanwhile) {
        // This is the stage of the tile's step before, if there was one.
        int previous = -1, rows = own_rows();
#pragma unroll 1
        do {
            await_phase(full(reading.stage), reading.parity);
            int stage_a = stage_of<A>(reading.stage, steps.next), stage_b = stage_of<B>(reading.stage, steps.next);
            multiply(sums, stage_a + rows, stage_b, [&] {
                fetch_next(p);
                meanwhile();
            });
            if (STEPS_IN_FLIGHT == 0) release(reading.stage);
            else if (previous >= 0) release(previous);
            previous = reading.stage;
            reading.advance();
        } while (++steps.next < steps.end);
        await_sums(sums);
        if (STEPS_IN_FLIGHT > 0) release(previous);
    }
};
