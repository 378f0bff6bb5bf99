// A block's share of a sweep, and the ring of slots through which its tiles come.
//
// For each tile of columns the ring brings one slot for each chunk of each score's depth, and then one with the values.

constexpr int BARRIERS = RING + SLOTS * SLOT_BYTES, OPERAND_MAPS = 2 * SCORES + HAS_VALUES;
// The other slots let a warpgroup run ahead of the other, so that one multiplies while the other works on its elements.
constexpr int LOOKAHEAD = SLOTS - (SLOTS >= 6 ? 3 : 2);

struct Maps { const TensorMap* at[OPERAND_MAPS]; };

DEVICE int chunks(const Arguments& p, int score) { return IS_RESIDENT ? 1 : (p.depths[score].value + PANEL - 1) / PANEL; }

// The greatest or the least that an edge of the band comes to in these rows.
template <bool IS_GREATEST> DEVICE int extreme(const Word (&edge)[2], int first, int last) {
    return edge[0].value * ((edge[0].value >= 0) == IS_GREATEST ? last : first) + edge[1].value;
}

struct Work {
    Entry entry;
    int number, part, row, place, first, end;

    METHOD explicit Work(const Arguments& p) {
        unsigned rest = blockIdx.x, down = rest % p.down;
        // The longest rows start first.
        row = (LONGEST_LAST ? p.down - 1 - down : down) * ROWS, rest /= p.down;
        place = rest % p.across * WIDTH, rest /= p.across;
        part = rest % p.parts, number = rest /= p.parts;
        FOR(back, BATCH_AXES) {
            unsigned extent = p.batch[BATCH_AXES - 1 - back].value;
            entry.at[BATCH_AXES - 1 - back] = rest % extent, rest /= extent;
        }
        int last = min(row + ROWS, p.rows) - 1;
        first = max(extreme<false>(p.lower, row, last), part * p.chunk) / COLUMNS * COLUMNS;
        end = min(min(extreme<true>(p.upper, row, last) + 1, p.columns), (part + 1) * p.chunk);
    }
};

struct Slot {
    int number = 0, parity = 0;

    METHOD int start() const { return RING + number * SLOT_BYTES; }
    // Each slot has a barrier for its copies to arrive at, and one for the warps that have read it.
    METHOD int full() const { return BARRIERS + number * 16; }
    METHOD int empty() const { return full() + 8; }
    METHOD void advance() {
        if (++number == SLOTS) number = 0, parity ^= 1;
    }
};

struct Ring {
    // The barrier at which the factors that stay in shared memory arrive.
    static constexpr int RESIDENT = BARRIERS + SLOTS * 16;
    Slot writing, reading;
    // What the next slot gets: the operand is a score, or SCORES for the values.
    int column, operand = 0, chunk = 0;

    METHOD void fetch_next(const Arguments& p, const Maps& maps, const Work& work) {
        if (threadIdx.x == 0 && column < work.end) {
            int to = writing.start(), full = writing.full(), count = 1;
            await_phase(writing.empty(), writing.parity ^ 1);
            EACH_SCORE(if (operand == SCORE) {
                typedef Score<SCORE>::A A;
                typedef Score<SCORE>::B B;
                arrive_expecting(full, B::BYTES + (IS_RESIDENT ? 0 : A::BYTES));
                B::fetch(to, maps.at[2 * SCORE + 1], full, work.entry, column, chunk * PANEL);
                if (!IS_RESIDENT) A::fetch(to + B::BYTES, maps.at[2 * SCORE], full, work.entry, work.row, chunk * PANEL);
                count = chunks(p, SCORE);
            })
            if (HAS_VALUES && operand == SCORES) {
                arrive_expecting(full, Values::BYTES);
                Values::fetch(to, maps.at[OPERAND_MAPS - 1], full, work.entry, work.place, column);
            }
            writing.advance();
            if (IS_RESIDENT || ++chunk == count) chunk = 0, operand++;
            if (operand == SCORES + HAS_VALUES) operand = 0, column += COLUMNS;
        }
        __syncwarp();
    }

    // Fills the ring. It returns when the factors that stay have arrived.
    METHOD void start(const Arguments& p, const Maps& maps, const Work& work) {
        // This is a real loop: where the calls are only predicated, racecheck takes every thread to make them.
#pragma unroll 1
        for (int at = opaque(threadIdx.x == 0 ? 0 : SLOTS + 1); at <= SLOTS; at++)
            make_barrier(opaque(Slot{at}.full()), 1), make_barrier(opaque(Slot{at}.empty()), THREADS / 32);
        fence_async_proxy();
        __syncthreads();
        await_previous();
        if (IS_RESIDENT && threadIdx.x == 0) {
            arrive_expecting(RESIDENT, RING);
            EACH_SCORE(Score<SCORE>::A::fetch(Score<SCORE>::AT, maps.at[2 * SCORE], RESIDENT, work.entry, work.row, 0);)
        }
        column = work.first;
#pragma unroll 1
        for (int slot = 0; slot < LOOKAHEAD; slot++) fetch_next(p, maps, work);
        if (IS_RESIDENT) await_phase(RESIDENT, 0);
    }

    // Waits for the next slot.
    METHOD Slot take() {
        Slot slot = reading;
        await_phase(slot.full(), slot.parity);
        reading.advance();
        return slot;
    }

    // Tells the thread that copies that this warp has read the slot.
    DEVICE void release(const Slot& slot) {
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive(slot.empty());
    }
};
