//! A program as a list of dispatches, and the run that binds and submits them.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use wgpu::BufferUsages;

use super::context::Context;
use super::cut::{Cut, Window};
use super::memory::{self, DeviceBuffer};
use super::pipeline::Pipeline;
use crate::backend::gpu::lock;
use crate::backend::gpu::print::wgsl;
use crate::backend::gpu::{Launch, Limits, Parameter, Recipe};
use crate::backend::{Binding, Executable};
use crate::error::{Error, Result};
use crate::program::{Group, Place, Program, Temporary};
use crate::types::Scalar;

/// The most dispatches in a program, past which their list alone would fill the host's memory.
const MOST_DISPATCHES: usize = 1 << 21;

/// The most dispatches in a submission, so that the device starts while the rest are encoded.
const SUBMISSION: usize = 256;

/// About what wgpu and the driver keep on the host for one buffer, from the resident memory of many plans on Mesa.
const BUFFER_OBJECT_BYTES: usize = 3000;

pub(super) struct Dispatches {
    context: Arc<Context>,
    dispatches: Vec<Dispatch>,
    /// The bytes of the arenas, then of the partial results, and then of the regions of workspace.
    scratch: Vec<usize>,
    /// The last run's uniform words and their buffer. It is never written again, so any run may share it.
    uniforms: Mutex<Option<(Vec<u32>, wgpu::Buffer)>>,
    /// That of each group's first piece.
    families: Vec<&'static str>,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    blocks: usize,
    slots: SmallVec<[Slot; 4]>,
    /// Each with its number of words.
    parameters: Vec<(Parameter, usize)>,
    /// The word of the uniform buffer at which the table starts, and the table.
    table_start: usize,
    table: Vec<u32>,
    seconds: f64,
    /// What those seconds count against a watchdog.
    caution: f64,
}

/// One of a kernel's buffers.
struct Slot {
    home: Home,
    /// In elements from the tensor's origin.
    origin: isize,
    /// How many elements before the origin must be bound.
    before: usize,
    element: usize,
    written: bool,
}

#[derive(Clone, Copy)]
enum Home {
    Argument(usize),
    Scratch(usize),
}

/// `pick` gives the launches of each distinct piece.
pub(super) fn compile(
    context: &Arc<Context>,
    program: &Program,
    pick: &dyn Fn(&Group) -> Option<Recipe>,
) -> Result<Dispatches> {
    let refuse = |log: &str| Error::Compilation { kernel: "for a step".into(), log: log.into() };
    let (arenas, mut dispatches, mut families) = (program.arenas.len(), Vec::new(), Vec::new());
    let mut scratch = [&program.arenas[..], &[0]].concat();
    let mut built: FxHashMap<Group, (Recipe, Vec<Arc<Pipeline>>)> = FxHashMap::default();
    for (number, group) in program.groups.iter().enumerate() {
        // No buffer could hold such an output, and listing its pieces would take minutes.
        let written = group.steps.last().map_or(0, |step| step.outputs().saturating_mul(step.output.dtype.size()));
        if written as u64 > context.largest_buffer {
            return Err(context.out_of_memory(written, context.largest_buffer as usize));
        }
        let cut = Cut::new(group, &context.limits, &context.bounds).ok_or_else(|| refuse("it fits no binding"))?;
        scratch[arenas] = scratch[arenas].max(cut.partial_bytes());
        for piece in cut.pieces() {
            if !built.contains_key(&piece.group) {
                let recipe = pick(&piece.group).ok_or_else(|| refuse("no family runs it"))?;
                let pipelines = recipe.launches.iter().map(|launch| context.pipeline(&launch.kernel));
                let pipelines = pipelines.collect::<Result<_>>()?;
                built.insert(piece.group.clone(), (recipe, pipelines));
            }
            let (recipe, pipelines) = &built[&piece.group];
            families.resize(number + 1, recipe.family);
            if dispatches.len() > MOST_DISPATCHES || recipe.regions.iter().any(|&bytes| bytes > context.bounds.binding)
            {
                return Err(refuse("it is too large for the device's bindings"));
            }
            scratch.resize(scratch.len().max(arenas + 1 + recipe.regions.len()), 0);
            for (most, &bytes) in scratch[arenas + 1..].iter_mut().zip(&recipe.regions) {
                *most = bytes.max(*most);
            }
            let locate = |place: Place| match place {
                Place::Argument(number) => {
                    let Window { place, origin, before } = piece.windows[number];
                    let home = match place {
                        Place::Workspace(_) => Home::Scratch(arenas),
                        Place::Temporary(temporary) => Home::Scratch(program.temporaries[temporary].arena),
                        Place::Argument(argument) | Place::Local(argument) => Home::Argument(argument),
                    };
                    (home, origin, before)
                }
                Place::Workspace(offset) => (Home::Scratch(arenas + 1 + recipe.region(offset)), 0, 0),
                _ => unreachable!("a piece names {place:?}, but has only arguments"),
            };
            for (launch, pipeline) in recipe.launches.iter().zip(pipelines) {
                dispatches.push(Dispatch::new(
                    launch,
                    pipeline,
                    recipe.seconds / pipelines.len() as f64,
                    &context.limits,
                    locate,
                ));
            }
        }
    }
    Ok(Dispatches { context: Arc::clone(context), dispatches, scratch, uniforms: Mutex::default(), families })
}

