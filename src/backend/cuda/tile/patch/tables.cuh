// A patch kernel's address arithmetic, most of which is tables in shared memory that each block fills once.

constexpr int G = 0, M = 1, N = 2, K = 3, A = 0, B = 1, C = 2;
// The lists of digits: one for the pieces of each tensor, one for each role, and those that count patches and steps.
constexpr int PIECE_DIGITS = 0, ROLE_DIGITS = 3, PATCH_DIGITS = 7, STEP_DIGITS = 8;

constexpr bool IS_HALF = sizeof(Element) == 2;
// The terms of one instruction that a thread holds.
constexpr int TERMS = IS_HALF ? 4 : 2;

// A place in shared memory. The high bits of its address name the block within a cluster, and there is none. Without
// them the address is a constant, which the compiler would otherwise read from a special register in every loop.
DEVICE unsigned address_of(int offset) { return (shared_address(0) & 0xffffff) + offset; }
DEVICE char* at_offset(int offset) { return (char*)__cvta_shared_to_generic(address_of(offset)); }

// What `number` stands for in a list of digits. Its fourth word has the coordinates along the ragged axes, each in a
// field of bits; for patches and steps, it has what the last box along each axis lacks.
DEVICE uint4 decompose(const PatchArguments& p, int list, unsigned& number) {
    uint4 sum = {};
#pragma unroll 1
    for (unsigned at = p.lists[list]; at < p.lists[list + 1]; at++) {
        unsigned digit = take_digit(number, p.radices[at]);
        const unsigned* value = p.values + 4 * at;
        sum.x += digit * value[0], sum.y += digit * value[1], sum.z += digit * value[2];
        sum.w += (list < PATCH_DIGITS ? digit : digit + 1 == p.radices[at].value) * value[3];
    }
    return sum;
}

// `limits` has the last coordinate of each ragged axis under a guard bit, which a greater coordinate borrows. The
// lowest bit is a guard too, and padding has a 1 there.
DEVICE bool is_inside(unsigned limits, unsigned coordinates) { return (~(limits - coordinates) & GUARDS) == 0; }

// The length of the box at `limits` along the slowest axis of a tensor's pieces, or of the terms, in the units of
// `list`.
DEVICE int length_of(unsigned limits, int list) {
    return ((limits >> LENGTH_SHIFTS[list] & LENGTH_MASKS[list]) + 1) * LENGTH_UNITS[list];
}

// A piece has its bytes from the start of the image, its elements from the box's corner, and its coordinates.
DEVICE uint4& piece(int tensor, unsigned number) { return ((uint4*)at_offset(PIECE_TABLES[tensor]))[number]; }

DEVICE void list_pieces(const PatchArguments& p, int tensor) {
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < PIECES[tensor]; at += THREADS) {
        unsigned number = at;
        piece(tensor, at) = decompose(p, PIECE_DIGITS + tensor, number);
    }
}

// Loads BYTES bytes, as few instructions as their alignment allows.
template <int BYTES> DEVICE void load_words(unsigned* to, int at) {
    if constexpr (BYTES % 16 == 0) FOR(i, BYTES / 16) {
        uint4 x = ((const uint4*)at_offset(at))[i];
        to[4 * i] = x.x, to[4 * i + 1] = x.y, to[4 * i + 2] = x.z, to[4 * i + 3] = x.w;
    } else if constexpr (BYTES % 8 == 0) FOR(i, BYTES / 8) {
        uint2 x = ((const uint2*)at_offset(at))[i];
        to[2 * i] = x.x, to[2 * i + 1] = x.y;
    } else if constexpr (BYTES % 4 == 0) FOR(i, BYTES / 4) to[i] = ((const unsigned*)at_offset(at))[i];
    else if constexpr (BYTES == 2) *to = *(const unsigned short*)at_offset(at);
    else *to = *(const unsigned char*)at_offset(at);
}

// Loads COUNT elements. Bytes are widened to 16 bits in the registers.
template <class Stored, int COUNT> DEVICE void load_elements(unsigned* to, int at) {
    if constexpr (sizeof(Stored) > 1) load_words<COUNT * sizeof(Stored)>(to, at);
    else {
        unsigned bytes[(COUNT + 3) / 4];
        load_words<COUNT>(bytes, at);
        FOR(pair, (COUNT + 1) / 2) to[pair] = widened(Stored{}, Element{}, bytes[pair / 2] >> pair % 2 * 16);
    }
}

// Loads the set of WORDS words with this number from a table.
template <int WORDS> DEVICE void look_up(unsigned (&to)[WORDS], int table, unsigned number) {
    load_words<4 * WORDS>(to, table + number * (4 * WORDS));
}

