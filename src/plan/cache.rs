//! A bounded cache of plans, so that repeated calls parse and plan once.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::{FxHashMap, FxHasher};

use super::Compiled;
use crate::error::Result;
use crate::spec::TensorDesc;

/// What a generation may hold, counted in operands and results, so that a few huge networks fill it too.
const GENERATION: usize = 4096;

struct Entry {
    expression: String,
    /// Whether the caller gave the output's layout.
    into: bool,
    plan: Arc<Compiled>,
}

/// Two generations. A hit moves a plan to the young one, and when that is full the old one is dropped.
#[derive(Default)]
struct Generations {
    young: FxHashMap<u64, Entry>,
    old: FxHashMap<u64, Entry>,
    weight: usize,
}

/// One device's plans, by expression and descriptors.
#[derive(Default)]
pub(crate) struct Cache(Mutex<Generations>);

impl Cache {
    /// The plan for this call, made by `make` if the cache lacks it. Planning does not block other threads.
    #[inline]
    pub fn get<'a>(
        &self,
        expression: &str,
        inputs: impl ExactSizeIterator<Item = &'a TensorDesc> + Clone,
        output: Option<&'a TensorDesc>,
        make: impl FnOnce() -> Result<Compiled>,
    ) -> Result<Arc<Compiled>> {
        let mut hasher = FxHasher::default();
        expression.hash(&mut hasher);
        for desc in inputs.clone().chain(output) {
            hasher.write_usize(desc.dtype() as usize * 2 + usize::from(desc.is_conjugated()));
            desc.layout().axes().for_each(|axis| axis.hash(&mut hasher));
        }
        let key = hasher.finish();
        let fits = |entry: &Entry| {
            let spec = &entry.plan.spec;
            (entry.expression.as_str(), entry.into, spec.inputs.len()) == (expression, output.is_some(), inputs.len())
                && inputs.clone().zip(&spec.inputs).all(|(desc, factor)| desc.matches(&factor.desc))
                && output.is_none_or(|desc| desc.matches(&spec.output.desc))
        };
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let revived = {
            let mut cache = lock();
            if let Some(entry) = cache.young.get(&key).filter(|entry| fits(entry)) {
                return Ok(Arc::clone(&entry.plan));
            }
            cache.old.remove(&key).filter(fits)
        };
        let entry = match revived {
            Some(entry) => entry,
            None => Entry { expression: expression.to_owned(), into: output.is_some(), plan: Arc::new(make()?) },
        };
        let plan = Arc::clone(&entry.plan);
        let mut cache = lock();
        if cache.weight >= GENERATION {
            (cache.old, cache.weight) = (std::mem::take(&mut cache.young), 0);
        }
        cache.weight += inputs.len() + 1;
        cache.young.insert(key, entry);
        Ok(plan)
    }
}
