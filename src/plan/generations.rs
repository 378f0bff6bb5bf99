//! A bounded map of shared values that forgets those which were not used lately.

use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use crate::error::Result;

/// The weight that one generation holds.
const CAPACITY: usize = 4096;

/// A young and an old generation. A hit moves a value to the young one, and when that is full the old one is dropped.
/// Each value has a tag `T`, for what its key does not tell.
pub(crate) struct Generations<K, V, T = ()>(Mutex<State<K, (T, Arc<V>)>>);

struct State<K, E> {
    young: FxHashMap<K, E>,
    old: FxHashMap<K, E>,
    /// Of the young generation.
    weight: usize,
}

impl<K, V, T> Default for Generations<K, V, T> {
    fn default() -> Self {
        Generations(Mutex::new(State { young: FxHashMap::default(), old: FxHashMap::default(), weight: 0 }))
    }
}

impl<K: Eq + Hash, V, T> Generations<K, V, T> {
    /// The value under `key` if it `fits`, or else a new one. Making it does not block other threads.
    #[inline]
    pub(super) fn get_or_make(
        &self,
        key: K,
        weight: usize,
        fits: impl Fn(&T, &V) -> bool,
        make: impl FnOnce(&K) -> Result<(T, V)>,
    ) -> Result<Arc<V>> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let revived = {
            let mut state = lock();
            if let Some((_, value)) = state.young.get(&key).filter(|(tag, value)| fits(tag, value)) {
                return Ok(Arc::clone(value));
            }
            state.old.remove(&key).filter(|(tag, value)| fits(tag, value))
        };
        let (tag, value) = revived.map_or_else(|| make(&key).map(|(tag, value)| (tag, Arc::new(value))), Ok)?;
        // Declared first, so that it is dropped after the lock is released.
        let _forgotten;
        let state = &mut *lock();
        if state.weight >= CAPACITY {
            _forgotten = std::mem::replace(&mut state.old, std::mem::take(&mut state.young));
            state.weight = 0;
        }
        state.weight += weight;
        state.young.insert(key, (tag, Arc::clone(&value)));
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_and_the_rest_goes() {
        let map = Generations::<usize, usize, bool>::default();
        let get = |key, tag: bool| map.get_or_make(key, CAPACITY / 4, |own, _| *own == tag, |&key| Ok((tag, key)));
        let (used, unused) = (get(0, true).unwrap(), Arc::downgrade(&get(1, true).unwrap()));
        for key in 2..20 {
            assert_eq!(*get(key, true).unwrap(), key);
            assert!(Arc::ptr_eq(&get(0, true).unwrap(), &used));
        }
        assert!(unused.upgrade().is_none());
        assert!(!Arc::ptr_eq(&get(0, false).unwrap(), &used));
    }
}
