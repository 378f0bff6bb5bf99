//! The executables of one operation, each compiled when a run first needs it.

use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;

use crate::backend::{Backend, Binding};
use crate::error::Result;
use crate::program::ALIGNMENT;
use crate::spec::TensorDesc;

const MOST: usize = 32;

/// The arguments that do not start on an `ALIGNMENT` boundary.
type Misaligned = SmallVec<[usize; 4]>;

/// What has been compiled, by a key and by the arguments' alignment; oldest first.
pub(super) struct Variants<K, V> {
    /// The bytes of an element of each argument; empty if the device does not care for alignment.
    sizes: Vec<usize>,
    made: Mutex<Vec<(K, Misaligned, Arc<V>)>>,
}

impl<K: Clone + PartialEq, V> Variants<K, V> {
    pub fn new<'a>(backend: &dyn Backend, arguments: impl Iterator<Item = &'a TensorDesc>) -> Self {
        let arguments = arguments.filter(|_| backend.capabilities().needs_alignment);
        Variants { sizes: arguments.map(|desc| desc.dtype().size()).collect(), made: Mutex::default() }
    }

    /// `make` is told which arguments are aligned; any that `arguments` lacks is.
    pub fn get(
        &self,
        key: &K,
        arguments: &[Binding<'_>],
        make: impl FnOnce(&dyn Fn(usize) -> bool) -> Result<V>,
    ) -> Result<Arc<V>> {
        let starts = self.sizes.iter().zip(arguments).map(|(&size, argument)| argument.offset.wrapping_mul(size));
        let misaligned: Misaligned =
            starts.enumerate().filter(|(_, start)| !start.is_multiple_of(ALIGNMENT)).map(|(index, _)| index).collect();
        let mut made = self.made.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., variant)) = made.iter().find(|entry| entry.0 == *key && entry.1 == misaligned) {
            return Ok(Arc::clone(variant));
        }
        let variant = Arc::new(make(&|index| !misaligned.contains(&index))?);
        if made.len() == MOST {
            made.remove(0);
        }
        made.push((key.clone(), misaligned, Arc::clone(&variant)));
        Ok(variant)
    }
}
