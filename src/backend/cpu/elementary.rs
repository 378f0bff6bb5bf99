//! Elementary functions with no branch and no call, so that loops over them vectorise. Only those that are asked to
//! be `FUSED` use multiply-adds, so the bits of the others are the same on every processor.

unsafe extern "C" {
    /// The error function of C's maths library, which Rust's own library links but does not offer.
    pub(super) safe fn erf(x: f64) -> f64;
}

/// The polynomial with these coefficients, highest first.
macro_rules! horner {
    ($x:ident; $highest:expr $(, $next:expr)*) => {{
        let sum = $highest;
        $(let sum = sum * $x + $next;)*
        sum
    }};
}

/// The exponential of a real float as `2ⁿ·eʳ` with `|r| ≤ ln 2 / 2`, by Taylor's series, within two ulps.
pub(super) trait Exponential: Copy {
    fn exponential<const FUSED: bool>(self) -> Self;
    /// The same in fewer instructions, for an argument that is not positive or else infinite. What would be subnormal, or
    /// nearly so, becomes 0, since such numbers are slow to multiply.
    fn falling<const FUSED: bool>(self) -> Self;
}

macro_rules! exponential {
    ($real:ident, $bits:ty, $range:expr, $ln2:expr, $highest:expr, $($factorial:expr),*) => {
        const _: () = {
            const FRACTION_BITS: u32 = $real::MANTISSA_DIGITS - 1;
            const BIAS: $bits = $real::MAX_EXP as $bits - 1;
            /// Adding this rounds to a whole number, and leaves it in the low bits.
            const ROUNDER: $real = (3u64 << (FRACTION_BITS - 1)) as $real;

            /// `eʳ`, and the bits of `n` plus [`ROUNDER`].
            #[inline(always)]
            fn parts<const FUSED: bool>(x: $real) -> ($real, $bits) {
                let mul_add = |a: $real, b: $real, c: $real| if FUSED { a.mul_add(b, c) } else { a * b + c };
                // ln 2 is in two parts, of which the first has so few bits that its multiples are exact.
                let [high, low]: [$real; 2] = $ln2;
                let shifted = mul_add(x, std::$real::consts::LOG2_E, ROUNDER);
                let turns = shifted - ROUNDER;
                let (rest, series) = (mul_add(turns, -low, mul_add(turns, -high, x)), 1.0 / $highest);
                $(let series = mul_add(series, rest, 1.0 / $factorial);)*
                (series, shifted.to_bits())
            }

            impl Exponential for $real {
                #[inline(always)]
                fn exponential<const FUSED: bool>(self) -> $real {
                    let [lowest, highest]: [$real; 2] = $range;
                    // What underflows must not pass through subnormal numbers, which are slow.
                    let (series, bits) = parts::<FUSED>(if self < lowest { 0.0 } else if self > highest { highest } else { self });
                    // 2ⁿ is in two factors, each of which is a normal number.
                    let biased = bits.wrapping_sub(ROUNDER.to_bits()).wrapping_add(2 * BIAS);
                    let [first, second] = [biased / 2, biased - biased / 2];
                    let power = series * $real::from_bits(first << FRACTION_BITS) * $real::from_bits(second << FRACTION_BITS);
                    if self < lowest { 0.0 } else { power }
                }

                #[inline(always)]
                fn falling<const FUSED: bool>(self) -> $real {
                    // This leaves room for one more small factor above the least normal number.
                    const LOWEST: $real = (FRACTION_BITS as $real - BIAS as $real) * std::$real::consts::LN_2;
                    let (series, bits) = parts::<FUSED>(if self < LOWEST { LOWEST } else { self });
                    let power = series * $real::from_bits(bits.wrapping_add(BIAS) << FRACTION_BITS);
                    if self < LOWEST { 0.0 } else if self > 0.0 { self } else { power }
                }
            }
        };
    };
}

#[inline(always)]
pub(super) fn exp<T: Exponential>(x: T) -> T {
    x.exponential::<false>()
}

