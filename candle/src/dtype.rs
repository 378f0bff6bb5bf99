//! The dtypes that candle and einfold share.

use candle_core::{DType, Error, Result};

/// Evaluates `$body` with `$wrap` as the variant of the storage enum `$storage` that holds `$dtype`.
macro_rules! with_variant {
    ($dtype:expr, $storage:ident, |$wrap:ident| $body:expr) => {
        $crate::dtype::with_variant!($dtype, $storage, |$wrap| $body, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($dtype:expr, $storage:ident, |$wrap:ident| $body:expr, $($variant:ident)*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                let $wrap = $storage::$variant;
                $body
            })*
            other => return Err($crate::dtype::unsupported(other)),
        }
    };
}

/// Evaluates `$body` with `$elements` as the buffer inside `$value`, which is of the storage enum `$storage`.
macro_rules! with_elements {
    ($value:expr, $storage:ident, |$elements:ident| $body:expr) => {
        $crate::dtype::with_elements!($value, $storage, |$elements| $body, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($value:expr, $storage:ident, |$elements:ident| $body:expr, $($variant:ident)*) => {
        match $value {
            $($storage::$variant($elements) => $body,)*
            _ => candle_core::bail!("einsum cannot read this kind of storage"),
        }
    };
}

pub(crate) use {with_elements, with_variant};

const SHARED: [(DType, einfold::DType); 10] = [
    (DType::U8, einfold::DType::U8),
    (DType::U32, einfold::DType::U32),
    (DType::I16, einfold::DType::I16),
    (DType::I32, einfold::DType::I32),
    (DType::I64, einfold::DType::I64),
    (DType::BF16, einfold::DType::BF16),
    (DType::F16, einfold::DType::F16),
    (DType::F32, einfold::DType::F32),
    (DType::F64, einfold::DType::F64),
    (DType::F8E4M3, einfold::DType::F8E4M3),
];

pub(crate) fn unsupported(dtype: DType) -> Error {
    Error::UnsupportedDTypeForOp(dtype, "einsum").bt()
}

pub(crate) fn to_einfold(dtype: DType) -> Result<einfold::DType> {
    SHARED.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1).ok_or_else(|| unsupported(dtype))
}

pub(crate) fn to_candle(dtype: einfold::DType) -> Result<DType> {
    let lacked = || Error::msg(format!("the result of this einsum is {dtype}, which candle lacks"));
    SHARED.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0).ok_or_else(lacked)
}
