//! A number whose dtype is known only at run time.

use super::DType;

/// A factor such as α or β. It is converted to the compute dtype when a plan runs.
///
/// ```
/// use einfold::Scalar;
/// assert_eq!(Scalar::from(2), Scalar::from(2u8));
/// assert_eq!(Scalar::from(0.5), Scalar::complex(0.5, 0.0));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scalar {
    re: f64,
    im: f64,
    /// The low 64 bits of the integer part, which `re` may have rounded.
    wrapped: u64,
}

impl Scalar {
    /// The number `re + im·i`.
    pub const fn complex(re: f64, im: f64) -> Scalar {
        Scalar { re, im, wrapped: re as i128 as u64 }
    }

    /// The real and the imaginary part.
    pub(crate) fn parts(self) -> (f64, f64) {
        (self.re, self.im)
    }

    /// The low 64 bits of the integer, which every integer dtype truncates further.
    pub(crate) fn wrapped(self) -> u64 {
        self.wrapped
    }

    pub(crate) fn is_zero(self) -> bool {
        self.parts() == (0.0, 0.0)
    }

    /// Whether conversion to `dtype` drops neither an imaginary part nor a fraction.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        let (re, im) = self.parts();
        dtype.is_complex() || (im == 0.0 && (dtype.is_float() || re.fract() == 0.0))
    }
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl From<$rust> for Scalar {
            fn from(value: $rust) -> Scalar {
                let value = i128::from(value);
                Scalar { re: value as f64, im: 0.0, wrapped: value as u64 }
            }
        }
    )*};
}
integers!(bool, i8, i16, i32, i64, u8, u16, u32, u64);

impl From<f32> for Scalar {
    fn from(value: f32) -> Scalar {
        Scalar::complex(value.into(), 0.0)
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Scalar {
        Scalar::complex(value, 0.0)
    }
}

#[cfg(feature = "num-complex-0-4")]
impl<T: Into<f64>> From<num_complex::Complex<T>> for Scalar {
    fn from(value: num_complex::Complex<T>) -> Scalar {
        Scalar::complex(value.re.into(), value.im.into())
    }
}
