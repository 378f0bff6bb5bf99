//! Element types, and how they promote.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// One byte that holds 0 or 1. The sum is "or" and the product is "and". In a factor of an einsum that is borrowed
    /// from raw memory, the CPU takes any other byte for true.
    Bool,
    /// Signed, 8 bits. All integers wrap.
    I8,
    /// Signed, 16 bits.
    I16,
    /// Signed, 32 bits.
    I32,
    /// Signed, 64 bits.
    I64,
    /// Unsigned, 8 bits.
    U8,
    /// Unsigned, 16 bits.
    U16,
    /// Unsigned, 32 bits.
    U32,
    /// Unsigned, 64 bits.
    U64,
    /// IEEE half precision, accumulated in f32.
    F16,
    /// bfloat16, accumulated in f32.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// A complex number of two f32.
    C64,
    /// A complex number of two f64.
    C128,
    /// An 8-bit float with 3 bits of fraction, up to 448, with NaN and no infinity: `float8_e4m3fn` in other libraries.
    /// It is for storage: it is accumulated in f32, and promotes to bf16.
    F8E4M3,
    /// An 8-bit float with 2 bits of fraction, up to 57344. It is for storage too.
    F8E5M2,
}

use DType::*;

impl DType {
    /// Every dtype.
    pub const ALL: &'static [DType] =
        &[Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128, F8E4M3, F8E5M2];

    /// The bytes that one element takes.
    pub const fn size(self) -> usize {
        match self {
            Bool | I8 | U8 | F8E4M3 | F8E5M2 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | C64 => 8,
            C128 => 16,
        }
    }

    /// The short name, such as `bf16` or `c128`.
    pub const fn name(self) -> &'static str {
        [
            "bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64", "c64", "c128",
            "f8e4m3", "f8e5m2",
        ][self as usize]
    }

    /// The dtype with this short name.
    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// Whether this is c64 or c128.
    pub const fn is_complex(self) -> bool {
        matches!(self, C64 | C128)
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64) || self.is_fp8()
    }

    pub(crate) const fn is_fp8(self) -> bool {
        matches!(self, F8E4M3 | F8E5M2)
    }

    /// Whether this is an 8-bit number: an integer or a float.
    pub(crate) const fn is_byte(self) -> bool {
        matches!(self, I8 | U8) || self.is_fp8()
    }

    /// The dtype of what is computed from this one alone. fp8 lacks the range for that.
    pub(crate) const fn promoted(self) -> DType {
        if self.is_fp8() { BF16 } else { self }
    }

    pub(crate) const fn is_signed_integer(self) -> bool {
        matches!(self, I8 | I16 | I32 | I64)
    }

    pub(crate) const fn is_integer(self) -> bool {
        self.is_signed_integer() || matches!(self, U8 | U16 | U32 | U64)
    }

    /// The type of one part of a complex number; any other type itself.
    pub(crate) const fn real(self) -> DType {
        match self {
            C64 => F32,
            C128 => F64,
            other => other,
        }
    }

    /// The type in which arithmetic on this one is done.
    pub(crate) const fn accumulator(self) -> DType {
        if matches!(self.promoted(), F16 | BF16) { F32 } else { self }
    }

    /// The dtype of a result, as `numpy.result_type` gives it: all at once, not in pairs. bf16 with f16 gives f32.
    /// fp8 gives f16 beside f16, and otherwise counts as bf16.
    ///
    /// ```
    /// use einfold::DType;
    /// assert_eq!(DType::promote([DType::I16, DType::U16]), DType::I32);
    /// assert_eq!(DType::promote([DType::I16, DType::U16, DType::F32]), DType::F32);
    /// ```
    pub fn promote(dtypes: impl IntoIterator<Item = DType>) -> DType {
        let (mut signed, mut unsigned, mut float) = (0, 0, 0);
        let (mut complex, mut half, mut brain) = (false, false, false);
        for dtype in dtypes {
            let widest = match dtype {
                Bool => continue,
                _ if dtype.is_signed_integer() => &mut signed,
                _ if dtype.is_integer() => &mut unsigned,
                _ => &mut float,
            };
            *widest = dtype.real().size().max(*widest);
            complex |= dtype.is_complex();
            half |= dtype == F16;
            brain |= dtype == BF16;
        }
        if float > 0 {
            // A float holds every integer of half its width.
            return match (float.max(2 * signed.max(unsigned)), complex) {
                (..=4, true) => C64,
                (_, true) => C128,
                (..=2, _) if !half => BF16,
                (2, _) if !brain => F16,
                (..=4, _) => F32,
                _ => F64,
            };
        }
        match (signed, unsigned) {
            (0, 0) => Bool,
            (0, width) => [U8, U16, U32, U64][width.ilog2() as usize],
            _ => [I8, I16, I32, I64, F64][signed.max(2 * unsigned).ilog2() as usize],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn promotion_follows_numpy() {
        let table: &[(&[DType], DType)] = &[
            (&[Bool, Bool], Bool),
            (&[Bool, U8], U8),
            (&[I8, U8], I16),
            (&[I64, U32], I64),
            (&[I8, U64], F64),
            (&[U8, F16], F16),
            (&[I8, U8, F16], F16),
            (&[I16, F16], F32),
            (&[I32, F32], F64),
            (&[I16, C64], C64),
            (&[U32, C64], C128),
            (&[F64, C64], C128),
            (&[BF16, I8], BF16),
            (&[BF16, F16], F32),
            (&[F8E4M3, F8E5M2], BF16),
            (&[F8E4M3, I8], BF16),
            (&[F8E5M2, F16], F16),
            (&[F8E4M3, I16], F32),
        ];
        for &(dtypes, want) in table {
            assert_eq!(DType::promote(dtypes.iter().copied()), want, "{dtypes:?}");
        }
        for &dtype in DType::ALL {
            assert_eq!(DType::promote([dtype]), dtype.promoted());
            assert_eq!(DType::from_name(dtype.name()), Some(dtype));
        }
    }
}
