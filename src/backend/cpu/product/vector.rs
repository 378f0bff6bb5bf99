//! The few vector operations that product kernels need, for each instruction set.

use crate::backend::cpu::number::Number;

/// With debug assertions, `read_unaligned` would put a check at each of a kernel's many loads.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// A register of real numbers. Complex numbers lie in it as pairs.
///
/// # Safety
/// Every method needs the type's instruction set. Pointers hold a whole vector, or one number for `splat`.
pub(super) trait Vector: Copy {
    type Real: Number;

    unsafe fn zero() -> Self;
    unsafe fn splat(from: *const u8) -> Self;
    /// `self · factor + addend`
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn and(self, mask: Self) -> Self;
    /// Exchanges the two numbers of each pair.
    unsafe fn swap_pairs(self) -> Self;
    /// The first number of each pair twice, and the second twice.
    unsafe fn split_pairs(self) -> [Self; 2];
    /// The sum of all pairs.
    unsafe fn sum_pairs(self) -> [Self::Real; 2];

    /// Of each of four vectors, the sum of all pairs; or without `PAIRS`, first the sum of all numbers. The additions are
    /// those of [`Vector::sum_pairs`].
    #[inline(always)]
    unsafe fn sum_four<const PAIRS: bool>([a, b, c, d]: [Self; 4]) -> [[Self::Real; 2]; 4] {
        // SAFETY: as the caller vouches.
        unsafe { [a.sum::<PAIRS>(), b.sum::<PAIRS>(), c.sum::<PAIRS>(), d.sum::<PAIRS>()] }
    }

    /// As [`Vector::sum_four`], for one vector.
    #[inline(always)]
    unsafe fn sum<const PAIRS: bool>(self) -> [Self::Real; 2] {
        // SAFETY: as the caller vouches.
        let [even, odd] = unsafe { self.sum_pairs() };
        [if PAIRS { even } else { even.add(odd) }, odd]
    }

    /// Makes the compiler finish the value here. Else it starts on later rows first, and runs out of registers.
    #[inline(always)]
    unsafe fn settled(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: as the caller vouches.
        unsafe { (*from.cast::<Unaligned<Self>>()).0 }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: as the caller vouches.
        unsafe { *to.cast::<Unaligned<Self>>() = Unaligned(self) }
    }

    /// Clears the first `bytes`, whatever they hold: multiplying by zero would turn an infinity into NaN.
    #[inline(always)]
    unsafe fn without_first(self, bytes: usize) -> Self {
        static MASKS: [[u8; 64]; 2] = [[0; 64], [0xff; 64]];
        // SAFETY: no vector has more than 64 bytes, and `bytes` is less than a vector has.
        unsafe { self.and(Self::load(MASKS.as_ptr().cast::<u8>().wrapping_add(64).wrapping_sub(bytes))) }
    }
}

/// The numbers that portable vectors hold.
pub(super) trait Lane: Number + Default {
    fn and(self, mask: Self) -> Self;
}

macro_rules! lanes {
    ($($rust:ty: |$x:ident, $y:ident| $and:expr;)*) => {$(
        impl Lane for $rust {
            #[inline(always)]
            fn and(self, $y: Self) -> Self {
                let $x = self;
                $and
            }
        }
    )*};
}

lanes! {
    f32: |x, y| f32::from_bits(x.to_bits() & y.to_bits());
    f64: |x, y| f64::from_bits(x.to_bits() & y.to_bits());
    u32: |x, y| x & y;
    u64: |x, y| x & y;
}

/// An array, which the compiler keeps in whatever vector registers its caller has.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Portable<T, const N: usize>([T; N]);

impl<T: Lane, const N: usize> Portable<T, N> {
    #[inline(always)]
    fn each(lane: impl Fn(usize) -> T) -> Self {
        let mut lanes = [T::default(); N];
        let mut at = 0;
        while at < N {
            lanes[at] = lane(at);
            at += 1;
        }
        Portable(lanes)
    }
}

impl<T: Lane, const N: usize> Vector for Portable<T, N> {
    type Real = T;

