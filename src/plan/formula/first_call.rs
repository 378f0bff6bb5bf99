//! Which plans of a formula wait for their specialised kernels, though nobody asked them to.
//!
//! The generic kernels of a formula's own functions are not prebuilt, so its first call waits for a compiler in any case.
//! It may as well get the fast kernels. Later shapes start on generic ones, as a contraction's do.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use rustc_hash::FxBuildHasher;

use crate::backend::Backend;
use crate::cache::Cache;
use crate::spec::formula::Bound;

/// A run that is modelled to take less than about ten launches gains little by specialised kernels.
const HEAVY_SECONDS: f64 = 40e-6;
/// So many formulas are remembered. One that is forgotten waits once more.
const REMEMBERED: usize = 4096;

/// Whether this is the first plan that takes long, of all for the same formula, dtypes and device.
pub(super) fn is_first_heavy(bound: &Bound<'_>, seconds: f64, backend: &dyn Backend) -> bool {
    static SEEN: LazyLock<Cache<u64, ()>> = LazyLock::new(|| Cache::new(REMEMBERED));
    if seconds < HEAVY_SECONDS || backend.capabilities().is_host {
        return false;
    }
    let dtypes: Vec<_> = bound.tensors.iter().map(|(name, desc)| (name, desc.dtype())).collect();
    let kind = (&bound.syntax.text, &bound.results, bound.derivatives.len(), dtypes, &backend.capabilities().name);
    let key = FxBuildHasher.hash_one(kind);
    let is_first = SEEN.get(&key).is_none();
    SEEN.insert(key, (), 1);
    is_first
}
