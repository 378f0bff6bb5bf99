//! Tensor files as people save them. A format is told by its first bytes, and no header is trusted further than the
//! file's length bears it out.

pub(super) mod atomic;
mod elements;
mod fault;
mod npy;
mod npz;
mod safetensors;
mod shards;
mod source;
mod text;
mod write;

use std::fmt;
use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use self::elements::Taken;
use self::fault::{about, fault, quoted, unreadable};
use self::source::Source;
use super::Tensor;
use crate::error::{Error, Result};
use crate::json_size;
use crate::spec::TensorDesc;

/// An open `.npy`, `.npz` or `.safetensors` file, or the index of a sharded model. Only the members that are asked for
/// are read, each to the CPU. Nothing is ever unpickled.
///
/// ```
/// use einfold::{Tensor, TensorFile};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("layer.safetensors");
/// let weight = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// TensorFile::write(&path, [("weight", &weight), ("bias", &weight.select(0, 1)?)])?;
/// let mut file = TensorFile::open(&path)?;
/// assert_eq!(file.names(), ["bias", "weight"]);
/// assert_eq!(file.read("bias")?.to_vec::<f32>()?, [3.0, 4.0]);
/// # Ok::<(), einfold::Error>(())
/// ```
pub struct TensorFile {
    path: PathBuf,
    /// In the order of the reader's members.
    names: Vec<String>,
    /// The positions in `names`, sorted by name.
    sorted: Vec<usize>,
    reader: Reader,
}

enum Reader {
    Npy(Box<dyn Source>, u64),
    Npz(npz::Archive),
    Safetensors(safetensors::Archive),
    /// With the shard that was read last, whose header need not be read again.
    Shards(shards::Index, Option<Box<TensorFile>>),
}

impl Tensor {
    /// Reads a `.npy` file, or an archive with one member, to the CPU.
    ///
    /// ```
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("a.npy");
    /// einfold::Tensor::from_vec(vec![1, 2, 3], &[3])?.save(&path)?;
    /// assert_eq!(einfold::Tensor::load(&path)?.to_vec::<i32>()?, [1, 2, 3]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`TensorFile::open`] and [`TensorFile::read_single`].
    pub fn load(path: impl AsRef<Path>) -> Result<Tensor> {
        TensorFile::open(path)?.read_single()
    }
}

impl TensorFile {
    /// Opens a file or a pipe, and reads its list of members. A name that ends in `.index.json` is the index of a
    /// sharded model.
    ///
    /// # Errors
    /// [`Error::Io`] if it cannot be opened, and [`Error::File`] if it is damaged, of another kind, or past a limit.
    pub fn open(path: impl AsRef<Path>) -> Result<TensorFile> {
        let path = path.as_ref();
        let is_index = path.to_string_lossy().ends_with(".index.json");
        let listed = if is_index {
            shards::open(path).map(|(names, index)| (names, Reader::Shards(index, None)))
        } else {
            open_source(path).and_then(list)
        };
        TensorFile::new(path, listed)
    }

    /// As [`TensorFile::open`], for a file that is in memory or elsewhere. Errors call it `name`.
    ///
    /// # Errors
    /// As for [`TensorFile::open`].
    pub fn from_reader(reader: impl Read + Seek + Send + Sync + 'static, name: impl AsRef<Path>) -> Result<TensorFile> {
        TensorFile::new(name.as_ref(), list(Box::new(reader)))
    }

    fn new(path: &Path, listed: Result<(Vec<String>, Reader)>) -> Result<TensorFile> {
        let (names, reader) = listed.map_err(|error| about(error, path, None))?;
        let mut sorted: Vec<usize> = (0..names.len()).collect();
        sorted.sort_by_key(|&at| &names[at]);
        Ok(TensorFile { path: path.to_owned(), names, sorted, reader })
    }

    /// The names of the members, in the file's order. The one array of a `.npy` file has none.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Reads the member with this name.
    ///
    /// # Errors
    /// [`Error::File`] if there is no such member, it is damaged, or einfold lacks its dtype; [`Error::Io`] and
    /// [`Error::OutOfMemory`].
    pub fn read(&mut self, name: &str) -> Result<Tensor> {
        self.take_named(name)
    }

    /// Reads the array of a `.npy` file, or the only member of an archive.
    ///
    /// # Errors
    /// As for [`TensorFile::read`], and [`Error::File`] if there are several members.
    pub fn read_single(&mut self) -> Result<Tensor> {
        self.take_single()
    }

    /// The descriptor of what [`TensorFile::read`] would give. No element is read.
    ///
    /// # Errors
    /// As for [`TensorFile::read`].
    pub fn desc(&mut self, name: &str) -> Result<TensorDesc> {
        self.take_named(name)
    }

    /// The descriptor of what [`TensorFile::read_single`] would give. No element is read.
    ///
    /// # Errors
    /// As for [`TensorFile::read_single`].
    pub fn desc_single(&mut self) -> Result<TensorDesc> {
        self.take_single()
    }

