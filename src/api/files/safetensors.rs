//! The `.safetensors` format: a length, a JSON header, and the elements. Only the chosen members are read.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::elements::{self, Taken};
use super::fault::{fault, quoted, unreadable};
use super::source::Source;
use crate::api::Tensor;
use crate::error::Result;
use crate::spec::TensorDesc;
use crate::types::DType;

/// The most bytes of a header.
const HEADER_BYTES: u64 = 8 << 20;

/// The one key of a header that names no tensor.
const METADATA: &str = "__metadata__";

/// One entry of the header.
#[derive(Deserialize, Serialize)]
struct Member {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// Reads a header's names and members without building a tree of it, which would take sixteen times its size.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = (Vec<String>, Vec<Member>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
        let (mut names, mut members) = (Vec::new(), Vec::new());
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                map.next_value::<IgnoredAny>()?;
            } else {
                names.push(name);
                members.push(map.next_value()?);
            }
        }
        Ok((names, members))
    }
}

pub(super) struct Archive {
    source: Box<dyn Source>,
    members: Vec<Member>,
    /// The bytes of the file that follow the header.
    data: Range<u64>,
}

/// Lists the file in `source`, which has `length` bytes.
pub(super) fn open(mut source: Box<dyn Source>, length: u64) -> Result<(Vec<String>, Archive)> {
    let mut size = [0; 8];
    source.read_exact(&mut size).map_err(unreadable)?;
    let size = u64::from_le_bytes(size);
    if size > HEADER_BYTES {
        return Err(fault(format!("its header claims {size} bytes, and the limit is {HEADER_BYTES}")));
    }
    let mut text = vec![0; size as usize];
    source.read_exact(&mut text).map_err(unreadable)?;
    let damaged = |error: serde_json::Error| {
        // The parser's own message may quote megabytes of the header.
        let place = format!("line {}, column {}", error.line(), error.column());
        fault(format!("its .safetensors header is damaged at {place}"))
    };
    let mut json = serde_json::Deserializer::from_slice(&text);
    let (names, members) = json.deserialize_map(Members).and_then(|all| json.end().map(|()| all)).map_err(damaged)?;
    Ok((names, Archive { source, members, data: 8 + size..length }))
}

impl Archive {
    pub fn read<T: Taken>(&mut self, position: usize) -> Result<T> {
        let &Member { ref dtype, ref shape, data_offsets: [start, end] } = &self.members[position];
        let known = DType::ALL.iter().copied().find(|&known| code(known).is_ok_and(|code| code == *dtype));
        let dtype = known.ok_or_else(|| fault(format!("its dtype {} is not supported", quoted(dtype))))?;
        let desc = TensorDesc::new(shape, dtype)?;
        if end.checked_sub(start) != Some((desc.len() * dtype.size()) as u64) {
            return Err(fault(format!("{desc} does not fill its bytes {start} to {end}")));
        }
        let first = start.saturating_add(self.data.start).min(self.data.end);
        self.source.seek(SeekFrom::Start(first)).map_err(unreadable)?;
        elements::read(&mut self.source, self.data.end - first, desc, false)
    }
}

/// All that comes before the elements. It sorts `members` into the order in which they must follow: the widest elements
/// first, so that each member is aligned for those who map the file.
pub(super) fn header(members: &mut [(&str, &Tensor)]) -> Result<Vec<u8>> {
    members.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut entries, mut end) = (BTreeMap::new(), 0u64);
    for &mut (name, tensor) in members {
        if name == METADATA {
            return Err(fault(format!(".safetensors keeps the name {METADATA} for itself")));
        }
        let start = end;
        end = end.saturating_add((tensor.desc().len() as u64).saturating_mul(tensor.dtype().size() as u64));
        let (dtype, shape) = (code(tensor.dtype())?, tensor.shape().to_vec());
        entries.insert(name, Member { dtype, shape, data_offsets: [start, end] });
    }
    let mut text = serde_json::to_vec(&entries).map_err(fault)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    if text.len() as u64 > HEADER_BYTES {
        return Err(fault(format!("its header would take {} bytes, and the limit is {HEADER_BYTES}", text.len())));
    }
    Ok([(text.len() as u64).to_le_bytes().as_slice(), &text].concat())
}

/// The format's name for `dtype`.
pub(super) fn code(dtype: DType) -> Result<String> {
    if dtype == DType::C128 {
        return Err(fault(format!(".safetensors cannot hold {dtype}; end the name in .npy or .npz")));
    }
    Ok(dtype.name().to_ascii_uppercase().replace("F8", "F8_"))
}
