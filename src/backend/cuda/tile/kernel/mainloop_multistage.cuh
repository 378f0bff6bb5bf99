// The multistage main loop. All threads copy, PREFETCH steps ahead of the products and across tiles too, and they meet
// at a barrier in every step.

struct Mainloop {
    static constexpr bool SYNCS_EACH_STEP = true;

    A a = {};
    B b = {};
    scheduler::Cursor cursor;
    Ring writing, reading;

    METHOD void fetch_next(const Arguments& p) {
        if (!cursor.is_done(p)) {
            Corner corner = cursor.corner(p);
            if (!A::RESIDENT) a.fetch(p.a, corner, stage_of<A>(writing.stage, 0));
            if (!B::RESIDENT) b.fetch(p.b, corner, stage_of<B>(writing.stage, 0));
            writing.advance();
            cursor.advance(p);
        }
        commit_copies();
    }

    // Fills the pipeline.
    METHOD void start(const Arguments& p) {
        fetch_resident(p, cursor.tile, a, b);
#pragma unroll 1
        for (int step = 0; step < PREFETCH; step++) fetch_next(p);
    }

    // Every thread both copies and multiplies.
    template <class Action> METHOD void divide(const Arguments&, Action consume) { consume(); }

    // Loads the scales of a quantised operand, one step before they are used.
    METHOD void fetch_scales(const Arguments& p, Corner corner, unsigned step) {
        if (!A::HAS_SCALES && !B::HAS_SCALES) return;
        scheduler::locate_step(p, step, corner);
        a.fetch_scales(p.a, corner), b.fetch_scales(p.b, corner);
    }

    // Adds the products of these steps of a tile to `sums`, and calls `meanwhile` once in each step.
    template <class Action>
    METHOD void sum(const Arguments& p, const Corner& tile, scheduler::Steps steps, Accumulators& sums,
                    Action meanwhile) {
        fetch_scales(p, tile, steps.next);
        int rows = own_rows();
#pragma unroll 1
        do {
            int stage_a = stage_of<A>(reading.stage, steps.next), stage_b = stage_of<B>(reading.stage, steps.next);
            if (!A::RESIDENT) a.deposit(p.a, stage_a);
            if (!B::RESIDENT) b.deposit(p.b, stage_b);
            await_copies<PREFETCH - 1>();
            a.realign(p.a, stage_a), b.realign(p.b, stage_b);
            a.widen(p.a, stage_a), b.widen(p.b, stage_b);
            if (steps.next + 1 < steps.end) fetch_scales(p, tile, steps.next + 1);
            if (A::HAS_PROLOGUE || B::HAS_PROLOGUE) {
                Corner corner = tile;
                scheduler::locate_step(p, steps.next, corner);
                a.apply_prologue(p.a, corner, stage_a), b.apply_prologue(p.b, corner, stage_b);
            }
            if (ASYNC_PROXY) fence_async_proxy();
            __syncthreads();
            if (!FETCHES_LATE) fetch_next(p);
            multiply(sums, stage_a + rows, stage_b, [&] {
                if (FETCHES_LATE) fetch_next(p);
                meanwhile();
            });
            reading.advance();
        } while (++steps.next < steps.end);
        await_sums(sums);
    }
};