    fn take_named<T: Taken>(&mut self, name: &str) -> Result<T> {
        let stem = name.strip_suffix(".npy").filter(|_| matches!(self.reader, Reader::Npz(_)));
        match self.position(name).or_else(|| self.position(stem?)) {
            Some(position) => self.take_at(position),
            None => Err(self.refusal(&format!("it has no member {}", quoted(name)))),
        }
    }

    fn take_single<T: Taken>(&mut self) -> Result<T> {
        if self.names.len() != 1 && !matches!(self.reader, Reader::Npy(..)) {
            return Err(self.refusal(&format!("it holds {} arrays, not one", self.names.len())));
        }
        self.take_at(0)
    }

    fn position(&self, name: &str) -> Option<usize> {
        let first = self.sorted.partition_point(|&at| self.names[at].as_str() < name);
        self.sorted.get(first).copied().filter(|&at| self.names[at] == name)
    }

    fn take_at<T: Taken>(&mut self, position: usize) -> Result<T> {
        let tensor = match &mut self.reader {
            Reader::Npy(source, length) => {
                source.rewind().map_err(unreadable).and_then(|()| npy::read(source, *length))
            }
            Reader::Npz(archive) => archive.read(position),
            Reader::Safetensors(archive) => archive.read(position),
            Reader::Shards(index, recent) => {
                index.shard(position).and_then(|path| open_shard(&path, recent)?.take_named(&self.names[position]))
            }
        };
        tensor.map_err(|error| about(error, &self.path, self.names.get(position)))
    }

    /// An error that says `fault`, and what the file holds.
    fn refusal(&self, fault: &str) -> Error {
        const LISTED: usize = 12;
        let listed: Vec<String> = self.names.iter().take(LISTED).map(|name| quoted(name)).collect();
        let more = if self.names.len() > LISTED { ", ..." } else { "" };
        let reason = match self.reader {
            Reader::Npy(..) => "a .npy file holds one array, and has no members".to_owned(),
            _ if listed.is_empty() => "it holds no array".to_owned(),
            _ => format!("{fault}. Its members are {}{more}", listed.join(", ")),
        };
        Error::File { file: self.path.clone(), reason }
    }
}

impl fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorFile").field("path", &self.path).field("names", &self.names).finish_non_exhaustive()
    }
}

/// The bytes at the start of a file that tell its format.
const SIGNATURE_BYTES: u64 = 9;

/// The shard at `path`, which `recent` then holds.
fn open_shard<'a>(path: &Path, recent: &'a mut Option<Box<TensorFile>>) -> Result<&'a mut TensorFile> {
    let file = match recent.take().filter(|file| file.path == path) {
        Some(file) => file,
        // A shard is never taken for another index, so no chain of them can go in a circle.
        None => Box::new(TensorFile::new(path, open_source(path).and_then(list))?),
    };
    Ok(recent.insert(file))
}

fn open_source(path: &Path) -> Result<Box<dyn Source>> {
    let mut file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.is_file() {
        return Ok(Box::new(BufReader::new(file)));
    }
    // A pipe has no length and cannot seek. Its first bytes are checked before the rest is waited for.
    let mut bytes = Vec::new();
    Read::take(&mut file, SIGNATURE_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    Format::of(&bytes)?;
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(Box::new(Cursor::new(bytes)))
}

/// The names of the members in the whole of `source`, and their reader.
fn list(mut source: Box<dyn Source>) -> Result<(Vec<String>, Reader)> {
    let (length, mut start) = (source.seek(SeekFrom::End(0)).map_err(unreadable)?, Vec::new());
    source.rewind().map_err(unreadable)?;
    Read::take(&mut source, SIGNATURE_BYTES).read_to_end(&mut start).map_err(unreadable)?;
    source.rewind().map_err(unreadable)?;
    match Format::of(&start)? {
        Format::Npy => Ok((Vec::new(), Reader::Npy(source, length))),
        Format::Npz => npz::open(source, length).map(|(names, archive)| (names, Reader::Npz(archive))),
        Format::Safetensors => {
            safetensors::open(source, length).map(|(names, archive)| (names, Reader::Safetensors(archive)))
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
    /// `start` is the signature, or all of a shorter file.
    fn of(start: &[u8]) -> Result<Format> {
        let kind = match start {
            _ if start.starts_with(npy::MAGIC) => return Ok(Format::Npy),
            [_, _, _, _, _, 0, 0, 0, b'{'] => return Ok(Format::Safetensors),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Ok(Format::Npz),
            [] => "it is empty",
            _ if npy::MAGIC.starts_with(start) => "it is truncated",
            [0x80, 2..=5, ..] => "it is a Python pickle",
            [0x1f, 0x8b, ..] => "it is compressed with gzip",
            _ if start.starts_with(b"\x89HDF") => "it is HDF5",
            _ if start.starts_with(b"version h") => "it is a Git LFS pointer, whose content was never fetched",
            _ if start.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) => "it looks like text",
            _ => "it starts with other bytes",
        };
        Err(fault(format!("not a .npy, .npz or .safetensors file: {kind}")))
    }
}