    #[inline(always)]
    unsafe fn zero() -> Self {
        Portable([T::default(); N])
    }
    #[inline(always)]
    unsafe fn splat(from: *const u8) -> Self {
        // SAFETY: as the caller vouches.
        Portable([unsafe { *from.cast::<T>() }; N])
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self::each(|at| self.0[at].multiply(factor.0[at]).add(addend.0[at]))
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self::each(|at| self.0[at].add(other.0[at]))
    }
    #[inline(always)]
    unsafe fn and(self, mask: Self) -> Self {
        Self::each(|at| self.0[at].and(mask.0[at]))
    }
    #[inline(always)]
    unsafe fn swap_pairs(self) -> Self {
        Self::each(|at| self.0[at ^ 1])
    }
    #[inline(always)]
    unsafe fn split_pairs(self) -> [Self; 2] {
        [Self::each(|at| self.0[at & !1]), Self::each(|at| self.0[at | 1])]
    }
    #[inline(always)]
    unsafe fn sum_pairs(self) -> [T; 2] {
        (1..N / 2).fold([self.0[0], self.0[1]], |[x, y], at| [x.add(self.0[2 * at]), y.add(self.0[2 * at + 1])])
    }
}

/// Implements [`Vector`] for a register type by one expression for each method.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vector {
    ($register:ty, $real:ty, |$x:ident, $y:ident, $z:ident| splat: $splat:ident, add: $add:ident, mul_add: $mul_add:expr,
        and: $and:expr, swap: $swap:expr, split: $split:expr, sum: $sum:expr $(, four: $four:expr)? $(, settle: $settle:ident)?) => {
        #[allow(unused_unsafe, reason = "which intrinsics are safe depends on the target's baseline")]
        impl Vector for $register {
            type Real = $real;

            #[inline(always)]
            unsafe fn zero() -> Self {
                // SAFETY: the caller has the instruction set.
                unsafe { $splat(0.0) }
            }
            #[inline(always)]
            unsafe fn splat(from: *const u8) -> Self {
                // SAFETY: the caller has the instruction set, and vouches for the pointer.
                unsafe { $splat(*from.cast::<$real>()) }
            }
            #[inline(always)]
            unsafe fn mul_add(self, $y: Self, $z: Self) -> Self {
                let $x = self;
                // SAFETY: the caller has the instruction set.
                unsafe { $mul_add }
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: the caller has the instruction set.
                unsafe { $add(self, other) }
            }
            #[inline(always)]
            unsafe fn and(self, $y: Self) -> Self {
                let $x = self;
                // SAFETY: the caller has the instruction set.
                unsafe { $and }
            }
            #[inline(always)]
            unsafe fn swap_pairs(self) -> Self {
                let $x = self;
                // SAFETY: the caller has the instruction set.
                unsafe { $swap }
            }
            #[inline(always)]
            unsafe fn split_pairs(self) -> [Self; 2] {
                let $x = self;
                // SAFETY: the caller has the instruction set.
                unsafe { $split }
            }
            #[inline(always)]
            unsafe fn sum_pairs(self) -> [$real; 2] {
                let $x = self;
                // SAFETY: the caller has the instruction set.
                unsafe { $sum }
            }
            $(
                #[inline(always)]
                unsafe fn sum_four<const PAIRS: bool>($x: [Self; 4]) -> [[$real; 2]; 4] {
                    // SAFETY: the caller has the instruction set.
                    let sums = unsafe {
                        let pairs: Self = $four;
                        if PAIRS { pairs } else { pairs.add(pairs.swap_pairs()) }
                    };
                    // Each quarter of the register starts with one vector's pair.
                    let [a, b, c, d]: [[$real; 16 / size_of::<$real>()]; 4] =
                        // SAFETY: both are 64 bytes of plain numbers.
                        unsafe { std::mem::transmute(sums) };
                    [[a[0], a[1]], [b[0], b[1]], [c[0], c[1]], [d[0], d[1]]]
                }
            )?

            $(
                #[cfg(not(miri))]
                #[inline(always)]
                unsafe fn settled(self) -> Self {
                    #[inline]
                    #[target_feature(enable = "avx")]
                    fn settle(mut value: $register) -> $register {
                        // SAFETY: there is no instruction.
                        unsafe { std::arch::asm!("/* {} */", inout($settle) value, options(nostack, preserves_flags)) };
                        value
                    }
                    // SAFETY: the caller has the instruction set.
                    unsafe { settle(self) }
                }
            )?
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    /// A register whose quarters are the sums of the quarters of four others. Folding two at once halves the shuffles.
    macro_rules! quarters {
        ($four:expr, $shuffle:ident) => {{
            let [a, b, c, d] = $four;
            let first = $shuffle::<0x44>(a, b).add($shuffle::<0xEE>(a, b));
            let second = $shuffle::<0x44>(c, d).add($shuffle::<0xEE>(c, d));
            $shuffle::<0x88>(first, second).add($shuffle::<0xDD>(first, second))
        }};
    }

    vector!(__m128, f32, |x, y, z| splat: _mm_set1_ps, add: _mm_add_ps,
    mul_add: _mm_fmadd_ps(x, y, z),
    and: _mm_and_ps(x, y),
    swap: _mm_permute_ps::<0xB1>(x),
    split: [_mm_moveldup_ps(x), _mm_movehdup_ps(x)],
    sum: {
        let pair = _mm_add_ps(x, _mm_movehl_ps(x, x));
        [_mm_cvtss_f32(pair), _mm_cvtss_f32(_mm_movehdup_ps(pair))]
    });

    vector!(__m256, f32, |x, y, z| splat: _mm256_set1_ps, add: _mm256_add_ps,
    mul_add: _mm256_fmadd_ps(x, y, z),
    and: _mm256_and_ps(x, y),
    swap: _mm256_permute_ps::<0xB1>(x),
    split: [_mm256_moveldup_ps(x), _mm256_movehdup_ps(x)],
    sum: _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)).sum_pairs(),
    settle: ymm_reg);

    vector!(__m256d, f64, |x, y, z| splat: _mm256_set1_pd, add: _mm256_add_pd,
        mul_add: _mm256_fmadd_pd(x, y, z),
        and: _mm256_and_pd(x, y),
        swap: _mm256_permute_pd::<0x5>(x),
        split: [_mm256_movedup_pd(x), _mm256_permute_pd::<0xF>(x)],
        sum: bytemuck::cast(_mm_add_pd(_mm256_castpd256_pd128(x), _mm256_extractf128_pd::<1>(x))),
        settle: ymm_reg);

    vector!(__m512, f32, |x, y, z| splat: _mm512_set1_ps, add: _mm512_add_ps,
    mul_add: _mm512_fmadd_ps(x, y, z),
    and: _mm512_and_ps(x, y),
    swap: _mm512_permute_ps::<0xB1>(x),
    split: [_mm512_moveldup_ps(x), _mm512_movehdup_ps(x)],
    sum: _mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps::<1>(x)).sum_pairs(),
    four: {
        let quarters = quarters!(x, _mm512_shuffle_f32x4);
        quarters.add(_mm512_permute_ps::<0x4E>(quarters))
    });

    vector!(__m512d, f64, |x, y, z| splat: _mm512_set1_pd, add: _mm512_add_pd,
        mul_add: _mm512_fmadd_pd(x, y, z),
        and: _mm512_and_pd(x, y),
        swap: _mm512_permute_pd::<0x55>(x),
        split: [_mm512_movedup_pd(x), _mm512_permute_pd::<0xFF>(x)],
        sum: _mm256_add_pd(_mm512_castpd512_pd256(x), _mm512_extractf64x4_pd::<1>(x)).sum_pairs(),
        four: quarters!(x, _mm512_shuffle_f64x2));
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::Vector;

    vector!(float32x4_t, f32, |x, y, z| splat: vdupq_n_f32, add: vaddq_f32,
    mul_add: vfmaq_f32(z, x, y),
    and: vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(x), vreinterpretq_u32_f32(y))),
    swap: vrev64q_f32(x),
    split: [vtrn1q_f32(x, x), vtrn2q_f32(x, x)],
    sum: {
        let pair = vadd_f32(vget_low_f32(x), vget_high_f32(x));
        [vget_lane_f32::<0>(pair), vget_lane_f32::<1>(pair)]
    });

    vector!(float64x2_t, f64, |x, y, z| splat: vdupq_n_f64, add: vaddq_f64,
        mul_add: vfmaq_f64(z, x, y),
        and: vreinterpretq_f64_u64(vandq_u64(vreinterpretq_u64_f64(x), vreinterpretq_u64_f64(y))),
        swap: vextq_f64::<1>(x, x),
        split: [vtrn1q_f64(x, x), vtrn2q_f64(x, x)],
        sum: [vgetq_lane_f64::<0>(x), vgetq_lane_f64::<1>(x)]);
}
