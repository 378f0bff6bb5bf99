//! The `.safetensors` format: a length, a JSON header, and the elements. Only the chosen members are read.

use std::fmt;
use std::io::{Read, Seek, SeekFrom};

use einfold::{DType, Tensor, TensorDesc};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Wanted, elements, quoted, unreadable};
use crate::failure::{Failure, Outcome};

/// The most bytes of a header.
const HEADER_BYTES: u64 = 8 << 20;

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
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                names.push(name);
                members.push(map.next_value()?);
            }
        }
        Ok((names, members))
    }
}

/// Reads tensors of `source`, which has `length` bytes.
pub fn read(mut source: impl Read + Seek, length: u64, wanted: Wanted) -> Outcome<Vec<Tensor>> {
    let mut size = [0; 8];
    source.read_exact(&mut size).map_err(unreadable)?;
    let size = u64::from_le_bytes(size);
    if size > HEADER_BYTES {
        return Err(Failure::bad_input(format!("its header claims {size} bytes, and the limit is {HEADER_BYTES}")));
    }
    let mut text = vec![0; size as usize];
    source.read_exact(&mut text).map_err(unreadable)?;
    let damaged = |error: serde_json::Error| {
        // The parser's own message may quote megabytes of the header.
        let place = format!("line {}, column {}", error.line(), error.column());
        Failure::bad_input(format!("its .safetensors header is damaged at {place}"))
    };
    let mut json = serde_json::Deserializer::from_slice(&text);
    let (names, members) = json.deserialize_map(Members).and_then(|all| json.end().map(|()| all)).map_err(damaged)?;
    let mut read = |chosen: usize| {
        let &Member { ref dtype, ref shape, data_offsets: [start, end] } = &members[chosen];
        let known = DType::ALL.iter().copied().find(|&known| code(known).is_some_and(|code| code == *dtype));
        let dtype = known.ok_or_else(|| Failure::bad_input(format!("its dtype {} is not supported", quoted(dtype))))?;
        let desc = TensorDesc::new(shape, dtype)?;
        if end.checked_sub(start) != Some((desc.len() * dtype.size()) as u64) {
            return Err(Failure::bad_input(format!("{desc} does not fill its bytes {start} to {end}")));
        }
        let position = start.saturating_add(8 + size).min(length);
        source.seek(SeekFrom::Start(position)).map_err(unreadable)?;
        elements::read(&mut source, length - position, &desc, false)
    };
    wanted.read_each(&names, &mut read)
}

/// All that comes before the elements of a file with one member, named `result`.
pub fn header(shape: &[usize], dtype: DType) -> Outcome<Vec<u8>> {
    let refusal = || Failure::bad_input(format!(".safetensors cannot hold {dtype}; name the output OUT.npy"));
    let data_offsets = [0, (shape.iter().product::<usize>() * dtype.size()) as u64];
    let member = Member { dtype: code(dtype).ok_or_else(refusal)?, shape: shape.to_vec(), data_offsets };
    let mut text = serde_json::json!({ "result": member }).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([(text.len() as u64).to_le_bytes().as_slice(), &text].concat())
}

fn code(dtype: DType) -> Option<String> {
    (dtype != DType::C128).then(|| dtype.name().to_ascii_uppercase())
}
