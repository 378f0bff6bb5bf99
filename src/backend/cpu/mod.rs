//! The CPU backend.

use std::sync::Arc;

use super::Backend;

/// The backend on `threads` threads, or on rayon's global pool.
pub(crate) fn open(_threads: Option<usize>) -> Arc<dyn Backend> {
    unimplemented!()
}
