//! Among good orders and layouts, the one with the lowest modelled time on the device that fits the memory limit.

use std::sync::Arc;

use super::Options;
use super::body::Body;
use super::fit::Fitter;
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::order::{self, Cap, Network, Objective, Tree};
use crate::program::natural_layouts;
use crate::spec::{Contraction, TensorDesc};
use crate::syntax;
use crate::types::DType;

/// Up to this many operands, several orders are priced on the device. Beyond, the planner models the device itself.
const PRICED: usize = 14;

pub(crate) fn network(spec: &Contraction) -> Network {
    Network {
        inputs: spec.inputs.iter().map(|factor| factor.walk().0).collect(),
        output: spec.output.walk().0,
        extents: spec.extents.iter().map(|&extent| extent.max(1)).collect(),
        groups: spec.groups.clone(),
    }
}

/// How many multiply-adds the device does in the time that it writes and reads an element, by its own cost model.
fn traffic(dtype: DType, backend: &Arc<dyn Backend>) -> Result<f64> {
    const EXTENT: usize = 4096;
    let seconds = |expression: &str, operands: usize| {
        let descs = vec![TensorDesc::new(&[EXTENT; 2], dtype)?; operands];
        let spec = Contraction::new(&syntax::parse(expression)?, &descs, false)?;
        let tree = Tree { pairs: vec![[0, 1]; operands - 1], sliced: Vec::new() };
        Body::new(&spec, &tree, false, backend).map(|body| body.seconds())
    };
    let ratio = EXTENT as f64 * seconds("ij->ji", 1)? / seconds("ij,jk->ik", 2)?;
    Ok(if ratio.is_finite() { ratio.clamp(1.0, 1024.0) } else { 1.0 })
}

/// The objective that the options ask for; the time on this device unless they say otherwise.
pub(super) fn objective(spec: &Contraction, options: &Options, backend: &Arc<dyn Backend>) -> Result<Objective> {
    match options.objective {
        Some(Objective::Time { .. }) | None => Ok(Objective::Time { traffic: traffic(spec.intermediate, backend)? }),
        Some(other) => Ok(other),
    }
}

/// The order, its slicing and its lowered stages, within `limit` bytes.
pub(super) fn order(
    spec: &Contraction,
    options: &Options,
    limit: usize,
    backend: &Arc<dyn Backend>,
) -> Result<(Tree, Body)> {
    let network = network(spec);
    let objective = || objective(spec, options, backend);
    let by_price = spec.inputs.len() <= PRICED && options.objective.is_none() && options.max_elements.is_none();
    let trees = match &options.given {
        Some(given) => vec![given.tree(&network, options.cap())?],
        None if by_price => order::candidates(&network),
        None => vec![order::best(&network, objective()?, options.cap(), None)],
    };
    let fitter = Fitter { spec, network: &network, options, limit, backend };
    let mut priced = fitter.price_all(trees)?;
    priced.sort_by(|a, b| seconds(a.1.as_ref()).total_cmp(&seconds(b.1.as_ref())));
    let fits = fitter.accepts(priced[0].1.as_ref());

    let free = options.given.is_none() && spec.inputs.len() > 2 && !spec.is_empty();
    let search = options.search.filter(|_| free && !(fits && by_price));
    let mut contenders = Vec::new();
    if search.is_some() || (free && !fits) {
        // A step's largest operand and its result are alive together.
        let elements = (limit / 2 / spec.intermediate.size()).max(1) as f64;
        let tight = priced[0].1.as_ref().is_none_or(|body| body.peak() > limit);
        let cap = options.cap().or(tight.then_some(Cap { elements, whole: false, spares_result: true }));
        let tree = order::best(&network, objective()?, cap, search);
        contenders.extend(fitter.shrink(fitter.price(tree)?, Some(objective()?))?.ok());
    }
    let mut needed = usize::MAX;
    for (place, (tree, body)) in priced.into_iter().enumerate() {
        if fitter.accepts(body.as_ref()) {
            contenders.extend(body.map(|body| (tree, body)));
            break;
        }
        needed = needed.min(body.as_ref().filter(|_| options.min_slices <= 1).map_or(usize::MAX, Body::peak));
        // This way does not depend on the limit until it stops, so the least that it needs can be promised.
        if place == 0 && (by_price || contenders.is_empty()) {
            let reorder = (free && !by_price).then(objective).transpose()?;
            match fitter.shrink((tree, body), reorder)? {
                Ok(fitted) => contenders.push(fitted),
                Err(least) => needed = needed.min(least),
            }
        }
    }
    let time = options.objective.is_none_or(|objective| matches!(objective, Objective::Time { .. }));
    let key = |body: &Body| if time { body.seconds() } else { 0.0 };
    contenders.into_iter().min_by(|a, b| key(&a.1).total_cmp(&key(&b.1))).ok_or(Error::MemoryLimit { limit, needed })
}

fn seconds(body: Option<&Body>) -> f64 {
    body.map_or(f64::INFINITY, Body::seconds)
}

/// Gives the result the dense layout that the last step writes fastest.
pub(super) fn result_layout(
    spec: &mut Contraction,
    tree: &Tree,
    body: &mut Body,
    limit: usize,
    backend: &Arc<dyn Backend>,
) -> Result<()> {
    let Body::Whole(stage) = &*body else { return Ok(()) };
    let graph = stage.graph();
    for layout in graph.nodes.last().map(|node| natural_layouts(graph, node)).unwrap_or_default() {
        let output = &spec.output;
        let mut axes: Vec<usize> = (0..output.modes.len()).collect();
        axes.sort_by_key(|&axis| layout.iter().position(|&mode| mode == output.modes[axis]));
        let mut trial = spec.clone();
        trial.output.desc = TensorDesc::dense(output.desc.shape(), axes.into_iter().rev(), output.desc.dtype())?;
        let lowered = Body::new(&trial, tree, false, backend)?;
        if lowered.seconds() < body.seconds() && lowered.peak() <= limit {
            (*spec, *body) = (trial, lowered);
        }
    }
    Ok(())
}
