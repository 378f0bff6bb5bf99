// A block's share of a sweep, and the ring of slots through which its tiles come.
//
// For each tile of columns the ring brings one slot for each chunk of each score's depth, and then one with the values.

constexpr int BARRIERS = RING + SLOTS * SLOT_BYTES, OPERAND_MAPS = 2 * SCORES + HAS_VALUES;
// The last warpgroup of a block only starts the copies.
constexpr int READERS = THREADS - 128;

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

// The barrier at which the factors that stay in shared memory arrive.
constexpr int RESIDENT = BARRIERS + SLOTS * 16;

DEVICE void make_barriers() {
    // This is a real loop: where the calls are only predicated, racecheck takes every thread to make them.
#pragma unroll 1
    for (int at = opaque(threadIdx.x == 0 ? 0 : SLOTS + 1); at <= SLOTS; at++)
        make_barrier(opaque(Slot{at}.full()), 1), make_barrier(opaque(Slot{at}.empty()), READERS / 32);
    fence_async_proxy();
    __syncthreads();
}

// Waits until the next slot has been read, and readies it for so many bytes.
DEVICE Slot claim(Slot& next, int bytes) {
    Slot slot = next;
    await_phase(slot.empty(), slot.parity ^ 1);
    arrive_expecting(slot.full(), bytes);
    next.advance();
    return slot;
}

// All the copies of a block, which one thread starts.
DEVICE void fill_ring(const Arguments& p, const Maps& maps, const Work& work) {
    if (IS_RESIDENT) {
        arrive_expecting(RESIDENT, RING);
        EACH_SCORE(Score<SCORE>::A::fetch(Score<SCORE>::AT, maps.at[2 * SCORE], RESIDENT, work.entry, work.row, 0);)
    }
    Slot next;
#pragma unroll 1
    for (int column = work.first; column < work.end; column += COLUMNS) {
        EACH_SCORE(_Pragma("unroll 1") for (int term = 0; term < chunks(p, SCORE) * PANEL; term += PANEL) {
            typedef Score<SCORE>::A A;
            typedef Score<SCORE>::B B;
            Slot slot = claim(next, B::BYTES + (IS_RESIDENT ? 0 : A::BYTES));
            B::fetch(slot.start(), maps.at[2 * SCORE + 1], slot.full(), work.entry, column, term);
            if (!IS_RESIDENT) A::fetch(slot.start() + B::BYTES, maps.at[2 * SCORE], slot.full(), work.entry, work.row, term);
        })
        if (HAS_VALUES) {
            Slot slot = claim(next, Values::BYTES);
            Values::fetch(slot.start(), maps.at[OPERAND_MAPS - 1], slot.full(), work.entry, work.place, column);
        }
    }
}

// Waits for the copies to the next slot.
DEVICE Slot take(Slot& next) {
    Slot slot = next;
    await_phase(slot.full(), slot.parity);
    next.advance();
    return slot;
}

// Tells the thread that copies that this warp has read the slot.
DEVICE void release(const Slot& slot) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(slot.empty());
}
