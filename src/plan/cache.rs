//! One device's recent plans, so that a repeated call parses, checks and plans once.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

use super::generations::Generations;
use super::{Compiled, CompiledOperation, CompiledRows};
use crate::error::Result;
use crate::spec::{Description, RowOperation, TensorDesc};

/// What a plan of the toolkit weighs. A contraction weighs as many as its tensors, so a few huge networks fill the cache.
const TOOLKIT_WEIGHT: usize = 8;

/// The plans of contractions, by a hash of the call. A tag is the expression, and whether the caller gave the output.
#[derive(Default)]
pub(crate) struct Cache(Generations<u64, Compiled, (String, bool)>);

/// The plans of the toolkit's calls that take no plan.
#[derive(Default)]
pub(crate) struct Memos {
    pub operations: Generations<Description, CompiledOperation>,
    pub rows: Generations<RowOperation, CompiledRows>,
}

impl<K: Eq + Hash, V> Generations<K, V> {
    /// The plan for `key`, made by `make` if the cache lacks it.
    pub fn get(&self, key: K, make: impl FnOnce(&K) -> Result<V>) -> Result<Arc<V>> {
        self.get_or_make(key, TOOLKIT_WEIGHT, |(), _| true, |key| Ok(((), make(key)?)))
    }
}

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
        inputs.clone().chain(output).for_each(|desc| desc.summarise(&mut hasher));
        let fits = |(text, into): &(String, bool), Compiled { spec, .. }: &Compiled| {
            (text.as_str(), *into, spec.inputs.len()) == (expression, output.is_some(), inputs.len())
                && inputs.clone().zip(&spec.inputs).all(|(desc, factor)| desc.matches(&factor.desc))
                && output.is_none_or(|desc| desc.matches(&spec.output.desc))
        };
        let make = |_: &u64| Ok(((expression.to_owned(), output.is_some()), make()?));
        self.0.get_or_make(hasher.finish(), inputs.len() + 1, fits, make)
    }
}
