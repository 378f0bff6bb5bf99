//! What each operator and conversion means for one element.

use half::{bf16, f16};
use num_complex::Complex;

use super::elementary;
use crate::program::Comparison;
use crate::types::{Fp8, Unary};

/// A bool as stored. Scratch memory and NumPy's arrays may hold other bytes than 0 and 1, which Rust's `bool` must not.
/// Any byte but 0 is true, and arithmetic gives 0 or 1.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Truth(pub u8);

/// Any element, without loss. It exists only at compile time: conversions inline to one instruction.
#[derive(Clone, Copy)]
pub(super) enum Wide {
    Signed(i64),
    Unsigned(u64),
    Single(f32, f32),
    Double(f64, f64),
}

/// A type that tensors hold.
pub(super) trait Stored: Copy {
    fn widen(self) -> Wide;
    /// As NumPy's `astype`.
    fn narrow(value: Wide) -> Self;
}

/// A type that arithmetic is done in.
pub(super) trait Number: Stored {
    fn add(self, other: Self) -> Self;
    fn subtract(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn divide(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn apply(self, unary: Unary) -> Self;

    fn log_add_exp(self, other: Self) -> Self {
        let real = |value: Self| f64::narrow(value.widen());
        Self::narrow(real(self).log_add_exp(real(other)).widen())
    }

    #[inline(always)]
    fn is_zero(self) -> bool {
        Truth::narrow(self.widen()).0 == 0
    }

    /// 1 where the comparison holds, else 0. Only the real parts are ordered.
    #[inline(always)]
    fn compare(self, comparison: Comparison, other: Self) -> Self {
        let (less, equal) = match (self.widen(), other.widen()) {
            (Wide::Signed(a), Wide::Signed(b)) => (a < b, a == b),
            (Wide::Unsigned(a), Wide::Unsigned(b)) => (a < b, a == b),
            (Wide::Single(a, ai), Wide::Single(b, bi)) => (a < b, (a == b) & (ai == bi)),
            (Wide::Double(a, ai), Wide::Double(b, bi)) => (a < b, (a == b) & (ai == bi)),
            _ => (false, false),
        };
        let holds = match comparison {
            Comparison::Less => less,
            Comparison::LessOrEqual => less | equal,
            Comparison::Equal => equal,
            Comparison::NotEqual => !equal,
        };
        if holds { Self::narrow(Wide::Unsigned(1)) } else { Self::narrow(Wide::Unsigned(0)) }
    }

    /// Of real numbers.
    fn power(self, exponent: Self) -> Self {
        let raise = |bits: u64| {
            (0..u64::BITS - bits.leading_zeros()).rev().fold(Self::narrow(Wide::Unsigned(1)), |power, bit| {
                if bits >> bit & 1 == 1 { power.multiply(power).multiply(self) } else { power.multiply(power) }
            })
        };
        match (self.widen(), exponent.widen()) {
            (Wide::Single(base, _), Wide::Single(exponent, _)) => Self::narrow(base.powf(exponent).widen()),
            (Wide::Signed(base), Wide::Signed(..0)) if base.unsigned_abs() != 1 => Self::narrow(Wide::Signed(0)),
            (_, Wide::Signed(bits)) => raise(bits as u64),
            (_, Wide::Unsigned(bits)) => raise(bits),
            (base, exponent) => Self::narrow(f64::narrow(base).powf(f64::narrow(exponent)).widen()),
        }
    }

    /// Of a real float.
    #[inline(always)]
    fn erf(self) -> Self {
        Self::narrow(match self.widen() {
            Wide::Single(x, _) => elementary::erf_f32(x).widen(),
            x => elementary::erf(f64::narrow(x)).widen(),
        })
    }
}

macro_rules! stored {
    ($($rust:ty: $x:ident => $wide:expr;)*) => {$(
        impl Stored for $rust {
            #[inline(always)]
            fn widen(self) -> Wide {
                let $x = self;
                $wide
            }

            #[inline(always)]
            fn narrow(value: Wide) -> Self {
                match value {
                    Wide::Signed(x) => x as Self,
                    Wide::Unsigned(x) => x as Self,
                    Wide::Single(x, _) => x as Self,
                    Wide::Double(x, _) => x as Self,
                }
            }
        }
    )*};
}

stored! {
    i8: x => Wide::Signed(x.into());
    i16: x => Wide::Signed(x.into());
    i32: x => Wide::Signed(x.into());
    i64: x => Wide::Signed(x);
    u8: x => Wide::Unsigned(x.into());
    u16: x => Wide::Unsigned(x.into());
    u32: x => Wide::Unsigned(x.into());
    u64: x => Wide::Unsigned(x);
    f32: x => Wide::Single(x, 0.0);
    f64: x => Wide::Double(x, 0.0);
}

impl Stored for Truth {
    #[inline(always)]
    fn widen(self) -> Wide {
        Wide::Unsigned((self.0 != 0).into())
    }

    #[inline(always)]
    fn narrow(value: Wide) -> Self {
        Truth(u8::from(match value {
            Wide::Signed(x) => x != 0,
            Wide::Unsigned(x) => x != 0,
            Wide::Single(re, im) => re != 0.0 || im != 0.0,
            Wide::Double(re, im) => re != 0.0 || im != 0.0,
        }))
    }
}

/// An f32 that rounds to 16 bits as `value` itself would: an inexact one is made odd, so that it is never a tie.
#[inline(always)]
fn before_halving(value: Wide) -> f32 {
    let (exact, near) = (f64::narrow(value), f32::narrow(value));
    if matches!(value, Wide::Single(..)) || !near.is_finite() || f64::from(near) == exact {
        return near;
    }
    f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > exact.abs())) | 1)
}

