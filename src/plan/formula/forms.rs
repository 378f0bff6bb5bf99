//! One phase of a formula, lowered in the fastest of a few forms that keeps the memory limit.

use std::sync::Arc;

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::plan::pass::Pass;
use crate::plan::{blocks, compiled, cuts};
use crate::program::Graph;
use crate::program::formula::{Draft, Finished, Numbers, Policy, Source};

/// The values of [`Policy::holds`] that are tried where a formula does not fit whole.
const HOLDS: [usize; 2] = [8, 512];
/// So many families of sweeps are left out in turn. Each trial lowers the whole phase.
const MOST_TRIALS: usize = 8;
/// A form that takes this many bytes must be faster than one that takes none by this share. That is about what making the
/// scores of attention again adds to its gradients.
const MUCH_MEMORY: f64 = 128e6;
const MOST_SURCHARGE: f64 = 0.6;

/// One form of a phase, lowered.
pub(super) struct Candidate {
    pub passes: Vec<Pass>,
    /// By argument of the graph, unless no step uses it.
    pub sources: Vec<Option<Source>>,
}

/// The bytes of the arguments that are the phase's own.
pub(super) fn own_bytes(sources: &[Option<Source>]) -> usize {
    let bytes = |source: &Source| match *source {
        Source::Given | Source::Moved { .. } | Source::Stored(_) => 0,
        Source::Positions { dtype, count } => count.saturating_mul(dtype.size()),
        Source::Held { bytes } => bytes,
    };
    sources.iter().flatten().map(bytes).fold(0, usize::saturating_add)
}

/// `graph` within `limit` bytes: whole, in slices, or in blocks that stay in the cache.
fn passes(graph: Graph, limit: usize, backend: &Arc<dyn Backend>) -> Result<Vec<Pass>> {
    let blocked = blocks::fastest(&graph, limit, backend)?;
    let plain = compiled::passes(graph, limit, backend);
    blocked.into_iter().fold(plain, |plain, blocked| compiled::faster(plain, Ok(vec![blocked])))
}

/// Graphs that run one after another on the same arguments, within `limit` bytes.
fn lower(graphs: Vec<Graph>, all: &[Source], limit: usize, backend: &Arc<dyn Backend>) -> Result<Candidate> {
    let mut sources = vec![None; all.len()];
    for argument in graphs.iter().flat_map(|graph| &graph.values).flat_map(|value| &value.argument) {
        let mut index = argument.index;
        while let Source::Moved { of, .. } = *sources[index].insert(all[index]) {
            index = of;
        }
    }
    let own = own_bytes(&sources);
    let missed = |needed: usize| Err(Error::MemoryLimit { limit, needed: needed.saturating_add(own) });
    let each = graphs.into_iter().map(|graph| passes(graph, limit.saturating_sub(own), backend));
    match each.collect::<Result<Vec<_>>>() {
        Err(Error::MemoryLimit { needed, .. }) => missed(needed),
        Ok(_) if own > limit => missed(0),
        passes => passes.map(|passes| Candidate { passes: passes.into_iter().flatten().collect(), sources }),
    }
}

/// A finished formula within `limit` bytes, in bands that skip its masked work if that is faster.
fn lower_form(mut form: Finished, numbers: &Numbers, limit: usize, backend: &Arc<dyn Backend>) -> Result<Candidate> {
    let bands = form.bands(numbers, cuts::can_slice);
    let banded = (!bands.is_empty()).then(|| lower(bands, &form.sources, limit, backend).ok()).flatten();
    let whole = lower(vec![form.graph], &form.sources, limit, backend);
    banded.into_iter().map(Ok).fold(whole, faster)
}

fn faster(first: Result<Candidate>, second: Result<Candidate>) -> Result<Candidate> {
    compiled::faster_by(first, second, |candidate| compiled::seconds(&candidate.passes))
}

/// The fastest form within `limit` bytes: with all the sweeps that it could have, with none, or without some families.
pub(super) fn choose(draft: &Draft, limit: usize, backend: &Arc<dyn Backend>) -> Result<Candidate> {
    let mut draft = draft.clone();
    let families = draft.find_sweeps(backend.stores_sweeps());
    let with = |adopted: &[bool]| {
        let mut draft = draft.clone();
        draft.adopt(families.iter().zip(adopted).filter(|it| *it.1).map(|it| it.0));
        // A device may decline a sweep, and that form is then out of the running.
        fastest(&draft, limit, backend).map_err(|error| match error {
            Error::Descriptor { .. } => Error::MemoryLimit { limit, needed: usize::MAX },
            other => other,
        })
    };
    if families.is_empty() {
        return fastest(&draft, limit, backend);
    }
    let mut adopted = vec![true; families.len()];
    let mut best = with(&adopted);
    for family in (0..families.len().min(MOST_TRIALS)).filter(|_| families.len() > 1) {
        adopted[family] = false;
        let trial = with(&adopted);
        adopted[family] = best.as_ref().is_ok_and(|best| trial.as_ref().map_or(f64::INFINITY, burden) >= burden(best));
        best = compiled::faster_by(best, trial, burden);
    }
    compiled::faster_by(best, fastest(&draft, limit, backend), burden)
}

/// The modelled time of a form, and more if it takes much memory. Prices leave out what it costs to get that memory, and
/// what the rest of the program could do with it.
fn burden(form: &Candidate) -> f64 {
    let peak = form.passes.iter().map(Pass::peak).max().unwrap_or(0);
    compiled::seconds(&form.passes) * (1.0 + MOST_SURCHARGE * (peak as f64 / MUCH_MEMORY).min(1.0))
}

/// The fastest form of a draft's own nodes. Forms that hold values are tried if the usual one must be sliced, and those
/// that make values again if nothing else fits.
fn fastest(draft: &Draft, limit: usize, backend: &Arc<dyn Backend>) -> Result<Candidate> {
    let usual = Policy {
        is_host: backend.capabilities().is_host,
        most_reads: backend.most_reads(),
        prologues: true,
        holds: None,
        remakes: false,
    };
    let holding = HOLDS.map(|ratio| Policy { holds: Some(ratio), ..usual });
    let remaking = [usual, holding[0]].map(|policy| Policy { remakes: true, ..policy });
    let (mut best, mut tried) = (Err::<Candidate, _>(Error::MemoryLimit { limit, needed: usize::MAX }), Vec::new());
    for policy in [usual].into_iter().chain(holding).chain(remaking) {
        match &best {
            Ok(best) if policy.remakes || best.passes.iter().all(|pass| pass.slices() == 1 || pass.cores() > 1) => {
                break;
            }
            Ok(_) | Err(Error::MemoryLimit { .. }) => {}
            Err(_) => break,
        }
        let with = draft.clone().finish(policy);
        // A policy that holds no more values and makes no more again leads to the same graph.
        let form = (with.sources.len(), with.graph.nodes.len());
        if !tried.contains(&form) {
            tried.push(form);
            let without = with.has_prologues.then(|| draft.clone().finish(Policy { prologues: false, ..policy }));
            best = [with]
                .into_iter()
                .chain(without)
                .fold(best, |best, form| faster(best, lower_form(form, &draft.numbers, limit, backend)));
        }
    }
    best
}
