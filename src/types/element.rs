//! The Rust types that tensors hold.

use super::DType;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold: `bool`, the integers, `f32` and `f64`; `half::f16` and `half::bf16` with the
/// feature `half-2`; and `num_complex::Complex` with `num-complex-0-4`.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The dtype with the same bytes.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, f32 => F32, f64 => F64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);
#[cfg(feature = "half-2")]
elements!(half::f16 => F16, half::bf16 => BF16);
#[cfg(feature = "num-complex-0-4")]
elements!(num_complex::Complex32 => C64, num_complex::Complex64 => C128);
