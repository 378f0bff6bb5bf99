//! Replays a program of many short launches as a CUDA graph.
//!
//! A graph holds its launches' addresses and scalars. A loop over the same tensors meets the same few sets of them,
//! since the pool hands back what was just freed, so a set is recorded when it comes up a second time.

use std::ptr;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::driver::{Context, Handle};
use super::lock;
use super::queue::Queue;
use crate::error::Result;
use crate::types::Scalar;

/// Fewer launches than this are as fast without a graph.
const FEWEST_LAUNCHES: usize = 6;

/// Launches that take longer than this on average hide the host's time anyway.
const LONGEST_LAUNCH: f64 = 30e-6;

/// The sets of addresses that one program remembers.
const CAPACITY: usize = 8;

struct Graph {
    context: &'static Context,
    handle: Handle<sys::CUgraphExec_st>,
}

impl Graph {
    /// Records on a stream of its own, so that other threads' work stays out of the graph.
    fn record(queue: &Queue, queue_all: impl Fn(CUstream) -> Result<()>) -> Option<Graph> {
        let _recording = queue.card.context.recording();
        let recorder = Queue::new(queue.card).ok()?;
        let (stream, mut graph, mut handle) = (recorder.stream(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the context is current, the capture ends on the thread that began it, and the recording is not used
        // after it is destroyed.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).result().ok()?;
            let queued = queue_all(stream);
            sys::cuStreamEndCapture(stream, &mut graph).result().ok()?;
            let made = queued.is_ok() && sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0).result().is_ok();
            sys::cuGraphDestroy(graph);
            made.then(|| Graph { context: &queue.card.context, handle: Handle(handle) })
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the graph is not launched again, and the driver lets queued launches finish.
        unsafe { sys::cuGraphExecDestroy(self.handle.0) };
    }
}

#[derive(Default)]
struct Entry {
    /// The addresses, and then the bits of the scalars.
    key: Vec<u64>,
    visits: usize,
    graph: Option<Graph>,
}

/// The latest entry first. `None` for a program that gains nothing.
pub(crate) struct Graphs(Option<Mutex<[Entry; CAPACITY]>>);

pub(crate) fn is_capturing(queue: &Queue) -> bool {
    let (_entered, mut status) = (queue.card.context.enter(), CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
    // SAFETY: the stream is alive.
    let asked = unsafe { sys::cuStreamIsCapturing(queue.stream(), &mut status) };
    asked.result().is_err() || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
}

impl Graphs {
    pub fn new(launches: usize, seconds: f64) -> Graphs {
        Graphs((launches >= FEWEST_LAUNCHES && seconds < LONGEST_LAUNCH * launches as f64).then(Mutex::default))
    }

    /// Queues what `queue_all` would for these addresses and scalars. The context is current.
    #[inline]
    pub fn run(
        &self,
        queue: &Queue,
        addresses: &[u64],
        scalars: &[Scalar],
        queue_all: impl Fn(CUstream) -> Result<()>,
    ) -> Result<()> {
        let Some(entries) = self.0.as_ref().filter(|_| !(queue.is_borrowed() && is_capturing(queue))) else {
            return queue_all(queue.stream());
        };
        let bits = |scalar: &Scalar| [scalar.parts().0.to_bits(), scalar.parts().1.to_bits(), scalar.wrapped()];
        let key = || addresses.iter().copied().chain(scalars.iter().flat_map(bits));
        let mut entries = lock(entries);
        let known = entries.iter().position(|entry| entry.key.iter().copied().eq(key()));
        entries[..=known.unwrap_or(CAPACITY - 1)].rotate_right(1);
        let entry = &mut entries[0];
        if known.is_none() {
            entry.key.clear();
            entry.key.extend(key());
            (entry.visits, entry.graph) = (0, None);
        }
        entry.visits = entry.visits.saturating_add(1);
        if entry.visits == 2 {
            entry.graph = Graph::record(queue, &queue_all);
        }
        let Some(graph) = &entry.graph else { return queue_all(queue.stream()) };
        // SAFETY: the graph holds the very launches that `queue_all` would make.
        graph.context.check("a graph", unsafe { sys::cuGraphLaunch(graph.handle.0, queue.stream()) })
    }
}
