//! A timed route with what the model knows of it, and its form as a row of timings.

use crate::backend::cuda::correction::{self, FAMILIES, TRAITS, Traits};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::route::{Part, Route};
use crate::backend::cuda::tile::cost::{Feature, Features};
use crate::backend::cuda::tile::weights::{BUILT_IN, Weights, named};
use crate::backend::profile::timings::{Case, SECONDS};
use crate::program::{Estimate, Group};

/// The columns of a quote's own price, and of the modelled time of a tiling's copies and second pass.
const PRICE: &str = "price";
const OTHER_SECONDS: &str = "other_seconds";

/// One of the choices that the model has for a product.
#[derive(Clone, Debug)]
pub(super) enum Way {
    /// One tiling among those of a quote.
    Tiling { features: Box<Features>, other_seconds: f64, clock: f64 },
    /// One quote, which runs on its best route.
    Quote { family: &'static str, price: f64, traits: Traits },
}

#[derive(Clone, Debug)]
pub(super) struct Sample {
    pub way: Way,
    pub seconds: f64,
}

impl Way {
    pub fn tiling(route: &Route, clock: f64) -> Option<Way> {
        let choice = route
            .parts
            .iter()
            .find_map(|part| if let Part::Tile(_, choice, _) = part { Some(choice) } else { None })?;
        let other_seconds = (route.estimate.seconds - choice.seconds).max(0.0);
        Some(Way::Tiling { features: Features::clone(&choice.features).into(), other_seconds, clock })
    }

    pub fn quote(group: &Group, estimate: &Estimate, hardware: &Hardware) -> Option<Way> {
        let family = FAMILIES.iter().find(|&&family| family == estimate.family)?;
        Some(Way::Quote { family, price: estimate.seconds, traits: correction::traits(group, estimate, hardware)? })
    }

    /// The time by which `weights` rank it.
    pub fn modelled(&self, weights: &Weights) -> f64 {
        match self {
            Way::Tiling { features, other_seconds, clock } => weights.seconds(features, *clock) + other_seconds,
            Way::Quote { family, price, traits } => price * weights.corrections.factor(family, || Some(*traits)),
        }
    }
}

impl Sample {
    /// Its values by name, less those that are 0. A quote has a 1 in the column of its family.
    pub fn row(&self) -> Vec<(String, f64)> {
        let mut values = vec![(SECONDS, self.seconds)];
        match &self.way {
            Way::Tiling { features, other_seconds, clock } => {
                let Features { amounts, blocks, warps, waves } = **features;
                values.extend([("clock", *clock), ("blocks", blocks), ("warps", warps), ("waves", waves)]);
                values.push((OTHER_SECONDS, *other_seconds));
                let names = BUILT_IN.profile.weights.keys().filter_map(|name| Some(name.split_once('.')?.1));
                values.extend(names.filter_map(|name| Some((name, amounts[named::<Feature>(name)? as usize]))));
            }
            Way::Quote { family, price, traits } => {
                values.extend([(PRICE, *price), (*family, 1.0)].into_iter().chain(TRAITS.into_iter().zip(*traits)));
            }
        }
        values.into_iter().filter(|&(_, value)| value > 0.0).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub fn all_of(case: &Case) -> Result<Vec<Sample>, String> {
        let is_quote = case.columns.iter().any(|column| column == PRICE);
        let fixed: &[&str] = if is_quote { &[SECONDS, PRICE] } else { &[SECONDS, "clock", "blocks", "warps", "waves"] };
        let at = fixed.iter().map(|column| case.positive(column)).collect::<Result<Vec<_>, _>>()?;
        let sample = |row: &Vec<f64>| {
            let others = case.columns.iter().map(String::as_str).zip(row.iter().copied());
            let others = others.filter(|(column, _)| !fixed.contains(column));
            let fixed: Vec<f64> = at.iter().map(|&at| row[at]).collect();
            let way = if is_quote { read_quote(fixed[1], others) } else { read_tiling(&fixed[1..], others) };
            Ok(Sample { way: way.map_err(|reason| format!("case `{}` {reason}", case.name))?, seconds: fixed[0] })
        };
        case.rows.iter().map(sample).collect()
    }
}

fn unknown(column: &str) -> String {
    format!("has the column `{column}`, which is no feature")
}

/// `fixed` has the clock, the blocks, the warps and the waves.
fn read_tiling<'a>(fixed: &[f64], values: impl Iterator<Item = (&'a str, f64)>) -> Result<Way, String> {
    let mut features = Box::new(Features { blocks: fixed[1], warps: fixed[2], waves: fixed[3], ..Features::default() });
    let mut other_seconds = 0.0;
    for (column, value) in values {
        match named::<Feature>(column) {
            Some(feature) => features.amounts[feature as usize] = value,
            None if column == OTHER_SECONDS => other_seconds = value,
            None => return Err(unknown(column)),
        }
    }
    Ok(Way::Tiling { features, other_seconds, clock: fixed[0] })
}

fn read_quote<'a>(price: f64, values: impl Iterator<Item = (&'a str, f64)>) -> Result<Way, String> {
    let (mut family, mut traits) = (None, Traits::default());
    for (column, value) in values {
        match (TRAITS.iter().position(|&name| name == column), FAMILIES.iter().find(|&&name| name == column)) {
            (Some(at), _) => traits[at] = value,
            (_, Some(&name)) => family = family.or((value > 0.0).then_some(name)),
            _ => return Err(unknown(column)),
        }
    }
    Ok(Way::Quote { family: family.ok_or("has a row of no family")?, price, traits })
}
