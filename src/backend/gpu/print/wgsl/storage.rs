//! How buffers and workgroup arrays are declared and addressed, in a language without pointer casts or narrow types.

use rustc_hash::FxHashMap;

use super::name;
use crate::backend::gpu::kernel::{Kernel, MatrixOp, Node, Space, Statement, Submatrix, Transfer, Ty};

/// What one entry of an array is.
#[derive(Clone, Copy, PartialEq)]
enum Entry {
    /// A lane or a vector of this many bytes: the narrowest access, since writing part of a vector may write it all.
    Plain(usize),
    /// A word in device memory whose parts belong to different threads, or a counter in workgroup memory.
    Atomic,
    /// A word in workgroup memory that holds one narrow element.
    Spread,
    /// This many bytes of WGSL's own f16, from which alone cooperative matrices load.
    Halves(usize),
}

pub(super) struct Storage<'a> {
    kernel: &'a Kernel,
    entries: FxHashMap<Space, Entry>,
}

fn vector(lane: Ty, lanes: usize) -> String {
    if lanes == 1 { name(lane).into() } else { format!("vec{lanes}<{}>", name(lane)) }
}

fn construct(lane: Ty, lanes: usize, parts: &[impl AsRef<str>]) -> String {
    let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
    if let [whole] = parts[..] { whole.into() } else { format!("{}({})", vector(lane, lanes), parts.join(", ")) }
}

