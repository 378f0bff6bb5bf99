//! An order with its network, as JSON.

use serde_json::{Value, json};

use super::{Network, Tree, path};
use crate::error::{Error, Result};
use crate::types::{Label, Modes, limits};

const FORMAT: &str = "einfold-order";
const VERSION: u64 = 1;

fn bad(what: &str) -> Error {
    Error::Path { reason: format!("the saved order {what}") }
}

/// Modes are written as their numbers, and `labels` says what each is called.
pub(crate) fn write(network: &Network, labels: &[Label], tree: &Tree) -> Value {
    let label = |label: &Label| match *label {
        Label::Char(name) => json!(name.to_string()),
        Label::Int(number) => json!(number),
        Label::Ellipsis(back) => json!({ "ellipsis": back }),
    };
    json!({
        "format": FORMAT,
        "version": VERSION,
        "labels": labels.iter().map(label).collect::<Vec<_>>(),
        "extents": network.extents,
        "inputs": network.inputs.iter().map(|modes| &modes[..]).collect::<Vec<_>>(),
        "output": network.output[..],
        "path": tree.pairs,
        "sliced": tree.sliced,
    })
}

/// Checks everything, so the order is valid for the network.
pub(crate) fn read(json: &Value) -> Result<(Network, Vec<Label>, Tree)> {
    if json["format"] != FORMAT {
        return Err(bad(&format!("lacks \"format\": \"{FORMAT}\"")));
    }
    if json["version"] != VERSION {
        return Err(bad(&format!("has version {}, and this einfold reads version {VERSION}", json["version"])));
    }
    let number = |value: &Value| value.as_u64().and_then(|number| usize::try_from(number).ok());
    let extents = field(json, "extents", |value| number(value).filter(|&extent| extent > 0))?;
    let labels = field(json, "labels", |value| match value {
        Value::String(name) => name.parse().ok().map(Label::Char),
        Value::Object(_) => number(&value["ellipsis"]).map(Label::Ellipsis),
        _ => value.as_i64().map(Label::Int),
    })?;
    let mode = |value: &Value| number(value).filter(|&mode| mode < extents.len());
    let term = |value: &Value| {
        let modes: Modes = list(value, mode).filter(|modes| modes.len() <= limits::RANK)?.into();
        modes.iter().enumerate().all(|(at, mode)| !modes[..at].contains(mode)).then_some(modes)
    };
    let inputs = field(json, "inputs", term)?;
    let output = term(&json["output"]).ok_or_else(|| bad("has no valid \"output\""))?;
    if labels.len() != extents.len() || !(1..=limits::OPERANDS).contains(&inputs.len()) {
        return Err(bad("has the wrong number of labels or of inputs"));
    }
    let pairs = path::from_ssa(inputs.len(), &field(json, "path", |step| list(step, number))?)?;
    let mut cut = vec![false; extents.len()];
    let sliced = field(json, "sliced", |entry| {
        let (mode, block) = (mode(&entry[0])?, number(&entry[1])?);
        ((1..=extents[mode]).contains(&block) && !std::mem::replace(&mut cut[mode], true)).then_some((mode, block))
    })?;
    Ok((Network { inputs, output, extents, groups: Vec::new() }, labels, Tree { pairs, sliced }))
}

fn list<T>(value: &Value, each: impl FnMut(&Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(each).collect()
}

fn field<T>(json: &Value, key: &str, each: impl FnMut(&Value) -> Option<T>) -> Result<Vec<T>> {
    list(&json[key], each).ok_or_else(|| bad(&format!("has no valid \"{key}\"")))
}
