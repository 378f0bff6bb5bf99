//! Plans, kept for each set of operands' shapes and strides.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Result, Tensor};
use einfold::{Einsum, GradientPlan, Plan, TensorDesc};

use crate::error::{wrapped, wrapped_in};
use crate::storage;

/// The plans in one generation. A model of fixed shapes has far fewer.
const GENERATION: usize = 512;

/// No lock here guards a state that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A plan, and its gradients for each set of operands that has wanted them.
pub(crate) struct Planned {
    pub plan: Plan,
    gradients: Mutex<HashMap<Vec<usize>, GradientPlan>>,
    einsum: Einsum,
    /// For second derivatives, whose operands have other strides.
    others: Plans,
}

impl Planned {
    fn new(einsum: Einsum, descs: &[TensorDesc], device: &einfold::Device) -> Result<Planned> {
        let plan = einsum.plan(descs, device).map_err(|error| {
            let operands: Vec<String> = descs.iter().map(TensorDesc::to_string).collect();
            wrapped_in(&format!("einsum {einsum} of {}", operands.join(", ")), error)
        })?;
        Ok(Planned { plan, gradients: Mutex::default(), einsum, others: Plans::default() })
    }

    /// The same expression's plan for other operands.
    pub fn for_others(&self, operands: &[&Tensor]) -> Result<Arc<Planned>> {
        self.others.get("", operands, || Ok(self.einsum.clone()))
    }

    pub fn gradient(&self, operands: &[usize]) -> Result<GradientPlan> {
        let mut known = lock(&self.gradients);
        if let Some(gradient) = known.get(operands) {
            return Ok(gradient.clone());
        }
        let gradient = self
            .plan
            .gradient(operands)
            .map_err(|error| wrapped_in(&format!("the gradient of einsum {}", self.einsum), error))?;
        known.insert(operands.to_vec(), gradient.clone());
        Ok(gradient)
    }
}

type Generation = HashMap<(String, einfold::Device, Vec<TensorDesc>), Arc<Planned>>;

/// A cache of two generations. When the newer is full it becomes the older, and what was not used since is dropped.
#[derive(Default)]
pub(crate) struct Plans(Mutex<[Generation; 2]>);

impl Plans {
    /// The plan for `operands` of the expression that is known here as `name`.
    pub fn get(
        &self,
        name: &str,
        operands: &[&Tensor],
        einsum: impl FnOnce() -> einfold::Result<Einsum>,
    ) -> Result<Arc<Planned>> {
        let descs = operands.iter().map(|operand| storage::desc(operand)).collect::<Result<Vec<_>>>()?;
        let key = (name.to_owned(), storage::device(operands)?, descs);
        let older = {
            let [newer, older] = &mut *lock(&self.0);
            if let Some(planned) = newer.get(&key) {
                return Ok(Arc::clone(planned));
            }
            older.remove(&key)
        };
        // Planning may take long, and holds no lock.
        let planned = match older {
            Some(planned) => planned,
            None => Arc::new(Planned::new(einsum().map_err(wrapped)?, &key.2, &key.1)?),
        };
        let [newer, older] = &mut *lock(&self.0);
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(key, Arc::clone(&planned));
        Ok(planned)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;

    #[test]
    fn a_plan_in_use_stays_and_the_others_go() {
        let plans = Plans::default();
        let get = |length: usize| {
            let x = Tensor::zeros(length, DType::F32, &Device::Cpu).unwrap();
            plans.get("i", &[&x], || Einsum::parse("i")).unwrap()
        };
        let (used, unused) = (get(1), get(2));
        for length in 3..3 + 2 * GENERATION {
            get(length);
            assert!(Arc::ptr_eq(&get(1), &used));
        }
        assert_eq!(Arc::strong_count(&unused), 1);
    }
}
