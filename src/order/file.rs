//! An order with its network, as JSON.

use std::fmt;

use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::{Network, Tree, json, path};
use crate::error::{Error, Result};
use crate::types::{Label, Mode, Modes, limits};

const FORMAT: &str = "einfold-order";
const VERSION: u64 = 1;

/// An order as it is stored, and not yet checked. Modes are their numbers, and `labels` says what each is called.
#[derive(Deserialize, Serialize)]
pub(crate) struct Saved {
    extents: Vec<usize>,
    format: String,
    inputs: Vec<Vec<Mode>>,
    labels: Vec<Name>,
    output: Vec<Mode>,
    path: Vec<Vec<usize>>,
    sliced: Vec<(Mode, usize)>,
    version: u64,
}

fn bad(what: &str) -> Error {
    Error::Path { reason: format!("the saved order {what}") }
}

impl Saved {
    pub fn new(network: &Network, labels: &[Label], tree: &Tree) -> Saved {
        Saved {
            extents: network.extents.clone(),
            format: FORMAT.into(),
            inputs: network.inputs.iter().map(|modes| modes.to_vec()).collect(),
            labels: labels.iter().copied().map(Name).collect(),
            output: network.output.to_vec(),
            path: tree.pairs.iter().map(Vec::from).collect(),
            sliced: tree.sliced.clone(),
            version: VERSION,
        }
    }

    pub fn parse(text: &str) -> Result<Saved> {
        json::read(text.trim_start_matches('\u{feff}').as_bytes(), FORMAT, VERSION).map_err(|what| bad(&what))
    }

    /// Checks everything, so the order is valid for the network.
    pub fn check(self) -> Result<(Network, Vec<Label>, Tree)> {
        let Saved { extents, format, inputs, labels, output, path, sliced, version } = self;
        let invalid = |key: &str| bad(&format!("has no valid \"{key}\""));
        if (format.as_str(), version) != (FORMAT, VERSION) {
            return Err(invalid("version"));
        }
        if !(1..=limits::OPERANDS).contains(&inputs.len()) {
            return Err(bad(&format!("must have 1 to {} inputs", limits::OPERANDS)));
        }
        if inputs.iter().chain([&output]).any(|term| term.len() > limits::RANK) {
            return Err(bad(&format!("has a tensor with more than the limit of {} axes", limits::RANK)));
        }
        if extents.contains(&0) || labels.len() != extents.len() {
            return Err(invalid("extents"));
        }
        // By mode: the last list that named it.
        let mut seen = vec![0u32; extents.len()];
        let mut lists = 0;
        let mut distinct = |modes: &mut dyn Iterator<Item = Mode>, key: &str| {
            lists += 1;
            for mode in modes {
                *seen.get_mut(mode).filter(|last| **last != lists).ok_or_else(|| invalid(key))? = lists;
            }
            Ok(())
        };
        inputs.iter().try_for_each(|term| distinct(&mut term.iter().copied(), "inputs"))?;
        distinct(&mut output.iter().copied(), "output")?;
        distinct(&mut sliced.iter().map(|cut| cut.0), "sliced")?;
        if !sliced.iter().all(|&(mode, block)| (1..=extents[mode]).contains(&block)) {
            return Err(invalid("sliced"));
        }
        let pairs = path::from_ssa(inputs.len(), &path)?;
        let inputs = inputs.into_iter().map(Modes::from).collect();
        let network = Network { inputs, output: output.into(), extents, groups: Vec::new() };
        Ok((network, labels.into_iter().map(|name| name.0).collect(), Tree { pairs, sliced }))
    }
}

/// A label as a string of one character, an integer, or `{"ellipsis": n}`.
struct Name(Label);

#[derive(Deserialize, Serialize)]
struct Hidden {
    ellipsis: usize,
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Label::Char(name) => serializer.serialize_char(name),
            Label::Int(number) => serializer.serialize_i64(number),
            Label::Ellipsis(ellipsis) => Hidden { ellipsis }.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
        deserializer.deserialize_any(Labels).map(Name)
    }
}

struct Labels;

impl<'de> Visitor<'de> for Labels {
    type Value = Label;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a label")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Label, E> {
        name.parse().map(Label::Char).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Label, E> {
        Ok(Label::Int(number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Label, E> {
        number.try_into().map(Label::Int).map_err(E::custom)
    }

    fn visit_map<Map: MapAccess<'de>>(self, map: Map) -> Result<Label, Map::Error> {
        Hidden::deserialize(de::value::MapAccessDeserializer::new(map)).map(|hidden| Label::Ellipsis(hidden.ellipsis))
    }
}