exponential!(
    f32,
    u32,
    [-104.0, 89.0],
    [355.0 / 512.0, -2.121_944_4e-4],
    5040.0,
    720.0,
    120.0,
    24.0,
    6.0,
    2.0,
    1.0,
    1.0
);
exponential!(
    f64,
    u64,
    [-746.0, 710.0],
    [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10],
    6_227_020_800.0,
    479_001_600.0,
    39_916_800.0,
    3_628_800.0,
    362_880.0,
    40320.0,
    5040.0,
    720.0,
    120.0,
    24.0,
    6.0,
    2.0,
    1.0,
    1.0
);

/// Within three ulps. The polynomial interpolates `tanh(x)/x` at the Chebyshev points of `x²` up to 0.625².
#[inline(always)]
pub(super) fn tanh_f32(x: f32) -> f32 {
    let square = x * x;
    let near = x * horner!(square; -0.005_657_135, 0.020_588_191, -0.053_720_11, 0.133_311_14, -0.333_332_6, 1.0);
    let size = if x.abs() > 10.0 { 10.0 } else { x.abs() };
    let far = (1.0 - 2.0 / (exp(2.0 * size) + 1.0)).copysign(x);
    if size < 0.625 { near } else { far }
}

/// Within three ulps. The polynomials interpolate `erf(x)/x` at the Chebyshev points of `x²` up to 1, and `log erfc(x)`
/// at those of `x` from 1 to 4, where erf rounds to 1.
#[inline(always)]
pub(super) fn erf_f32(x: f32) -> f32 {
    let (square, past) = (x * x, if x.abs() > 4.0 { 3.0 } else { x.abs() - 1.0 });
    let near = horner!(square; 7.875_875e-5, -8.016_864e-4, 5.189_087e-3, -0.026_854_211, 0.112_835_94, -0.376_126_26,
        std::f32::consts::FRAC_2_SQRT_PI);
    let logarithm = horner!(past; 1.637_151_4e-6, -3.296_083e-5, 3.202_395_7e-4, -2.054_301e-3, 0.010_077_808,
        -0.041_575_74, -0.843_104_7, -2.638_967_8, -1.849_605_6);
    if past < 0.0 { x * near } else { (1.0 - exp(logarithm)).copysign(x) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks `ours` on a grid that reaches `limit` either way, and at the special values.
    fn check(ours: impl Fn(f64) -> f64, exact: impl Fn(f64) -> f64, limit: f64, [tolerance, least, most]: [f64; 3]) {
        let grid = (-100_000..=100_000).map(|step| f64::from((f64::from(step) * 1e-5 * limit) as f32));
        for x in grid.chain([1e-30f32, 1e30, -1e30, f32::INFINITY, f32::NEG_INFINITY].map(f64::from)) {
            let (got, want) = (ours(x), if exact(x) > most { f64::INFINITY } else { exact(x) });
            assert!(
                got == want || (want.is_finite() && (got - want).abs() <= want.abs() * tolerance + least),
                "{x}: {got}"
            );
        }
        assert!(ours(f64::NAN).is_nan());
        assert_eq!(ours(0.0), exact(0.0));
    }

    #[test]
    fn each_function_is_within_its_ulps() {
        let single = |ulps: f64| [ulps * f64::from(f32::EPSILON), 1.5e-45, f32::MAX.into()];
        check(|x| exp(x as f32).into(), f64::exp, 110.0, single(2.0));
        check(exp, f64::exp, 750.0, [2.0 * f64::EPSILON, 5e-324, f64::MAX]);
        check(|x| (x as f32).exponential::<true>().into(), f64::exp, 110.0, single(2.0));
        let falling = |x: f64| (-x.abs()).exp();
        check(|x| (-x.abs() as f32).falling::<true>().into(), falling, 110.0, [single(2.0)[0], 1e-31, 1.0]);
        check(|x| (-x.abs()).falling::<false>(), falling, 750.0, [2.0 * f64::EPSILON, 1e-292, 1.0]);
        check(|x| tanh_f32(x as f32).into(), f64::tanh, 11.0, single(3.0));
        check(|x| erf_f32(x as f32).into(), |x| erf(x), 5.0, single(3.0));
    }
}
