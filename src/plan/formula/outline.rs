//! A formula's phases, lowered but not compiled, under the choices for its computed subscripts that cost the least.

use std::sync::Arc;

use super::forms::{self, Candidate};
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::plan::compiled::{self, check_dtypes};
use crate::plan::roofline::Roofline;
use crate::program::formula::{Check, Choice, Choices, Draft, Phases};
use crate::spec::TensorDesc;
use crate::spec::formula::Bound;

/// Each of these is tried in turn, where the formula offers its first choice, and is kept if it is faster.
const TRIALS: [&[Choice]; 7] = [
    &[Choice::ChannelsLast],
    &[Choice::PadsInLoads],
    &[Choice::MovesWork],
    &[Choice::GroupsRows, Choice::PicksInProducts],
    &[Choice::GroupsRows],
    &[Choice::PicksInProducts],
    &[Choice::RepeatsGathers],
];

/// A tensor that one phase leaves to others.
pub(super) struct Stored {
    pub bytes: usize,
    /// The phase that writes it, and the last that needs it.
    pub life: [usize; 2],
}

/// The bytes of the stored tensors that exist during a phase.
pub(super) fn live_bytes(stored: &[Stored], phase: usize) -> usize {
    let live = stored.iter().filter(|stored| (stored.life[0]..=stored.life[1]).contains(&phase));
    live.fold(0, |sum, stored| sum.saturating_add(stored.bytes))
}

pub(super) struct Outline {
    pub results: Vec<TensorDesc>,
    pub checks: Vec<Check>,
    pub drafts: Phases,
    pub stored: Vec<Stored>,
    /// Each phase, with the bytes that the stored tensors leave it.
    pub forms: Vec<(Candidate, usize)>,
}

impl Outline {
    /// The fastest outline within `limit` bytes.
    pub fn choose(bound: &Bound<'_>, limit: usize, backend: &Arc<dyn Backend>) -> Result<Outline> {
        let mut choices = Choices::new(backend.capabilities().is_host, backend.spare_windows());
        let mut best = Outline::new(bound, &mut choices, limit, backend);
        for trial in TRIALS {
            if !choices.offers(trial[0]) {
                continue;
            }
            let mut own = choices.with(trial);
            best = match (best, Outline::new(bound, &mut own, limit, backend)) {
                (Ok(best), Ok(other)) if best.seconds() <= other.seconds() => Ok(best),
                (_, Ok(other)) => {
                    choices = own;
                    Ok(other)
                }
                (Err(Error::MemoryLimit { needed, .. }), Err(Error::MemoryLimit { needed: other, .. })) => {
                    Err(Error::MemoryLimit { limit, needed: needed.min(other) })
                }
                (best, Err(_)) => best,
            };
        }
        best
    }

    /// Notes in `choices` which others the formula offers.
    fn new(bound: &Bound<'_>, choices: &mut Choices, limit: usize, backend: &Arc<dyn Backend>) -> Result<Outline> {
        let mut draft = Draft::new(bound, *choices)?;
        let results = draft.result_descs();
        check_dtypes(backend.as_ref(), results.iter().map(TensorDesc::dtype))?;
        draft.order_products(&|dtype| {
            check_dtypes(backend.as_ref(), [dtype].into_iter())?;
            Ok(Roofline::of_dtype(dtype, bound.precision, backend)?.objective())
        })?;
        draft.move_work();
        let (checks, drafts) = (draft.checks.clone(), draft.into_phases()?);
        *choices = drafts.choices();
        let stored: Vec<Stored> =
            drafts.stored.iter().zip(drafts.lives()).map(|(&bytes, life)| Stored { bytes, life }).collect();
        let form = |phase: usize| {
            let live = live_bytes(&stored, phase);
            let missed = |needed: usize| Err(Error::MemoryLimit { limit, needed: needed.saturating_add(live) });
            match forms::choose(&drafts.draft(phase), limit.saturating_sub(live), backend) {
                Err(Error::MemoryLimit { needed, .. }) => missed(needed),
                Ok(_) if live > limit => missed(0),
                form => form.map(|form| (form, limit - live)),
            }
        };
        let forms = compiled::all((0..drafts.count()).map(form))?;
        Ok(Outline { results, checks, drafts, stored, forms })
    }

    pub fn seconds(&self) -> f64 {
        self.forms.iter().map(|(form, _)| compiled::seconds(&form.passes)).sum()
    }
}
