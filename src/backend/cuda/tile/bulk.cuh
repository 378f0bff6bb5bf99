// Copies by the tensor memory accelerator, and the barriers in shared memory that order them with the products.

struct __align__(64) Map { unsigned long long words[16]; };

DEVICE void make_barrier(int barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void arrive(int barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// Arrives, and keeps the phase open until copies have brought this many bytes.
DEVICE void expect(int barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Waits for the end of the barrier's latest phase of this parity. A new barrier has ended an odd one.
DEVICE void await_phase(int barrier, unsigned parity) {
    unsigned ended;
    do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                    : "=r"(ended) : "r"(shared_address(barrier)), "r"(parity) : "memory");
    while (!ended);
}

// Starts the copy of the box that has its corner at these coordinates.
#define COPY_BOX(rank, names, ...)                                                                              \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes "         \
                 "[%0], [%1, {" names "}], [%2];"                                                               \
                 :: "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), __VA_ARGS__ : "memory")

DEVICE void copy_box(int to, const Map& map, int barrier, int x) { COPY_BOX(1, "%3", "r"(x)); }
DEVICE void copy_box(int to, const Map& map, int barrier, int x, int y) { COPY_BOX(2, "%3, %4", "r"(x), "r"(y)); }
DEVICE void copy_box(int to, const Map& map, int barrier, int x, int y, int z) {
    COPY_BOX(3, "%3, %4, %5", "r"(x), "r"(y), "r"(z));
}
DEVICE void copy_box(int to, const Map& map, int barrier, int x, int y, int z, int u) {
    COPY_BOX(4, "%3, %4, %5, %6", "r"(x), "r"(y), "r"(z), "r"(u));
}
DEVICE void copy_box(int to, const Map& map, int barrier, int x, int y, int z, int u, int v) {
    COPY_BOX(5, "%3, %4, %5, %6, %7", "r"(x), "r"(y), "r"(z), "r"(u), "r"(v));
}