impl Stored for f16 {
    #[inline(always)]
    fn widen(self) -> Wide {
        Wide::Single(self.to_f32(), 0.0)
    }

    #[inline(always)]
    fn narrow(value: Wide) -> Self {
        f16::from_f32(before_halving(value))
    }
}

// The `half` crate's own bf16 conversions branch, which keeps loops from vectorising.
impl Stored for bf16 {
    #[inline(always)]
    fn widen(self) -> Wide {
        Wide::Single(f32::from_bits(u32::from(self.to_bits()) << 16), 0.0)
    }

    #[inline(always)]
    fn narrow(value: Wide) -> Self {
        let single = before_halving(value);
        let bits = single.to_bits();
        let rounded = if single.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        bf16::from_bits((rounded >> 16) as u16)
    }
}

macro_rules! fp8 {
    ($($name:ident),*) => {$(
        /// An 8-bit float as stored.
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name(u8);

        impl Stored for $name {
            #[inline(always)]
            fn widen(self) -> Wide {
                Wide::Single(Fp8::$name.decode(self.0), 0.0)
            }

            #[inline(always)]
            fn narrow(value: Wide) -> Self {
                $name(Fp8::$name.encode(f64::narrow(value)))
            }
        }
    )*};
}
fp8!(E4M3, E5M2);