impl<'a> Storage<'a> {
    pub fn new(kernel: &'a Kernel) -> Storage<'a> {
        let mut entries = FxHashMap::default();
        Statement::walk(&kernel.body, &mut |statement| {
            if let Statement::Matrix(MatrixOp::Load { from, .. }) = statement {
                entries.insert(from.space, Entry::Halves(8));
            }
        });
        Statement::walk(&kernel.body, &mut |statement| {
            let (transfer, entry) = match statement {
                Statement::Store(transfer, _) => match transfer.space {
                    Space::Global(_) if transfer.bytes < 4 => (transfer, Entry::Atomic),
                    Space::Workgroup(_) if transfer.bytes < 4 => (transfer, Entry::Spread),
                    _ => (transfer, Entry::Plain(transfer.bytes)),
                },
                Statement::Count(transfer) => (transfer, Entry::Atomic),
                Statement::Let(id) => match &kernel.nodes[*id].1 {
                    Node::Load(transfer, _) => (transfer, Entry::Plain(transfer.bytes.max(4))),
                    _ => return,
                },
                _ => return,
            };
            let known = entries.entry(transfer.space).or_insert(entry);
            *known = match (*known, entry) {
                (Entry::Halves(bytes), _) => Entry::Halves(bytes.min(transfer.bytes)),
                (Entry::Plain(a), Entry::Plain(b)) => Entry::Plain(a.min(b)),
                (Entry::Plain(_), narrow) | (narrow, _) => narrow,
            };
        });
        Storage { kernel, entries }
    }

    pub fn has_factors(&self) -> bool {
        self.entries.values().any(|entry| matches!(entry, Entry::Halves(_)))
    }

    pub fn declarations(&self) -> String {
        let declared = |space: Space| {
            let lane = Ty::lane(self.kernel.dtype(space));
            self.entries.get(&space).map(|&entry| match entry {
                Entry::Plain(bytes) => (entry, vector(lane, bytes / lane.size())),
                Entry::Atomic => (entry, "atomic<u32>".into()),
                Entry::Spread => (entry, "u32".into()),
                Entry::Halves(2) => (entry, "f16".into()),
                Entry::Halves(bytes) => (entry, format!("vec{}<f16>", bytes / 2)),
            })
        };
        let mut text = String::new();
        for (number, buffer) in self.kernel.buffers.iter().enumerate() {
            if let Some((_, ty)) = declared(Space::Global(number)) {
                let mode = if buffer.written { "read_write" } else { "read" };
                text += &format!("@group(0) @binding({}) var<storage, {mode}> g{number}: array<{ty}>;\n", number + 1);
            }
        }
        for (number, array) in self.kernel.arrays.iter().enumerate() {
            if let Some((entry, ty)) = declared(Space::Workgroup(number)) {
                let length = match entry {
                    Entry::Plain(bytes) | Entry::Halves(bytes) => array.bytes() / bytes,
                    _ => array.elements,
                };
                text += &format!("var<workgroup> s{number}: array<{ty}, {length}>;\n");
            }
        }
        text
    }

    /// The type of the loaded vector, and its value.
    pub fn load(&self, transfer: &Transfer, index: &str) -> (String, String) {
        let dtype = self.kernel.dtype(transfer.space);
        let (lane, lanes) = (Ty::lane(dtype), self.kernel.lanes(transfer));
        let mut parts = self.places(transfer, index);
        let entry = self.entries[&transfer.space];
        if entry == Entry::Atomic {
            parts = parts.iter().map(|place| format!("atomicLoad(&{place})")).collect();
        }
        if entry == Entry::Spread {
            let word = |places: &[String]| {
                let fields = places.iter().zip((0..).step_by(8 * dtype.size()));
                format!("({})", fields.map(|(place, at)| format!("({place} << {at}u)")).collect::<Vec<_>>().join(" | "))
            };
            parts = parts.chunks(4 / dtype.size()).map(word).collect();
        } else if transfer.bytes < 4 {
            parts = vec![format!("(({} >> {}) & {})", parts[0], self.shift(transfer, index), mask(transfer.bytes))];
        }
        (vector(lane, lanes), construct(lane, lanes, &parts))
    }

    pub fn store(&self, transfer: &Transfer, index: &str, lanes: &[&str]) -> String {
        let dtype = self.kernel.dtype(transfer.space);
        let (lane, size) = (Ty::lane(dtype), dtype.size());
        let statement = |(at, place): (usize, &String)| match self.entries[&transfer.space] {
            Entry::Plain(bytes) => {
                let each = bytes / lane.size();
                format!("{place} = {};\n", construct(lane, each, &lanes[at * each..][..each]))
            }
            Entry::Spread => {
                format!("{place} = ({} >> {}u) & {};\n", lanes[at * size / 4], at * size % 4 * 8, mask(size))
            }
            // No other thread changes these bits, so flipping those that differ is one atomic operation.
            Entry::Atomic if transfer.bytes < 4 => {
                let (shift, mask) = (self.shift(transfer, index), mask(transfer.bytes));
                let old = format!("(atomicLoad(&{place}) >> {shift})");
                format!("atomicXor(&{place}, (({old} ^ {}) & {mask}) << {shift});\n", lanes[0])
            }
            Entry::Atomic => format!("atomicStore(&{place}, {});\n", lanes[at]),
            Entry::Halves(8) => {
                format!("{place} = bitcast<vec4<f16>>({});\n", construct(lane, 2, &lanes[2 * at..][..2]))
            }
            Entry::Halves(4) => format!("{place} = bitcast<vec2<f16>>({});\n", lanes[at]),
            Entry::Halves(_) => format!("{place} = bitcast<vec2<f16>>({})[{}];\n", lanes[at / 2], at % 2),
        };
        self.places(transfer, index).iter().enumerate().map(statement).collect()
    }

    pub fn count(&self, transfer: &Transfer, index: &str) -> String {
        format!("atomicAdd(&{}, 1u);", self.places(transfer, index)[0])
    }

    /// The pointer and the stride that a matrix is loaded or stored with. Both count entries.
    pub fn submatrix(&self, place: &Submatrix, index: &str) -> String {
        let each = self.entry_bytes(place.space) / self.kernel.dtype(place.space).size();
        let (array, first) = Self::first(place.space, index);
        format!("&{array}[{first} >> {}u], {}u", each.ilog2(), place.pitch / each)
    }

    /// The bytes of elements that one entry stands for.
    fn entry_bytes(&self, space: Space) -> usize {
        match self.entries[&space] {
            Entry::Plain(bytes) | Entry::Halves(bytes) => bytes,
            Entry::Atomic => 4,
            Entry::Spread => self.kernel.dtype(space).size(),
        }
    }

    /// The entries that a transfer touches.
    fn places(&self, transfer: &Transfer, index: &str) -> Vec<String> {
        let size = self.kernel.dtype(transfer.space).size();
        let bytes = self.entry_bytes(transfer.space);
        let (array, first) = Self::first(transfer.space, index);
        let shift = (bytes / size).ilog2();
        if transfer.bytes < bytes {
            return vec![format!("{array}[{} >> {shift}u]", self.element(transfer, index))];
        }
        // The constant is added last, so that it can become the instruction's own offset.
        let base = if shift == 0 { first } else { format!("({first} >> {shift}u)") };
        let place = |at: usize| match (transfer.offset >> shift) + at as i64 {
            0 => format!("{array}[{base}]"),
            offset => format!("{array}[{base} + {offset}]"),
        };
        (0..transfer.bytes / bytes).map(place).collect()
    }

    /// The array, and the index in elements from its start without any constant offset.
    fn first(space: Space, index: &str) -> (String, String) {
        match space {
            Space::Global(number) => (format!("g{number}"), format!("(o{number} + {index})")),
            Space::Workgroup(number) => (format!("s{number}"), index.into()),
        }
    }

    /// Where in its word a narrow transfer starts, in bits.
    fn shift(&self, transfer: &Transfer, index: &str) -> String {
        let bits = 8 * self.kernel.dtype(transfer.space).size();
        format!("(u32({}) * {bits}u % 32u)", self.element(transfer, index))
    }

    /// The index of a transfer's first element from the array's start.
    fn element(&self, transfer: &Transfer, index: &str) -> String {
        let (_, first) = Self::first(transfer.space, index);
        if transfer.offset == 0 { first } else { format!("({first} + {})", transfer.offset) }
    }
}

fn mask(bytes: usize) -> &'static str {
    if bytes == 1 { "0xffu" } else { "0xffffu" }
}
