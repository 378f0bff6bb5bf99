//! A bounded cache of the toolkit's plans, so that a repeated call checks and plans once.

use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::{CompiledOperation, CompiledRows};
use crate::error::Result;
use crate::spec::{Description, RowOperation};

const GENERATION: usize = 512;

/// One device's plans for the calls that take no plan.
#[derive(Default)]
pub(crate) struct Memos {
    pub operations: Memo<Description, CompiledOperation>,
    pub rows: Memo<RowOperation, CompiledRows>,
}

/// A young and an old generation. A hit moves a plan to the young one, and when that is full the old one is dropped.
pub(crate) struct Memo<K, V>(Mutex<[FxHashMap<K, Arc<V>>; 2]>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Memo<K, V> {
    /// Planning does not block other threads.
    pub fn get(&self, key: K, make: impl FnOnce(&K) -> Result<V>) -> Result<Arc<V>> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let revived = {
            let [young, old] = &mut *lock();
            if let Some(plan) = young.get(&key) {
                return Ok(Arc::clone(plan));
            }
            old.remove(&key)
        };
        let plan = revived.map_or_else(|| make(&key).map(Arc::new), Ok)?;
        let [young, old] = &mut *lock();
        if young.len() >= GENERATION {
            *old = std::mem::take(young);
        }
        young.insert(key, Arc::clone(&plan));
        Ok(plan)
    }
}