impl Number for Truth {
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Truth((self.0 | other.0).min(1))
    }
    #[inline(always)]
    fn subtract(self, other: Self) -> Self {
        Truth(self.0.min(1) ^ other.0.min(1))
    }
    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        Truth(self.0.min(other.0).min(1))
    }
    #[inline(always)]
    fn divide(self, other: Self) -> Self {
        self.multiply(other)
    }
    #[inline(always)]
    fn least(self, other: Self) -> Self {
        self.multiply(other)
    }
    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        self.add(other)
    }
    #[inline(always)]
    fn apply(self, unary: Unary) -> Self {
        Truth::narrow(self.0.min(1).apply(unary).widen())
    }
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl Number for $rust {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn subtract(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn divide(self, other: Self) -> Self {
                if other == 0 { 0 } else { self.wrapping_div(other) }
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
            #[inline(always)]
            fn apply(self, unary: Unary) -> Self {
                match unary {
                    Unary::Identity | Unary::Conjugate => self,
                    Unary::Negate => self.wrapping_neg(),
                    Unary::Abs => self.abs_diff(0) as Self,
                    Unary::Relu => self.greatest(0),
                    _ => (self as f64).apply(unary) as Self,
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($real:ident => $wide:ident, $tanh:path);*) => {$(
        impl Number for $real {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn subtract(self, other: Self) -> Self {
                self - other
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn divide(self, other: Self) -> Self {
                self / other
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                if (self <= other) | self.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                if (self >= other) | self.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn apply(self, unary: Unary) -> Self {
                match unary {
                    Unary::Identity | Unary::Conjugate => self,
                    Unary::Negate => -self,
                    Unary::Abs => self.abs(),
                    Unary::Sqrt => self.sqrt(),
                    Unary::Exp => elementary::exp(self),
                    Unary::Log => self.ln(),
                    Unary::Sin => self.sin(),
                    Unary::Cos => self.cos(),
                    Unary::Tanh => $tanh(self),
                    Unary::Sigmoid => 1.0 / (1.0 + elementary::exp(-self)),
                    Unary::Relu => self.greatest(0.0),
                    Unary::Reciprocal => 1.0 / self,
                    Unary::Size if self.is_finite() => self.abs().min(0.25 / Self::MIN_POSITIVE),
                    Unary::Size => 0.0,
                }
            }
            fn log_add_exp(self, other: Self) -> Self {
                // Equal infinities have no difference.
                let gap = if self == other { 0.0 } else { (self - other).abs() };
                self.greatest(other) + (-gap).exp().ln_1p()
            }
        }

        impl Stored for Complex<$real> {
            #[inline(always)]
            fn widen(self) -> Wide {
                Wide::$wide(self.re, self.im)
            }

            #[inline(always)]
            fn narrow(value: Wide) -> Self {
                let im = match value {
                    Wide::Single(_, im) => im as $real,
                    Wide::Double(_, im) => im as $real,
                    _ => 0.0,
                };
                Complex::new($real::narrow(value), im)
            }
        }

        // As in NumPy, complex numbers are ordered by their real parts first.
        impl Number for Complex<$real> {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn subtract(self, other: Self) -> Self {
                self - other
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }
            /// Smith's method, in which no square overflows.
            fn divide(self, other: Self) -> Self {
                if other.im == 0.0 {
                    self / other.re
                } else if other.re.abs() >= other.im.abs() {
                    let ratio = other.im / other.re;
                    Complex::new(self.re + self.im * ratio, self.im - self.re * ratio) / (other.re + other.im * ratio)
                } else {
                    let ratio = other.re / other.im;
                    Complex::new(self.re * ratio + self.im, self.im * ratio - self.re) / (other.re * ratio + other.im)
                }
            }
            fn least(self, other: Self) -> Self {
                if self.is_nan() || !other.is_nan() && (self.re, self.im) <= (other.re, other.im) { self } else { other }
            }
            fn greatest(self, other: Self) -> Self {
                if self.is_nan() || !other.is_nan() && (self.re, self.im) >= (other.re, other.im) { self } else { other }
            }
            #[inline(always)]
            fn apply(self, unary: Unary) -> Self {
                let one = Complex::from(1.0);
                match unary {
                    Unary::Identity => self,
                    Unary::Conjugate => self.conj(),
                    Unary::Negate => -self,
                    Unary::Abs => self.norm().into(),
                    Unary::Sqrt => self.sqrt(),
                    Unary::Exp => self.exp(),
                    Unary::Log => self.ln(),
                    Unary::Sin => self.sin(),
                    Unary::Cos => self.cos(),
                    // The quotient of hyperbolic functions overflows long after it has reached one.
                    Unary::Tanh if self.re.abs() > 30.0 => self.re.signum().into(),
                    Unary::Tanh => self.tanh(),
                    Unary::Sigmoid if self.re < 0.0 => self.exp().divide(one + self.exp()),
                    Unary::Sigmoid => one.divide(one + (-self).exp()),
                    Unary::Relu => self.greatest(Complex::from(0.0)),
                    Unary::Reciprocal => one.divide(self),
                    Unary::Size => self.re.apply(unary).max(self.im.apply(unary)).into(),
                }
            }
            fn log_add_exp(self, other: Self) -> Self {
                let (high, low) = if self.re >= other.re { (self, other) } else { (other, self) };
                if low.re == $real::NEG_INFINITY { high } else { high + ((low - high).exp() + 1.0).ln() }
            }
        }
    )*};
}
floats!(f32 => Single, elementary::tanh_f32; f64 => Double, f64::tanh);
