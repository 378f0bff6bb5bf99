// Hopper's asynchronous `wgmma`, which the four warps of a warpgroup issue together on factors in shared memory.

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups of products are still under way.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from reading an accumulator before the wait that precedes this call.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

// The matrix descriptor of the part of a stage that starts at row or column `outer` and at term `k`.
template <class Loader> DEVICE unsigned long long descriptor(int stage, int outer, int k) {
    const int rows = Loader::ROWS, width = Loader::SWIZZLE;
    int row = Loader::K_MINOR ? outer : k, byte = 2 * (Loader::K_MINOR ? k : outer);
    unsigned start = shared_address(stage) + byte / width * (rows * width) + row * width + byte % width;
    unsigned long long panel = Loader::K_MINOR ? 1 : rows * width / 16, eight_rows = 8 * width / 16, mode = 128 / width;
    return (start >> 4 & 0x3fff) | panel << 16 | eight_rows << 32 | mode << 62;
}
