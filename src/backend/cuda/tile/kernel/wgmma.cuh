// Hopper's asynchronous `wgmma`, which the four warps of a warpgroup issue together on factors in shared memory.

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups of products are still under way.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from reading an accumulator before the wait that precedes this call.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

// The bytes from the start of a stage to its row or column `outer` and its term `k`.
template <class Loader> DEVICE int place_in_stage(int outer, int k) {
    const int rows = Loader::ROWS, width = Loader::SWIZZLE;
    int row = Loader::K_MINOR ? outer : k, byte = 2 * (Loader::K_MINOR ? k : outer);
    return byte / width * (rows * width) + row * width + byte % width;
}

// The matrix descriptor of the part of a stage that starts there. No address carries into the next field, so the
// descriptors of one stage differ by constants, and each takes one addition.
template <class Loader> DEVICE unsigned long long descriptor(int stage, int outer, int k) {
    const unsigned width = Loader::SWIZZLE, panel = Loader::K_MINOR ? 1 : Loader::ROWS * width / 16;
    const unsigned long long eight_rows = 8 * width / 16, mode = 128 / width;
    unsigned start = (shared_address(stage) >> 4 & 0x3fff) + (place_in_stage<Loader>(outer, k) / 16 + (panel << 16));
    return start | eight_rows << 32 | mode << 62;
}