/// The dispatches of launches, each with its modelled time, that bind whole arguments and temporaries.
pub(super) fn of_launches(
    context: &Arc<Context>,
    launches: &[(Launch, f64)],
    temporaries: &[Temporary],
    scratch: Vec<usize>,
) -> Result<Dispatches> {
    let locate = |place: Place| match place {
        Place::Argument(number) => (Home::Argument(number), 0, 0),
        Place::Temporary(number) => (Home::Scratch(temporaries[number].arena), 0, 0),
        _ => unreachable!("a launch names {place:?}"),
    };
    let dispatch = |(launch, seconds): &(Launch, f64)| {
        Ok(Dispatch::new(launch, &context.pipeline(&launch.kernel)?, *seconds, &context.limits, locate))
    };
    let dispatches = launches.iter().map(dispatch).collect::<Result<_>>()?;
    Ok(Dispatches {
        context: Arc::clone(context),
        dispatches,
        scratch,
        uniforms: Mutex::default(),
        families: Vec::new(),
    })
}

impl Dispatch {
    fn new(
        launch: &Launch,
        pipeline: &Arc<Pipeline>,
        seconds: f64,
        limits: &Limits,
        locate: impl Fn(Place) -> (Home, isize, usize),
    ) -> Dispatch {
        let kernel = &launch.kernel;
        let slots = launch.buffers.iter().zip(&kernel.buffers).map(|(&place, buffer)| {
            let (home, origin, before) = locate(place);
            Slot { home, origin, before, element: buffer.dtype.size(), written: buffer.written }
        });
        let parameters = launch.parameters.iter().copied().zip(kernel.parameters.iter().map(|ty| ty.size() / 4));
        Dispatch {
            pipeline: Arc::clone(pipeline),
            blocks: launch.blocks,
            slots: slots.collect(),
            parameters: parameters.collect(),
            table_start: wgsl::table_start(kernel),
            table: launch.table.iter().map(|&entry| entry as u32).collect(),
            seconds,
            caution: kernel.buffers.iter().map(|buffer| limits.caution(buffer.dtype)).fold(1.0, f64::max),
        }
    }
}

/// A dispatch with the buffers of one run.
struct Bound<'a> {
    dispatch: &'a Dispatch,
    /// In bytes.
    uniform_offset: u64,
    windows: SmallVec<[wgpu::BufferBinding<'a>; 4]>,
}

impl Executable for Dispatches {
    fn families(&self) -> &[&'static str] {
        &self.families
    }

    fn footprint(&self) -> usize {
        // A table is also in the last run's uniform words, and in their buffer.
        let held = |dispatch: &Dispatch| size_of_val(&dispatch.parameters[..]) + 3 * size_of_val(&dispatch.table[..]);
        let dispatches = size_of_val(&self.dispatches[..]) + self.dispatches.iter().map(held).sum::<usize>();
        size_of_val(self) + BUFFER_OBJECT_BYTES + dispatches
    }

    unsafe fn run_in(&self, arguments: &[Binding<'_>], scalars: &[Scalar], _: Option<Binding<'_>>) -> Result<()> {
        let context = &self.context;
        let lease = |&bytes: &usize| (bytes > 0).then(|| DeviceBuffer::scratch(context, bytes)).transpose();
        let scratch = self.scratch.iter().map(lease).collect::<Result<SmallVec<[_; 8]>>>()?;
        let recording = context.is_recording();
        let find = |home: Home| {
            let (buffer, offset) = match home {
                Home::Argument(number) => (context.buffer_of(arguments[number].memory)?, arguments[number].offset),
                Home::Scratch(number) => (scratch[number].as_ref().ok_or_else(|| context.failure("no workspace"))?, 0),
            };
            // Recorded work runs at a time of the application's choosing, so the pool must not reuse its buffers.
            Ok((if recording { buffer.share() } else { &buffer.raw }, offset))
        };
        let mut words = Vec::new();
        let bound = self.dispatches.iter().map(|dispatch| self.bind(dispatch, &find, scalars, &mut words));
        let bound = bound.collect::<Result<Vec<_>>>()?;
        if bound.is_empty() {
            return Ok(());
        }
        let uniforms = self.uniforms(words)?;
        context.guarded(|| {
            if recording && let Some(encoder) = lock(&context.recordings).get_mut(&std::thread::current().id()) {
                self.encode(
                    &mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default()),
                    &bound,
                    &uniforms,
                );
                return Ok(());
            }
            let mut rest = &bound[..];
            while !rest.is_empty() {
                let mut seconds = 0.0;
                let fitting = rest.iter().take(SUBMISSION).take_while(|bound| {
                    seconds += bound.dispatch.seconds * bound.dispatch.caution;
                    seconds <= context.bounds.seconds
                });
                let batch;
                (batch, rest) = rest.split_at(fitting.count().max(1));
                let seconds = batch.iter().map(|bound| bound.dispatch.seconds).sum();
                context.enqueue(seconds, |pass| self.encode(pass, batch, &uniforms))?;
            }
            Ok(())
        })?
    }
}

