//! The file that lets a killed run resume: one line of JSON, and then the bytes of the sum so far.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::part::Part;
use crate::api::{Operand, Order, Tensor, contract};
use crate::error::{Error, Result};
use crate::order::Network;
use crate::plan::{self, Compiled};
use crate::spec::TensorDesc;

const FORMAT: &str = "einfold-checkpoint";
const VERSION: u64 = 1;
const HEADER_BYTES: u64 = 64 << 20;
/// The file is written no more often than this, and for no more than a twentieth of the time.
const INTERVAL: Duration = Duration::from_secs(1);

/// How far a run has come.
pub(super) struct State {
    pub order: Order,
    pub chunks: u64,
    /// The first so many chunks are in the total.
    pub done: u64,
    pub total: Option<Part>,
}

pub(super) struct Checkpoint {
    file: PathBuf,
    network: Network,
    /// Everything but the network that the result depends on.
    identity: Value,
    due: Instant,
}

/// FNV-1a of 128 bits, on words. It tells data apart that differ by accident, and is no defence against forgery.
fn digest(hash: u128, bytes: &[u8]) -> u128 {
    let (words, tail) = bytes.as_chunks::<8>();
    let words = words.iter().map(|&word| u64::from_le_bytes(word)).chain(tail.iter().map(|&byte| byte.into()));
    words
        .chain([bytes.len() as u64])
        .fold(hash, |hash, word| (hash ^ u128::from(word)).wrapping_mul(1 << 88 | 0x13B).rotate_left(29))
}

fn refuse(file: &Path, reason: impl Into<String>) -> Error {
    Error::Checkpoint { file: file.to_owned(), reason: reason.into() }
}

fn failed(file: &Path, error: &io::Error) -> Error {
    Error::Io { file: file.to_owned(), reason: error.to_string() }
}

/// The header, and the file at the start of the sum; `None` if there is no file.
fn open(file: &Path) -> Result<Option<(Value, impl Read + use<>)>> {
    let mut reader = match File::open(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => BufReader::new(opened.map_err(|error| failed(file, &error))?),
    };
    let mut line = Vec::new();
    reader.by_ref().take(HEADER_BYTES).read_until(b'\n', &mut line).map_err(|error| failed(file, &error))?;
    let header = serde_json::from_slice::<Value>(&line).ok().filter(|header| header["format"] == FORMAT);
    let header = header.ok_or_else(|| refuse(file, "it is not a checkpoint"))?;
    if header["version"] != VERSION {
        return Err(refuse(file, format!("it has version {}, and this einfold reads {VERSION}", header["version"])));
    }
    Ok(Some((header, reader)))
}

fn order(file: &Path, header: &Value) -> Result<Order> {
    Order::parse(&header["order"]).map_err(|error| refuse(file, error.to_string()))
}

impl Order {
    /// The order that a checkpoint holds, or `None` if there is no such file. Planning with it saves a second search.
    ///
    /// # Errors
    /// [`Error::Checkpoint`] if the file is something else, and [`Error::Io`].
    pub fn from_checkpoint(file: impl AsRef<Path>) -> Result<Option<Order>> {
        open(file.as_ref())?.map(|(header, _)| order(file.as_ref(), &header)).transpose()
    }
}

impl Checkpoint {
    pub fn new(
        file: &Path,
        compiled: &Compiled,
        operands: &[&dyn Operand],
        slices: Option<Range<u64>>,
    ) -> Result<Self> {
        let mut hash = 1;
        for &operand in operands {
            let dense = contract("...", &[operand])?;
            hash = digest(digest(hash, dense.dtype().name().as_bytes()), &dense.to_bytes()?);
        }
        let spec = &compiled.spec;
        let identity = json!({
            "operands": format!("{hash:032x}"),
            "dtype": spec.compute.name(),
            "operation": format!("{:?} {:?} {:?}", spec.join, spec.reducer, spec.precision),
            "rescaled": compiled.options.rescale,
            "slices": slices.map(|slices| [slices.start, slices.end]),
            "little_endian": cfg!(target_endian = "little"),
        });
        Ok(Checkpoint { file: file.to_owned(), network: plan::network(spec), identity, due: Instant::now() })
    }

    pub fn refuse(&self, reason: impl Into<String>) -> Error {
        refuse(&self.file, reason)
    }

    /// The stored state, whose total has the descriptor `desc`; `None` if there is no file.
    pub fn load(&self, desc: &TensorDesc) -> Result<Option<State>> {
        let Some((header, reader)) = open(&self.file)? else { return Ok(None) };
        let order = order(&self.file, &header)?;
        order.network.check_same(&self.network).map_err(|_| self.refuse("it was made for another network"))?;
        if header["run"]["operands"] != self.identity["operands"] {
            return Err(self.refuse("it was made for other operands"));
        }
        if header["run"] != self.identity {
            return Err(self.refuse(format!("it was made for the run {}", header["run"])));
        }
        let damaged = || self.refuse("it is damaged");
        let chunks = header["chunks"].as_u64().filter(|&chunks| chunks > 0).ok_or_else(damaged)?;
        let done = header["done"].as_u64().filter(|&done| done <= chunks).ok_or_else(damaged)?;
        let exponent =
            header["exponent"].as_i64().filter(|e| (Part::ZERO..-Part::ZERO).contains(e)).ok_or_else(damaged)?;
        let (mut bytes, most) = (Vec::new(), (desc.len() * desc.dtype().size()) as u64 + 1);
        reader.take(most).read_to_end(&mut bytes).map_err(|error| failed(&self.file, &error))?;
        if header["checksum"] != checksum(&order, [chunks, done, exponent as u64], &bytes) {
            return Err(damaged());
        }
        let tensor = (done > 0).then(|| Tensor::from_bytes(&bytes, desc.shape(), desc.dtype()));
        let total = tensor.transpose().map_err(|_| damaged())?.map(|tensor| Part { tensor, exponent });
        Ok(Some(State { order, chunks, done, total }))
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    /// Replaces the file in one step, so that a kill leaves either the old state or the new.
    pub fn save(&mut self, state: &State) -> Result<()> {
        let start = Instant::now();
        let bytes = state.total.as_ref().map_or(Ok(Vec::new()), |total| total.tensor.to_bytes())?;
        let exponent = state.total.as_ref().map_or(0, |total| total.exponent);
        let header = json!({
            "format": FORMAT,
            "version": VERSION,
            "order": state.order.json(),
            "run": self.identity,
            "chunks": state.chunks,
            "done": state.done,
            "exponent": exponent,
            "checksum": checksum(&state.order, [state.chunks, state.done, exponent as u64], &bytes),
        });
        let mut draft = self.file.clone().into_os_string();
        draft.push(".partial");
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(format!("{header}\n").as_bytes())?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            fs::rename(&draft, &self.file)
        };
        if let Err(error) = write() {
            fs::remove_file(&draft).ok();
            return Err(failed(&self.file, &error));
        }
        self.due = Instant::now() + INTERVAL.max(20 * start.elapsed());
        Ok(())
    }
}

fn checksum(order: &Order, counters: [u64; 3], bytes: &[u8]) -> String {
    let tree = &order.tree;
    let numbers = tree.pairs.iter().copied().chain(tree.sliced.iter().map(|&cut| cut.into())).flatten();
    let header: Vec<u8> = numbers.map(|number| number as u64).chain(counters).flat_map(u64::to_le_bytes).collect();
    format!("{:032x}", digest(digest(1, &header), bytes))
}
