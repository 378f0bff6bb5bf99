//! The check's own reading of an expression, which the engine has already accepted.

use std::collections::BTreeMap;

use einfold::Tensor;

/// A character's code point or, below zero, an axis under the ellipsis.
pub type Label = i64;

/// The label of each axis, and the extent of each label.
pub struct Labels {
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
    pub extents: BTreeMap<Label, usize>,
}

impl Labels {
    pub fn new(expression: &str, operands: &[Tensor], result_rank: usize) -> Labels {
        let text: String = expression.chars().filter(|&c| !c.is_whitespace() && c != '(' && c != ')').collect();
        let (terms, output) = text.split_once("->").map_or_else(
            || {
                let mut once: Vec<char> = text.chars().filter(|&c| c > '.' && text.matches(c).count() == 1).collect();
                once.sort_unstable();
                (text.as_str(), format!("...{}", String::from_iter(once)))
            },
            |(terms, output)| (terms, output.to_owned()),
        );
        let inputs: Vec<Vec<Label>> =
            terms.split(',').zip(operands).map(|(term, x)| expand(term, x.shape().len())).collect();
        let mut extents = BTreeMap::new();
        for (&label, &extent) in inputs.iter().zip(operands).flat_map(|(term, x)| term.iter().zip(x.shape())) {
            let known = extents.entry(label).or_insert(1);
            if extent != 1 {
                *known = extent;
            }
        }
        Labels { inputs, output: expand(&output, result_rank), extents }
    }

    pub fn summed(&self) -> impl Iterator<Item = Label> + '_ {
        self.extents.keys().copied().filter(|label| !self.output.contains(label))
    }

    /// The number of terms in one element of the result.
    pub fn terms(&self) -> f64 {
        self.summed().map(|label| self.extents[&label] as f64).product()
    }

    /// The most tensors that a plan could store between its steps: one for each product but the last, and one for each
    /// operand that can be summed by itself first.
    pub fn intermediates(&self) -> usize {
        let holders = |label| self.inputs.iter().filter(|term| term.contains(&label)).count();
        let alone = self.summed().filter(|&label| holders(label) == 1).count();
        if self.inputs.len() == 1 { 0 } else { self.inputs.len() - 2 + alone.min(self.inputs.len()) }
    }
}

fn expand(term: &str, rank: usize) -> Vec<Label> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let hidden = (rank - before.chars().count() - after.chars().count()) as Label;
    before.chars().map(|c| c as Label).chain(-hidden..0).chain(after.chars().map(|c| c as Label)).collect()
}
