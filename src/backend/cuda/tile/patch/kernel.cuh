// A patch kernel. Blocks are persistent, and their copies run some turns ahead of the products, across patches too.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
einfold_patch(const __grid_constant__ Arguments arguments) {
    constexpr unsigned AHEAD = STAGES - 1, WARPS = THREADS / 32, JOB_COUNT = JOBS[G] * JOBS[M] * JOBS[N];
    __builtin_assume(threadIdx.x < THREADS);
    const PatchArguments& p = arguments.patch;
    const unsigned turns = ((p.items - 1 - blockIdx.x) / gridDim.x + 1) * p.steps_each.value;
    if (threadIdx.x >= THREADS - CORNERS / 2) find_corner(p, THREADS - 1 - threadIdx.x);
    list_pieces(p, A), list_pieces(p, B);
    __syncthreads();
    await_previous();

    // A resident operand has one stage, whose size counts as 0, and is fetched once.
    auto fetch = [&](unsigned turn, int stage) {
        if (turn < turns) {
            uint4 at = corner(turn);
            bool has_terms = !HAS_EMPTY_STEPS || (at.w & 1);
            if (has_terms && (turn == 0 || STAGE_BYTES[A]))
                Box<A, const StoredA>(p.a, at.x, at.w, stage).fetch(at.x >= p.last_corners[A]);
            if (!IS_COPY && has_terms && (turn == 0 || STAGE_BYTES[B]))
                Box<B, const StoredB>(p.b, at.y, at.w, stage).fetch(at.y >= p.last_corners[B]);
        }
        commit_copies();
    };
#pragma unroll 1
    for (unsigned turn = 0; turn < AHEAD; turn++) fetch(turn, turn);
    if (!DIRECT) list_pieces(p, C);
    Matrices::list(p), Rows::list(p), Columns::list(p), Terms::list(p);

    Work work;
    unsigned step = 0, stage = 0;
#pragma unroll 1
    for (unsigned turn = 0; turn < turns; turn++) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        uint4 here = corner(turn);
        fetch(turn + AHEAD, stage == 0 ? AHEAD : stage - 1);
        // The last warp has the fewest jobs.
        if (turn % (CORNERS / 2) == CORNERS / 4 && threadIdx.x >= THREADS - CORNERS / 2)
            find_corner(p, turn + CORNERS / 4 + THREADS - 1 - threadIdx.x);

        int a = Box<A, const StoredA>(p.a, here.x, here.w, stage).image;
        int b = Box<B, const StoredB>(p.b, here.y, here.w, stage).image;
        Box<C, Result> result(p.c, here.z, here.w | 1, 0);
        bool is_last = ONE_STEP || ++step == p.steps_each.value;
        // Where a sum takes several steps, a warp has at most one job, and keeps its sums from one to the next.
#pragma unroll 1
        for (unsigned number = threadIdx.x / 32; number < JOB_COUNT; number += WARPS) {
            work.run(Job(number), a, b, here.w, is_last, result);
            if (JOB_COUNT <= WARPS) break;
        }
        if (is_last && !DIRECT) __syncthreads(), result.drain();
        step = is_last ? 0 : step, stage = stage == AHEAD ? 0 : stage + 1;
    }
}
