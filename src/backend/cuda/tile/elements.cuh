// Element types, and their conversion to and from the sums.

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
typedef float f32;
typedef double f64;
struct __align__(8) c64 { float re, im; };
struct __align__(16) c128 { double re, im; };

DEVICE float re(f16 x) { return widen_f16(x.bits); }
DEVICE float re(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
DEVICE float re(f32 x) { return x; }
DEVICE double re(f64 x) { return x; }
DEVICE float re(c64 x) { return x.re; }
DEVICE double re(c128 x) { return x.re; }
template <class T> DEVICE float im(T) { return 0; }
DEVICE float im(c64 x) { return x.im; }
DEVICE double im(c128 x) { return x.im; }

template <class R> DEVICE void put(f16* to, R x, R) { to->bits = (unsigned short)round_f16(x, 0); }
template <class R> DEVICE void put(bf16* to, R x, R) { to->bits = (unsigned short)round_bf16(x, 0); }
template <class R> DEVICE void put(f32* to, R x, R) { *to = x; }
template <class R> DEVICE void put(f64* to, R x, R) { *to = x; }
template <class R> DEVICE void put(c64* to, R x, R y) { *to = c64{(float)x, (float)y}; }
template <class R> DEVICE void put(c128* to, R x, R y) { *to = c128{x, y}; }

// Stores two neighbours at once.
template <class R> DEVICE void put(f16* to, R x0, R, R x1, R) { *(unsigned*)to = round_f16(x0, x1); }
template <class R> DEVICE void put(bf16* to, R x0, R, R x1, R) { *(unsigned*)to = round_bf16(x0, x1); }
template <class R> DEVICE void put(f32* to, R x0, R, R x1, R) { *(float2*)to = float2{(float)x0, (float)x1}; }
template <class R> DEVICE void put(f64* to, R x0, R, R x1, R) { *(double2*)to = double2{x0, x1}; }
template <class R> DEVICE void put(c64* to, R x0, R y0, R x1, R y1) {
    *(float4*)to = float4{(float)x0, (float)y0, (float)x1, (float)y1};
}

// The halves of words, low half first.
DEVICE unsigned short half_of(unsigned short bits, int) { return bits; }
DEVICE unsigned short half_of(unsigned bits, int at) { return bits >> at % 2 * 16; }
DEVICE unsigned short half_of(uint2 bits, int at) { return half_of(at < 2 ? bits.x : bits.y, at); }
DEVICE unsigned short half_of(uint4 bits, int at) {
    return half_of(at < 2 ? bits.x : at < 4 ? bits.y : at < 6 ? bits.z : bits.w, at);
}

// Divides numbers below 2^31 by a multiplication.
struct Divisor { unsigned value, multiplier, shift; };

DEVICE unsigned take_digit(unsigned& number, const Divisor& base) {
    unsigned rest = (__umulhi(number, base.multiplier) + number) >> base.shift;
    unsigned digit = number - rest * base.value;
    number = rest;
    return digit;
}

// A matrix for Hopper's products: panels with rows of WIDTH bytes, whose 16-byte pieces are permuted by the number
// of their 128-byte line.
// `position` has the row in its high half, and the byte within the whole row in its low half.
template <int ROWS, int WIDTH> DEVICE int swizzle(int position) {
    int row = position >> 16, byte = position & 0xffff;
    int line = WIDTH == 128 ? row & 7 : row >> 1 & 3;
    return byte / WIDTH * (ROWS * WIDTH) + row * WIDTH + ((byte & (WIDTH - 1)) ^ (line << 4));
}