impl Dispatches {
    /// Chooses the window of each buffer, and appends the dispatch's uniform words.
    fn bind<'a>(
        &self,
        dispatch: &'a Dispatch,
        find: &impl Fn(Home) -> Result<(&'a wgpu::Buffer, usize)>,
        scalars: &[Scalar],
        words: &mut Vec<u32>,
    ) -> Result<Bound<'a>> {
        let (bounds, first) = (&self.context.bounds, words.len());
        let mut windows = SmallVec::<[wgpu::BufferBinding<'a>; 4]>::new();
        words.push(dispatch.blocks as u32);
        for slot in &dispatch.slots {
            let (buffer, offset) = find(slot.home)?;
            // The application can wrap one buffer as two tensors.
            for (other, _) in dispatch.slots.iter().zip(&windows).filter(|(_, window)| window.buffer == buffer) {
                if let (true, Home::Argument(a), Home::Argument(b)) =
                    (slot.written != other.written, slot.home, other.home)
                {
                    return Err(Error::OutputOverlapsInput { operand: if slot.written { b } else { a } });
                }
            }
            let (origin, size) = (offset.wrapping_add_signed(slot.origin), buffer.size() as usize / 4 * 4);
            let lowest = if size <= bounds.binding { 0 } else { (origin - slot.before) * slot.element };
            let start = lowest / bounds.alignment * bounds.alignment;
            let size = NonZeroU64::new((size - start).min(bounds.binding) as u64);
            words.push((origin - start / slot.element) as u32);
            windows.push(wgpu::BufferBinding { buffer, offset: start as u64, size });
        }
        for &(parameter, count) in &dispatch.parameters {
            let bits = parameter.bits(scalars);
            words.extend(&[bits as u32, (bits >> 32) as u32][..count]);
        }
        words.resize(first + dispatch.table_start, 0);
        words.extend(&dispatch.table);
        words.resize(words.len().next_multiple_of(self.context.uniform_alignment / 4), 0);
        Ok(Bound { dispatch, uniform_offset: 4 * first as u64, windows })
    }

    fn uniforms(&self, words: Vec<u32>) -> Result<wgpu::Buffer> {
        let (context, mut last) = (&self.context, lock(&self.uniforms));
        if let Some((_, buffer)) = last.as_ref().filter(|(known, _)| *known == words) {
            return Ok(buffer.clone());
        }
        let buffer = memory::create(context, 4 * words.len() as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        context.guarded(|| context.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(&words)))?;
        *last = Some((words, buffer.clone()));
        Ok(buffer)
    }

    fn encode(&self, pass: &mut wgpu::ComputePass<'_>, batch: &[Bound<'_>], uniforms: &wgpu::Buffer) {
        for Bound { dispatch, uniform_offset, windows } in batch {
            let size = NonZeroU64::new(4 * (dispatch.table_start + dispatch.table.len()) as u64);
            let uniform = wgpu::BufferBinding { buffer: uniforms, offset: *uniform_offset, size };
            let entry =
                |(binding, window)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(window) };
            let entries: SmallVec<[_; 6]> =
                (0..).zip([uniform].into_iter().chain(windows.iter().cloned())).map(entry).collect();
            let group = wgpu::BindGroupDescriptor { label: None, layout: &dispatch.pipeline.layout, entries: &entries };
            pass.set_pipeline(&dispatch.pipeline.raw);
            pass.set_bind_group(0, &self.context.device.create_bind_group(&group), &[]);
            let rows = dispatch.blocks.div_ceil(self.context.grid_side).max(1);
            pass.dispatch_workgroups(dispatch.blocks.div_ceil(rows) as u32, rows as u32, 1);
        }
    }
}
