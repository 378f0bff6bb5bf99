//! From a program to its executable: on specialised kernels at once, or on generic ones first.

use std::hash::BuildHasher;
use std::sync::Arc;

use cudarc::driver::sys;
use rustc_hash::FxBuildHasher;

use super::command::prepare;
use super::executable::{Compiled, is_captured_by_user};
use super::generic::Generic;
use super::graph::is_capturing;
use super::operation::Operation;
use super::queue::Queue;
use super::quote::Quote;
use super::route::{Allowance, Route};
use super::tune;
use crate::backend::gpu::tiers::{self, Specializer, Tiered};
use crate::backend::{CompileOptions, Executable};
use crate::error::{Error, Result};
use crate::program::{Group, Program};

/// Unloading waits for the whole card, so it is put off until so many kernels have been retired.
const RETIRED_KERNELS: usize = 64;

/// The operations of one group.
struct Lowered {
    operations: Vec<Operation>,
    workspace: usize,
    family: &'static str,
}

/// A program, and how each of its groups is summed.
struct Quoted {
    queue: Arc<Queue>,
    program: Program,
    quotes: Vec<Quote>,
    /// The seconds that each group loses in a run on generic kernels; `None` if it never runs on those.
    losses: Vec<Option<f64>>,
}

fn declined() -> Error {
    Error::Compilation { kernel: "of a step".into(), log: "no kernel family can run it".into() }
}

impl Quoted {
    fn of_route(&self, route: Route) -> Option<Lowered> {
        let operations = self.queue.card.model.operations(&route)?;
        Some(Lowered { operations, workspace: route.estimate.workspace, family: route.estimate.family })
    }

    fn of_generic(quote: &Quote, Generic { operations, workspace, .. }: Generic) -> Lowered {
        Lowered { operations, workspace, family: quote.estimate.family }
    }

    /// A group's specialised kernels if `specializes`, else its generic ones; or the others, if there are none such.
    fn lower(&self, group: &Group, quote: &Quote, specializes: bool) -> Result<Lowered> {
        let model = &self.queue.card.model;
        let special = || self.of_route(model.route(group, quote)?);
        let generic = || model.generic(group, quote).map(|generic| Quoted::of_generic(quote, generic));
        if specializes { special().or_else(generic) } else { generic().or_else(special) }.ok_or_else(declined)
    }

    /// Compiles the kernels of all groups together.
    fn build(&self, lowered: Vec<Lowered>) -> Result<Compiled> {
        let (card, mut commands) = (self.queue.card, Vec::new());
        let mut workspace = lowered.iter().map(|group| group.workspace).max().unwrap_or(0);
        let mut families: Vec<_> = lowered.iter().map(|group| group.family).collect();
        for (number, prepared) in
            prepare(card, lowered.into_iter().map(|group| group.operations).collect()).into_iter().enumerate()
        {
            commands.extend(match prepared? {
                Some(commands) => commands,
                None => {
                    // The library refuses this product, as it does in every tier.
                    let (group, allowance) = (
                        &self.program.groups[number],
                        Allowance { workspace: self.program.workspace(), library: false },
                    );
                    let other = self.lower(group, &card.model.quote(group, allowance).ok_or_else(declined)?, true)?;
                    (workspace, families[number]) = (workspace.max(other.workspace), other.family);
                    prepare(card, vec![other.operations]).remove(0)?.ok_or_else(declined)?
                }
            });
        }
        Ok(Compiled::new(&self.queue, &self.program, commands, workspace, families))
    }

    /// The key of a note on disk that this program's kernels are there too. A false one only costs a compilation.
    fn note(&self) -> String {
        let (program, context) = (FxBuildHasher.hash_one(&self.program.groups), &self.queue.card.context);
        let profile = context.hardware.weights.profile.digest();
        format!("specialised {program:016x}, profile {profile:016x}, {}, driver {}", context.product, context.version)
    }
}

impl Specializer for Quoted {
    fn specialize(&self, tolerated: f64) -> Result<Box<dyn Executable>> {
        // In any other mode the driver could end a capture that some thread has begun.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver is loaded, and this only swaps a mode of this thread.
        let mut swap_mode = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        swap_mode();
        let groups = self.program.groups.iter().zip(&self.quotes).zip(&self.losses);
        let lowered =
            groups.map(|((group, quote), loss)| self.lower(group, quote, loss.is_none_or(|loss| loss > tolerated)));
        let compiled = lowered.collect::<Result<_>>().and_then(|lowered| self.build(lowered));
        swap_mode();
        let compiled = compiled?;
        if let Some(disk) = self.queue.card.kernels.disk.as_ref().filter(|_| tolerated == 0.0) {
            disk.write(&self.note(), &[]);
        }
        Ok(Box::new(compiled))
    }

    fn is_recorded(&self) -> bool {
        is_captured_by_user(&self.queue)
    }

    fn is_stored(&self) -> bool {
        self.queue.card.kernels.disk.as_ref().is_some_and(|disk| disk.has(&self.note()))
    }

    fn footprint(&self) -> usize {
        self.program.footprint() + size_of_val(&self.quotes[..])
    }
}

pub(super) fn compile(queue: &Arc<Queue>, program: &Program, options: CompileOptions) -> Result<Box<dyn Executable>> {
    let card = queue.card;
    card.context.unload_retired(RETIRED_KERNELS, || !is_capturing(queue));
    let quotes =
        program.groups.iter().zip(&program.estimates).map(|(group, estimate)| card.quote(group, estimate.workspace));
    let quotes = quotes.collect::<Option<_>>().ok_or_else(declined)?;
    let mut source = Quoted { queue: Arc::clone(queue), program: program.clone(), quotes, losses: Vec::new() };
    let room = tiers::room(program, options);
    let mut lowered = Vec::new();
    for (group, quote) in program.groups.iter().zip(&source.quotes) {
        let tuned = options.tune.then(|| source.of_route(tune::fastest(card, group, program.workspace())?)).flatten();
        let generic =
            room.and_then(|room| card.model.generic(group, quote).filter(|generic| generic.workspace <= room));
        let own_loss = generic.as_ref().and_then(|generic| tiers::loss(generic.seconds, quote.estimate.seconds));
        source.losses.push(own_loss);
        lowered.push(match (tuned, generic.filter(|_| own_loss.is_some())) {
            (Some(tuned), _) => tuned,
            (None, Some(generic)) => Quoted::of_generic(quote, generic),
            (None, None) => source.lower(group, quote, true)?,
        });
    }
    let first = Box::new(source.build(lowered)?);
    let losses: Vec<f64> = source.losses.iter().flatten().copied().collect();
    Ok(if losses.iter().any(|&loss| loss > 0.0) {
        Box::new(Tiered::new(first, Box::new(source), losses))
    } else {
        first
    })
}
