// Writes each f32 as the sum of three bf16, one in each plane.

struct Parameters {
    const float* from;
    uint4* to;
    // For each block, whether it met a number that three bf16 cannot stand for.
    unsigned* unusual;
    // The first axis is cut into vectors of eight. A plane has `vectors` of them.
    long long strides[AXES];
    Divisor counts[AXES];
    unsigned extent, vectors;
};

extern "C" __global__ void __launch_bounds__(THREADS) einfold_planes(const Parameters p) {
    bool unusual = false;
    await_previous();
    for (unsigned vector = blockIdx.x * THREADS + threadIdx.x; vector < p.vectors; vector += gridDim.x * THREADS) {
        unsigned number = vector, first = take_digit(number, p.counts[0]) * 8;
        const float* from = p.from + first * p.strides[0];
#pragma unroll
        for (int axis = 1; axis < AXES; axis++) from += take_digit(number, p.counts[axis]) * p.strides[axis];
        float rest[8];
#pragma unroll
        for (int i = 0; i < 8; i++) rest[i] = first + i < p.extent ? from[i * p.strides[0]] : 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // Above this range the first part may round to infinity. Below it the last part is subnormal.
            float size = fabsf(rest[i]);
            unusual |= !(size < 0x1p127f) || (size < 0x1p-103f && size > 0);
        }
#pragma unroll
        for (unsigned long long plane = 0; plane < 3; plane++) {
            unsigned words[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                words[i] = round_bf16(rest[2 * i], rest[2 * i + 1]);
                rest[2 * i] -= __uint_as_float(words[i] << 16);
                rest[2 * i + 1] -= __uint_as_float(words[i] & 0xffff0000);
            }
            p.to[plane * p.vectors + vector] = uint4{words[0], words[1], words[2], words[3]};
        }
    }
    unusual = __syncthreads_or(unusual);
    if (threadIdx.x == 0) p.unusual[blockIdx.x] = unusual;
}
