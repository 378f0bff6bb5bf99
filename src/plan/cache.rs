//! One device's recent plans, so that a repeated call parses, checks and plans once.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

use crate::cache::Cache;
use crate::error::Result;

/// The bytes of plans that a device keeps unless the user says otherwise: room for some ten thousand ordinary ones.
const DEFAULT_BYTES: usize = 64 << 20;

/// Plans of any type, by a hash of the call. A hit borrows the call and allocates nothing.
pub(crate) struct PlanCache(Cache<u64, Arc<dyn Any + Send + Sync>>);

/// A plan with what it was made for.
pub(crate) struct Cached<K, P> {
    pub key: K,
    pub plan: P,
}

impl Default for PlanCache {
    fn default() -> Self {
        PlanCache(Cache::new(DEFAULT_BYTES))
    }
}

impl PlanCache {
    pub fn set_bytes(&self, bytes: usize) {
        self.0.set_capacity(bytes);
    }

    /// The entry under `hash` that `fits`, or else a new one from `make`, which also gives its bytes. Planning does not
    /// block other threads.
    #[inline]
    pub fn find<K: Any + Send + Sync, P: Any + Send + Sync>(
        &self,
        mut hash: u64,
        fits: impl Fn(&K, &P) -> bool,
        make: impl FnOnce() -> Result<(K, P, usize)>,
    ) -> Result<Arc<Cached<K, P>>> {
        while let Some(entry) = self.0.get(&hash) {
            match entry.downcast::<Cached<K, P>>() {
                Ok(entry) if fits(&entry.key, &entry.plan) => return Ok(entry),
                // Another call has this hash, so the next one is tried.
                _ => hash = hash.wrapping_add(1),
            }
        }
        let (key, plan, bytes) = make()?;
        let entry = Arc::new(Cached { key, plan });
        self.0.insert(hash, entry.clone(), bytes + size_of::<Cached<K, P>>());
        Ok(entry)
    }

    /// As [`PlanCache::find`], for a call that is its own key.
    pub fn get<K: Any + Send + Sync + Clone + Eq + Hash, P: Any + Send + Sync>(
        &self,
        key: &K,
        make: impl FnOnce() -> Result<(P, usize)>,
    ) -> Result<Arc<Cached<K, P>>> {
        let mut hasher = FxHasher::default();
        key.hash(&mut hasher);
        self.find(hasher.finish(), |own, _| own == key, || make().map(|(plan, bytes)| (key.clone(), plan, bytes)))
    }
}
