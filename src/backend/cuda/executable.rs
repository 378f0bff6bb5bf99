//! A compiled program, and how it is queued.

use std::sync::{Arc, Once};

use cudarc::driver::sys::CUstream;
use smallvec::SmallVec;

use super::command::Command;
use super::graph::{Graphs, is_capturing};
use super::queue::{DeviceBuffer, Queue};
use crate::backend::{Binding, Executable, Memory};
use crate::error::{Error, Result};
use crate::program::{Place, Program};
use crate::types::Scalar;

/// The address at which a device's memory starts.
#[inline]
pub(crate) fn address(memory: Memory<'_>) -> Result<u64> {
    let buffer = match memory {
        Memory::Device(buffer) => buffer.downcast_ref::<DeviceBuffer>(),
        Memory::Host(_) => None,
    };
    let foreign = || Error::DeviceMismatch { expected: "cuda".into(), actual: "another device".into() };
    buffer.map(|buffer| buffer.address).ok_or_else(foreign)
}

/// Whether a user is capturing the queue's stream in a graph. Nobody can capture the default stream.
#[inline]
pub(super) fn is_captured_by_user(queue: &Queue) -> bool {
    queue.is_borrowed() && !queue.stream().is_null() && is_capturing(queue)
}

pub(crate) struct Compiled {
    queue: Arc<Queue>,
    /// Before the commands, whose kernels they use.
    graphs: Graphs,
    commands: Vec<Command>,
    /// The bytes of an element of each argument.
    sizes: Vec<usize>,
    /// Where each temporary lies in a run's memory, which starts with the workspace.
    temporaries: Vec<usize>,
    bytes: usize,
    /// The bytes of a workspace that is larger than the program's, and so leased apart; else 0.
    own_workspace: usize,
    families: Vec<&'static str>,
    /// Completed once a user's graph holds the kernels. It may outlive every plan, so they then stay loaded for good.
    kept_loaded: Once,
}

impl Compiled {
    /// `commands` run all the groups of `program`, and use `workspace` bytes.
    pub fn new(
        queue: &Arc<Queue>,
        program: &Program,
        commands: Vec<Command>,
        workspace: usize,
        families: Vec<&'static str>,
    ) -> Compiled {
        let mut sizes = Vec::new();
        for access in program.groups.iter().flat_map(|group| &group.steps).flat_map(|step| step.accesses()) {
            if let Place::Argument(index) = access.place {
                sizes.resize(sizes.len().max(index + 1), 0);
                sizes[index] = access.dtype.size();
            }
        }
        let mut bytes = program.workspace();
        let own_workspace = if workspace > bytes { workspace } else { 0 };
        let start = |&arena: &usize| {
            let start = bytes.next_multiple_of(256);
            bytes = start.saturating_add(arena).min(isize::MAX as usize);
            start
        };
        let arenas: Vec<usize> = program.arenas.iter().map(start).collect();
        let temporaries =
            program.temporaries.iter().map(|part| arenas[part.arena].saturating_add(part.offset)).collect();
        let graphs = Graphs::new(commands.len(), program.seconds());
        let (queue, kept_loaded) = (queue.clone(), Once::new());
        Compiled { queue, graphs, commands, sizes, temporaries, bytes, own_workspace, families, kept_loaded }
    }

    /// The same, for commands that are not a program's steps: their arguments have elements of so many bytes.
    pub fn with_sizes(self, sizes: Vec<usize>) -> Compiled {
        Compiled { sizes, ..self }
    }

    fn keep_loaded(&self) {
        for command in &self.commands {
            if let Command::Kernel { function, .. } = command {
                std::mem::forget(Arc::clone(function));
            }
        }
    }
}

impl Executable for Compiled {
    fn scratch_bytes(&self) -> usize {
        self.bytes
    }

    fn families(&self) -> &[&'static str] {
        &self.families
    }

    fn footprint(&self) -> usize {
        let held = |command: &Command| match command {
            Command::Kernel { arguments, table, .. } => size_of_val(&arguments[..]) + size_of_val(&table[..]),
            Command::Library(matmul) => size_of_val(&**matmul),
        };
        size_of_val(self) + size_of_val(&self.commands[..]) + self.commands.iter().map(held).sum::<usize>()
    }

    unsafe fn run_in(&self, arguments: &[Binding<'_>], scalars: &[Scalar], scratch: Option<Binding<'_>>) -> Result<()> {
        let card = self.queue.card;
        let _entered = card.context.enter();
        if !self.kept_loaded.is_completed() && is_captured_by_user(&self.queue) {
            self.kept_loaded.call_once(|| self.keep_loaded());
        }
        let lease = self.queue.lease(if scratch.is_some() { 0 } else { self.bytes })?;
        let scratch = match scratch {
            Some(scratch) => address(scratch.memory)? + scratch.offset as u64,
            None => lease.address,
        };
        let own = self.queue.lease(self.own_workspace)?;
        let workspace = if self.own_workspace > 0 { own.address } else { scratch };
        // The origins of the arguments, and then the run's own memory.
        let mut origins = SmallVec::<[u64; 64]>::new();
        for (binding, size) in arguments.iter().zip(&self.sizes) {
            origins.push(address(binding.memory)? + (binding.offset * size) as u64);
        }
        origins.extend([scratch, workspace]);
        let address = |place: Place| match place {
            Place::Argument(index) => origins[index],
            Place::Temporary(index) | Place::Local(index) => scratch + self.temporaries[index] as u64,
            Place::Workspace(offset) => workspace + offset as u64,
        };
        let queue_all = |stream: CUstream| {
            // SAFETY: the caller vouches for the arguments, and the lease has the program's bytes.
            self.commands.iter().try_for_each(|command| unsafe { command.queue(card, address, scalars, stream) })
        };
        self.graphs.run(&self.queue, &origins, scalars, queue_all)
    }
}
