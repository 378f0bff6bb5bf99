//! Remembers what searches found. Planning prices the same steps again and again, in other orders and layouts.

use std::hash::Hash;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::lock;
use crate::program::{Group, Place, Step};

/// The most results that are remembered.
const CAPACITY: usize = 2048;

/// The results of one search, by the group and whatever else it depends on.
pub(crate) struct Memo<K, V>(Mutex<FxHashMap<(Group, K), V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Copy> Memo<K, V> {
    /// `search` may not depend on where in device memory the group's tensors are.
    pub fn get(&self, mut group: Group, rest: K, search: impl FnOnce() -> V) -> V {
        #[cfg(test)]
        if super::tests::PICK.get().is_some() {
            return search();
        }
        let accesses = group.steps.iter_mut().flat_map(Step::accesses_mut);
        accesses.filter(|access| !matches!(access.place, Place::Local(_))).for_each(|x| x.place = Place::Argument(0));
        let key = (group, rest);
        if let Some(&known) = lock(&self.0).get(&key) {
            return known;
        }
        let found = search();
        let mut all = lock(&self.0);
        if all.len() >= CAPACITY {
            all.clear();
        }
        all.insert(key, found);
        found
    }
}