// The indices of one role. They are dealt to jobs, or for the terms to slices, and within those to LANES lanes: SPAN in
// a row, until each has EACH. Padding repeats the last WIDEST indices, so it reads real elements and writes the same
// results.
//
// A *slot* is a place in that deal. The near table has two offsets in images for each, in elements and 16 bits each.
// The far table has one in the result, and the coordinates. An offset that is a multiple of the index needs no table.
template <int ROLE, int LANES, int EACH> struct Side {
    static constexpr unsigned SPAN = SPANS[ROLE], SIZE = SIZES[ROLE], WIDEST = WIDESTS[ROLE];

    DEVICE unsigned first(unsigned job, unsigned lane) { return job * (LANES * EACH) + lane * SPAN; }
    DEVICE unsigned distance(unsigned own) { return own / SPAN * (LANES * SPAN) + own % SPAN; }
    DEVICE unsigned clamped(unsigned index) { return min(index, SIZE - WIDEST + index % WIDEST); }

    DEVICE void list(const PatchArguments& p) {
#pragma unroll 1
        for (unsigned slot = threadIdx.x; slot < (LISTED[ROLE] ? SLOTS[ROLE] : 0); slot += THREADS) {
            unsigned index = first(slot / (LANES * EACH), slot / EACH % LANES) + distance(slot % EACH);
            unsigned number = clamped(index);
            uint4 spot = decompose(p, ROLE_DIGITS + ROLE, number);
            ((unsigned*)at_offset(NEAR_TABLES[ROLE]))[slot] = spot.x | spot.y << 16;
            if (DIRECT || ROLE == G || ROLE == K)
                ((uint2*)at_offset(FAR_TABLES[ROLE]))[slot] = uint2{spot.z, spot.w | (index >= SIZE)};
        }
    }

    // The offsets in a tensor's image, in bytes, of the indices that COUNT lanes from `lane` on have.
    template <int TENSOR, int COUNT = 1, bool MAY_PAD = true>
    DEVICE void offsets(int (&to)[COUNT * EACH], unsigned job, unsigned lane) {
        constexpr int STRIDE = STRIDES[4 * TENSOR + ROLE], BYTES = TENSOR == C ? sizeof(Result) : TENSOR == A ? sizeof(StoredA) : sizeof(StoredB);
        if constexpr (STRIDE >= 0) {
            FOR(i, COUNT * EACH) {
                unsigned own = i / EACH * SPAN + distance(i % EACH);
                bool pads = MAY_PAD && first(SLOTS[ROLE] / (LANES * EACH) - 1, LANES - COUNT) + own >= SIZE;
                to[i] = pads ? clamped(first(job, lane) + own) * STRIDE : first(job, lane) * STRIDE + own * STRIDE;
            }
        } else if constexpr (TENSOR == C && ROLE == G) {
            unsigned words[2 * EACH];
            look_up(words, FAR_TABLES[G], job);
            FOR(i, EACH) to[i] = words[2 * i] * BYTES;
        } else {
            unsigned words[COUNT * EACH];
            look_up(words, NEAR_TABLES[ROLE], (job * LANES + lane) / COUNT);
            constexpr bool IS_LOW = TENSOR == A || (TENSOR == B && ROLE == N);
            FOR(i, COUNT * EACH) to[i] = (IS_LOW ? words[i] & 0xffff : words[i] >> 16) * BYTES;
        }
    }
};

typedef Side<G, 1, EACH_G> Matrices;
typedef Side<M, 8, 2 * EACH_M> Rows;
typedef Side<N, 8, EACH_N> Columns;
typedef Side<K, 4, TERMS> Terms;

// A block's turns are all the steps of its first item, then those of its second, and so on. The corner of a turn has
// the offsets of its boxes in A, B and the result, and its limits. The corners of the turns to come lie in a ring.
DEVICE uint4& corner(unsigned turn) { return ((uint4*)at_offset(0))[turn % CORNERS]; }

DEVICE void find_corner(const PatchArguments& p, unsigned turn) {
    unsigned round = turn, step = take_digit(round, p.steps_each), part = blockIdx.x + round * gridDim.x;
    uint4 patch = decompose(p, PATCH_DIGITS, part);
    step += part * p.steps_each.value;
    // The last part may have steps past the end of the sum, whose lowest guard is clear. Those load and add nothing.
    unsigned limits = LIMITS - (step >= p.steps);
    uint4 terms = decompose(p, STEP_DIGITS, step);
    patch.z += part * p.part_stride;
    corner(turn) = uint4{patch.x + terms.x, patch.y + terms.y, patch.z, limits - patch.w - terms.w};
}
