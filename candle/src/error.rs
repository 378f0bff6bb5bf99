//! einfold's errors inside candle's.

use std::fmt;

use candle_core::Error;

/// candle prints a wrapped error by `Debug`, so this one gives its message there.
struct Readable(einfold::Error);

impl fmt::Display for Readable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Readable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Readable {}

/// einfold's error as one of candle's, which shows the message and then the `call` that failed.
pub(crate) fn wrapped_in(call: &str, error: einfold::Error) -> Error {
    Error::WrappedContext { context: format!("in {call}"), wrapped: Box::new(Readable(error)) }.bt()
}

pub(crate) fn wrapped(error: einfold::Error) -> Error {
    wrapped_in("einsum", error)
}

/// The error of einfold's inside one of candle's, if there is one.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use einfold_candle::{cause, einfold::Error, einsum};
/// let x = Tensor::new(&[1f32, 2.0], &Device::Cpu)?;
/// let error = einsum("ij", &[&x]).unwrap_err();
/// assert!(matches!(cause(&error), Some(Error::Rank { rank: 1, labels: 2, .. })));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cause(error: &Error) -> Option<&einfold::Error> {
    use Error::{Context, WithBacktrace, WithPath, WrappedContext};
    match error {
        WrappedContext { wrapped, .. } => {
            wrapped.downcast_ref().map(|Readable(error)| error).or_else(|| cause(wrapped.downcast_ref()?))
        }
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => cause(inner),
        _ => None,
    }
}
