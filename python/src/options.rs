//! The options of a call, read from the one line of text that the package writes for them.
//!
//! The line is `name=value` pairs between semicolons, and is empty for the defaults. Text is what PyTorch's operators,
//! XLA's attributes and the plan cache can all carry. Exported programs store it, so its names and values never change.

use std::str::FromStr;
use std::time::Duration;

use einfold::{Einsum, Order, Precision, Search, Semiring};

use crate::error::{Failure, Outcome};
use crate::{arrays, device};

/// NumPy's and opt_einsum's memory limit, which gives way where no plan meets it.
#[derive(Clone, Copy)]
pub enum SoftLimit {
    /// The elements of all intermediates together.
    Elements(usize),
    /// No intermediate is larger than the largest operand.
    MaxInput,
}

/// An expression with its options.
pub struct Configured {
    pub einsum: Einsum,
    pub max_bytes: Option<usize>,
    pub soft_limit: Option<SoftLimit>,
    /// Whether planning may take long enough to need Ctrl-C.
    pub searches: bool,
}

impl Configured {
    /// `einsum` has `operands` operands.
    pub fn new(mut einsum: Einsum, operands: usize, options: &str) -> Outcome<Configured> {
        let (mut max_bytes, mut soft_limit, mut search, mut seed) = (None, None, None, 0);
        for pair in options.split_terminator(';') {
            let (name, value) = pair.split_once('=').ok_or_else(|| invalid(pair))?;
            match name {
                "strict" => einsum = einsum.strict(true),
                "tf32" => einsum = einsum.precision(Precision::Tf32),
                "rescale" => einsum = einsum.rescale(true),
                "semiring" => einsum = einsum.semiring(Semiring::from_name(value).ok_or_else(|| invalid(pair))?),
                "dtype" => einsum = einsum.result_dtype(arrays::named(value).map_err(|_| invalid(pair))?),
                "min_slices" => einsum = einsum.min_slices(number(value)?),
                "max_bytes" => max_bytes = Some(number(value)?),
                "max_elements" if value == "max_input" => soft_limit = Some(SoftLimit::MaxInput),
                "max_elements" => soft_limit = Some(SoftLimit::Elements(number(value)?)),
                "saved" => einsum = einsum.order(&Order::from_json(value)?),
                "trials" => search = Some(Search::trials(number(value)?)),
                "seconds" => {
                    let time = Duration::try_from_secs_f64(number(value)?).map_err(|_| invalid(pair))?;
                    search = Some(Search::time(time));
                }
                "seed" => seed = number(value)?,
                "path" => {
                    let step = |step: &str| step.split_terminator(',').map(number).collect();
                    let path = value.split_terminator('/').map(step).collect::<Outcome<Vec<Vec<usize>>>>()?;
                    // One step that takes every operand says nothing of their order.
                    let takes_all = |step: &[usize]| step.len() == operands && (0..operands).all(|n| step.contains(&n));
                    if !matches!(&path[..], [step] if takes_all(step)) {
                        einsum = einsum.path(&path);
                    }
                }
                _ => return Err(invalid(pair)),
            }
        }
        if let Some(search) = search {
            einsum = einsum.search(search.seed(seed).threads(device::get_num_threads()));
        }
        Ok(Configured { einsum, max_bytes, soft_limit, searches: search.is_some() })
    }
}

fn number<T: FromStr>(text: &str) -> Outcome<T> {
    text.parse().map_err(|_| invalid(text))
}

fn invalid(text: &str) -> Failure {
    Failure::Options(text.into())
}
