//! Tables of offsets that the variants of a block share.
//!
//! A block at the edge of a tensor mostly has the strides of a full one, so its table is the start of that one's.

use std::ops::Deref;
use std::sync::Arc;

/// The first `len` entries of a shared list.
#[derive(Clone)]
pub(super) struct Table<T> {
    entries: Arc<[T]>,
    len: usize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table { entries: Arc::default(), len: 0 }
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: neither a pool nor `refill` gives a table more entries than its list has.
        unsafe { self.entries.get_unchecked(..self.len) }
    }
}

impl<T> Table<T> {
    /// This table's share of the bytes of its list.
    pub fn footprint(&self) -> usize {
        size_of_val(&*self.entries) / Arc::strong_count(&self.entries)
    }
}

impl<T: Copy + Default> Table<T> {
    /// Replaces the entries, in the same memory if that is large enough and no other table shares it.
    pub fn refill(&mut self, entries: impl ExactSizeIterator<Item = T>) {
        self.len = entries.len();
        if self.entries.len() < self.len {
            self.entries = std::iter::repeat_n(T::default(), 2 * self.len).collect();
        }
        Arc::make_mut(&mut self.entries).iter_mut().zip(entries).for_each(|(slot, entry)| *slot = entry);
    }
}

/// The lists that were made so far for one kernel.
pub(super) struct Pool<T>(Vec<Arc<[T]>>);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Pool(Vec::new())
    }
}

impl<T: Copy + PartialEq> Pool<T> {
    /// A table with these entries.
    pub fn table(&mut self, entries: &[T]) -> Table<T> {
        if entries.is_empty() {
            return Table::default();
        }
        let list = self.0.iter().find(|list| list.starts_with(entries)).cloned().unwrap_or_else(|| {
            self.0.push(entries.into());
            Arc::clone(&self.0[self.0.len() - 1])
        });
        Table { entries: list, len: entries.len() }
    }
}
