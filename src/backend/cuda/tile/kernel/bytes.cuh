// Integers and 8-bit floats as elements, and the widening of bytes to 16-bit floats.

struct f8e4m3 { unsigned char bits; };
struct f8e5m2 { unsigned char bits; };

// Integer sums are held unsigned, so that they wrap. One that is stored in 64 bits is short enough to keep its sign.
typedef unsigned s32;
template <class T> DEVICE void put(T* to, s32 x, s32) { *to = (T)(int)x; }
template <class T> DEVICE void put_pair(T* to, s32 x0, s32, s32 x1, s32) {
    *(Vector<T, 2>*)to = Vector<T, 2>{{(T)(int)x0, (T)(int)x1}};
}
DEVICE void pin(s32& sum) { asm volatile("" : "+r"(sum) :: "memory"); }

// `x * y + z` on two f16 each.
DEVICE unsigned fma_f16(unsigned x, unsigned y, unsigned z) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}

// Two bytes as two f16. A byte that is put under the exponent of 1024 adds itself to that number.
DEVICE unsigned as_f16(u8, unsigned short pair) { return fma_f16(__byte_perm(pair, 0x64, 0x4140), 0x3c003c00, 0xe400e400); }
DEVICE unsigned as_f16(i8, unsigned short pair) {
    return fma_f16(__byte_perm(pair, 0x64, 0x4140) ^ 0x00800080, 0x3c003c00, 0xe480e480);
}
DEVICE unsigned as_f16(f8e5m2, unsigned short pair) { return __byte_perm(pair, 0, 0x1404); }
DEVICE unsigned as_f16(f8e4m3, unsigned short pair) {
    unsigned word;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
    return word;
#else
    // In an f16's places the bits are worth 256 times less. Only those of NaN carry into the exponent's highest.
    word = __byte_perm(pair, 0, 0x4140);
    unsigned size = word & 0x007f007f, is_nan = (size + 0x00010001) & 0x00800080;
    return fma_f16((size | is_nan) << 7 | (word & 0x00800080) << 8, 0x5c005c00, 0x80008000);
#endif
}

DEVICE float re(f8e4m3 x) { return widen_f16(as_f16(x, x.bits)); }
DEVICE float re(f8e5m2 x) { return widen_f16(as_f16(x, x.bits)); }

// Two bytes as two 16-bit floats. No byte has more significant bits than a bf16, so cutting an f32 short is exact.
template <class Byte> DEVICE unsigned widened(Byte byte, f16, unsigned short pair) { return as_f16(byte, pair); }
template <class Byte> DEVICE unsigned widened(Byte byte, bf16, unsigned short pair) {
    unsigned word = as_f16(byte, pair);
    return __byte_perm(__float_as_uint(widen_f16(word)), __float_as_uint(widen_f16(word >> 16)), 0x7632);
}

// Two bytes that are only moved, in 16 bits each.
DEVICE unsigned widened(u8, u16, unsigned short pair) { return __byte_perm(pair, 0, 0x4140); }

DEVICE uint4 halves_swapped(uint4 x) { return uint4{x.z, x.w, x.x, x.y}; }

// A single byte stands where a pair would.
DEVICE unsigned short half_of(unsigned char bits, int) { return bits; }

// The bf16 scales of one of a thread's vectors: one for each of COUNT elements, or one for them all.
template <int COUNT> struct Scales {
    struct __align__(COUNT <= 2 ? 4 : COUNT < 8 ? 2 * COUNT : 16) Words { unsigned at[(COUNT + 1) / 2]; } words;

    METHOD void load(const bf16* from, bool inside) {
        words = {};
        if (inside && COUNT == 1) words.at[0] = from->bits;
        if (inside && COUNT > 1) words = *(const Words*)from;
    }

    // The vector's pair number `pair`, times its scales and rounded.
    METHOD unsigned apply(unsigned word, int pair) const {
        unsigned factors = COUNT == 1 ? __byte_perm(words.at[0], 0, 0x1010) : words.at[pair];
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(factors), "r"(0x80008000));
        return word;
    }
};
