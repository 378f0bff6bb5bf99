// Stores for runs of the result that start anywhere in device memory. In shared memory they start on a vector.

#define VECTOR (16 / (int)sizeof(C))

// The elements from `at` to the next aligned vector.
DEVICE int lead(const C* at) { return (0u - (unsigned)(unsigned long long)at) % 16 / sizeof(C); }

// Stores the first aligned vector from `to` on, if it is among the `left` elements that the run still has. `low` holds
// the elements for `to`, and those that follow are at `next` in shared memory.
DEVICE void store_shifted(C* to, uint4 low, int next, int left) {
    int skip = lead(to), bytes = skip * sizeof(C);
    if (skip + VECTOR > left) return;
    uint4 high = *(const uint4*)(shared + next);
    unsigned words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; i++) words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], (bytes & 2) * 8);
    __stwb((uint4*)(to + skip), uint4{words[0], words[1], words[2], words[3]});
}

// Stores one of the elements that no aligned vector of the run has. Numbers from `VECTOR` on are those at its end.
DEVICE void store_end(C* run, int place, int number, int length) {
    int head = min(lead(run), length), tail = length - (length - head) % VECTOR;
    int at = number < VECTOR ? number : tail + number - VECTOR;
    if (at < (number < VECTOR ? head : length)) run[at] = *(const C*)(shared + place + at * (int)sizeof(C));
}
