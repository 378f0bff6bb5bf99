// Copies between device memory and images. An element's address in its image equals that in device memory modulo 16, so
// a piece moves as aligned vectors wherever it starts.

DEVICE unsigned low_bits(const void* at) { return (unsigned)(unsigned long long)at; }

DEVICE void copy_vector(bool is_wanted, int to, const void* from) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 :: "r"(address_of(to)), "l"(from), "r"((int)is_wanted) : "memory");
}

// One tensor's box in one turn.
template <int TENSOR, class T> struct Box {
    // Each piece has a team of threads, whose vectors lie side by side. A *seat* is a place in a team.
    static constexpr unsigned TEAM = TEAMS[TENSOR], SEATS = PIECES[TENSOR] * TEAM, BOUNDARY = BOUNDARIES[TENSOR];
    static constexpr int STEP = 16 * TEAM, VECTORS = VECTORS_EACH[TENSOR];

    T* origin;
    unsigned limits;
    // Where its first element lies in shared memory, and the bytes in each of its pieces.
    int image, length;

    METHOD Box(T* tensor, unsigned offset, unsigned limits, int stage) : origin(tensor + offset), limits(limits) {
        image = IMAGES[TENSOR] + stage * STAGE_BYTES[TENSOR] + low_bits(origin) % min(BOUNDARY, 16u);
        length = length_of(limits, TENSOR);
    }

    // Calls `action` for each of the thread's seats: with its first vector in both memories, the bytes from the piece's
    // start to that, and the bytes that the piece has from there on. BATCH lookups go ahead, as no load passes a copy.
    template <int BATCH, class Action> METHOD void each_seat(Action action) const {
        constexpr unsigned PASSES = (SEATS - 1) / THREADS + 1, TURNS = (PASSES - 1) / BATCH + 1;
        constexpr unsigned EACH = (PASSES - 1) / TURNS + 1;
#pragma unroll 1
        for (unsigned turn = 0; turn < TURNS; turn++) {
            uint4 pieces[EACH];
            unsigned first = opaque(threadIdx.x) + turn * EACH * THREADS;
            auto is_full = [](int i) { return ((TURNS - 1) * EACH + i + 1) * THREADS <= SEATS; };
            FOR(i, EACH) {
                unsigned seat = first + i * THREADS;
                pieces[i] = piece(TENSOR, (is_full(i) ? seat : min(seat, SEATS - 1)) / TEAM);
            }
            FOR(i, EACH) {
                unsigned seat = first + i * THREADS;
                T* start = origin + pieces[i].y;
                int at = seat % TEAM * 16 - low_bits(start) % BOUNDARY;
                bool exists = is_full(i) || seat < SEATS;
                exists = exists && (!HAS_RAGGED_PIECES[TENSOR] || is_inside(limits, pieces[i].w));
                action((char*)start + at, image + pieces[i].x + at, at, exists ? length - at : 0);
            }
        }
    }

    // A whole vector takes far fewer instructions than a part of one, so only the boxes at the tensor's end stop short.
    METHOD void fetch(bool is_last) const {
        if (is_last) each_seat<1>([&](char* from, int to, int at, int left) {
#pragma unroll 1
            for (int own = at <= -16 ? STEP : 0; own < left; own += STEP)
                copy_part<16>(to + own, from + own, min(left - own, 16));
        });
        else each_seat<(VECTORS > 2 ? 2 : 4)>([&](char* from, int to, int at, int left) {
            bool starts = BOUNDARY <= 16 || at > -16;
            FOR(i, VECTORS) copy_vector(i * STEP < left && (i > 0 || starts), to + i * STEP, from + i * STEP);
        });
    }

    METHOD void drain() const {
        each_seat<(VECTORS > 2 ? 2 : 4)>([&](char* to, int from, int at, int left) {
            auto is_whole = [&](int i) { return i * STEP + 16 <= left && (i > 0 || BOUNDARY == 1 || at >= 0); };
            uint4 vectors[VECTORS];
            FOR(i, VECTORS) if (is_whole(i)) vectors[i] = *(const uint4*)at_offset(from + i * STEP);
            FOR(i, VECTORS) if (is_whole(i)) __stwb((uint4*)(to + i * STEP), vectors[i]);
        });
        // The elements before a piece's first whole vector, and those after its last, leave one by one.
        constexpr int SIZE = sizeof(T), VECTOR = 16 / SIZE;
#pragma unroll 2
        for (unsigned seat = threadIdx.x; seat < ENDS; seat += THREADS) {
            uint4 own = piece(TENSOR, seat / VECTOR);
            char* to = (char*)(origin + own.y);
            int head = min((int)((0u - low_bits(to)) % 16), length), tail = length - ((length - head) & 15);
            int at = is_inside(limits, own.w) ? seat % VECTOR * SIZE : 16, from = image + own.x;
            if (at < head) *(T*)(to + at) = *(const T*)at_offset(from + at);
            if (tail + at < length) *(T*)(to + (tail + at)) = *(const T*)at_offset(from + tail + at);
        }
    }
};
