//! A timed route with what the model knows of it, and its form as a row of timings.

use crate::backend::cuda::correction::{self, FAMILIES, TRAITS, Traits};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::route::{Part, Route};
use crate::backend::cuda::tile::cost::{Feature, Features};
use crate::backend::cuda::tile::patch::{PREFIX as PATCH_PREFIX, cost as patch};
use crate::backend::cuda::tile::weights::{BUILT_IN, Weights};
use crate::backend::profile::terms::named;
use crate::backend::profile::timings::{Case, SECONDS};
use crate::program::{Estimate, Group};

/// The columns of a quote's own price, and of the modelled time of a tiling's copies and second pass.
const PRICE: &str = "price";
const OTHER_SECONDS: &str = "other_seconds";

/// The columns that every timing of a tiling has, and of a patching. The last tells the two apart.
const TILING_COLUMNS: [&str; 5] = [SECONDS, "clock", "blocks", "warps", "waves"];
const PATCHING_COLUMNS: [&str; 5] = [SECONDS, "clock", "blocks", "warps", "busy_warps"];

/// One of the choices that the model has for a product.
#[derive(Clone, Debug)]
pub(super) enum Way {
    /// One tiling among those of a quote.
    Tiling { features: Box<Features>, other_seconds: f64, clock: f64 },
    /// The same for the patch kernel.
    Patching { features: Box<patch::Features>, other_seconds: f64, clock: f64 },
    /// One quote, which runs on its best route.
    Quote { family: &'static str, price: f64, traits: Traits },
}

#[derive(Clone, Debug)]
pub(super) struct Sample {
    pub way: Way,
    pub seconds: f64,
}

/// The choices that a profile's weights make. Each has weights of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Quote,
    Tiling,
    Patching,
}

impl Kind {
    fn suffix(self) -> &'static str {
        [": quotes", ": tilings", ": patchings"][self as usize]
    }

    /// The name of the case that has a product's timings of this kind.
    pub fn case_of(self, product: &str) -> String {
        product.to_owned() + self.suffix()
    }

    /// The product of the case with this name, if that has this kind.
    pub fn product_of(self, case: &str) -> Option<&str> {
        case.strip_suffix(self.suffix())
    }

    pub fn of_weight(name: &str) -> Kind {
        let prefixes = [(correction::PREFIX, Kind::Quote), (PATCH_PREFIX, Kind::Patching)];
        prefixes.into_iter().find(|(prefix, _)| name.starts_with(prefix)).map_or(Kind::Tiling, |(_, kind)| kind)
    }
}

impl Way {
    pub fn kind(&self) -> Kind {
        match self {
            Way::Quote { .. } => Kind::Quote,
            Way::Tiling { .. } => Kind::Tiling,
            Way::Patching { .. } => Kind::Patching,
        }
    }

    /// The tiling or the patching of a route.
    pub fn kernel(route: &Route, clock: f64) -> Option<Way> {
        let beside = |seconds: f64| (route.estimate.seconds - seconds).max(0.0);
        route.parts.iter().find_map(|part| match part {
            Part::Tile(_, choice, _) => {
                let features = Features::clone(&choice.features).into();
                Some(Way::Tiling { features, other_seconds: beside(choice.seconds), clock })
            }
            Part::Patch(choice) => {
                let features = choice.features.clone().into();
                Some(Way::Patching { features, other_seconds: beside(choice.seconds), clock })
            }
            Part::Kernels(_) | Part::Library(_) => None,
        })
    }

    pub fn quote(group: &Group, estimate: &Estimate, hardware: &Hardware) -> Option<Way> {
        let family = FAMILIES.iter().find(|&&family| family == estimate.family)?;
        Some(Way::Quote { family, price: estimate.seconds, traits: correction::traits(group, estimate, hardware)? })
    }

    /// The time by which `weights` rank it.
    pub fn modelled(&self, weights: &Weights) -> f64 {
        match self {
            Way::Tiling { features, other_seconds, clock } => weights.seconds(features, *clock) + other_seconds,
            Way::Patching { features, other_seconds, clock } => weights.patch.seconds(features, *clock) + other_seconds,
            Way::Quote { family, price, traits } => price * weights.corrections.factor(family, || Some(*traits)),
        }
    }
}

impl Sample {
    /// Its values by name, less those that are 0. A quote has a 1 in the column of its family.
    pub fn row(&self) -> Vec<(String, f64)> {
        let mut values = Vec::new();
        let names = BUILT_IN.profile.weights.keys().filter_map(|name| Some(name.rsplit_once('.')?.1));
        match &self.way {
            Way::Tiling { features, other_seconds, clock } => {
                let Features { amounts, blocks, warps, waves } = **features;
                values.extend(TILING_COLUMNS.into_iter().zip([self.seconds, *clock, blocks, warps, waves]));
                values.push((OTHER_SECONDS, *other_seconds));
                values.extend(names.filter_map(|name| Some((name, amounts[named::<Feature>(name)? as usize]))));
            }
            Way::Patching { features, other_seconds, clock } => {
                let patch::Features { amounts, blocks, warps, busy_warps } = **features;
                values.extend(PATCHING_COLUMNS.into_iter().zip([self.seconds, *clock, blocks, warps, busy_warps]));
                values.push((OTHER_SECONDS, *other_seconds));
                values.extend(names.filter_map(|name| Some((name, amounts[named::<patch::Feature>(name)? as usize]))));
            }
            Way::Quote { family, price, traits } => {
                values.extend([(SECONDS, self.seconds), (PRICE, *price), (*family, 1.0)]);
                values.extend(TRAITS.into_iter().zip(*traits));
            }
        }
        values.into_iter().filter(|&(_, value)| value > 0.0).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub fn all_of(case: &Case) -> Result<Vec<Sample>, String> {
        let has = |name: &str| case.columns.iter().any(|column| column == name);
        let (fixed, read): (&[&str], Reader) = match () {
            _ if has(PRICE) => (&[SECONDS, PRICE], read_quote),
            _ if has(PATCHING_COLUMNS[4]) => (&PATCHING_COLUMNS, read_patching),
            _ => (&TILING_COLUMNS, read_tiling),
        };
        let at = fixed.iter().map(|column| case.positive(column)).collect::<Result<Vec<_>, _>>()?;
        let sample = |row: &Vec<f64>| {
            let others = case.columns.iter().map(String::as_str).zip(row.iter().copied());
            let others: Vec<_> = others.filter(|(column, _)| !fixed.contains(column)).collect();
            let fixed: Vec<f64> = at.iter().map(|&at| row[at]).collect();
            let way = read(&fixed[1..], &others);
            Ok(Sample { way: way.map_err(|reason| format!("case `{}` {reason}", case.name))?, seconds: fixed[0] })
        };
        case.rows.iter().map(sample).collect()
    }
}

fn unknown(column: &str) -> String {
    format!("has the column `{column}`, which is no feature")
}

/// The columns of a row that not every row of its kind has, with their values.
type Values<'a> = &'a [(&'a str, f64)];
/// Makes a way of the values that every row of its kind has, less the seconds, and of the others.
type Reader = fn(&[f64], Values<'_>) -> Result<Way, String>;

/// The amount of each feature, where `place` finds its index, and the modelled time beside the kernel.
fn read_amounts<const N: usize>(
    values: Values<'_>,
    place: fn(&str) -> Option<usize>,
) -> Result<([f64; N], f64), String> {
    let (mut amounts, mut other_seconds) = ([0.0; N], 0.0);
    for &(column, value) in values {
        match place(column) {
            Some(at) => amounts[at] = value,
            None if column == OTHER_SECONDS => other_seconds = value,
            None => return Err(unknown(column)),
        }
    }
    Ok((amounts, other_seconds))
}

fn read_tiling(fixed: &[f64], values: Values<'_>) -> Result<Way, String> {
    let (amounts, other_seconds) = read_amounts(values, |name| Some(named::<Feature>(name)? as usize))?;
    let features = Box::new(Features { amounts, blocks: fixed[1], warps: fixed[2], waves: fixed[3] });
    Ok(Way::Tiling { features, other_seconds, clock: fixed[0] })
}

fn read_patching(fixed: &[f64], values: Values<'_>) -> Result<Way, String> {
    let (amounts, other_seconds) = read_amounts(values, |name| Some(named::<patch::Feature>(name)? as usize))?;
    let features = Box::new(patch::Features { amounts, blocks: fixed[1], warps: fixed[2], busy_warps: fixed[3] });
    Ok(Way::Patching { features, other_seconds, clock: fixed[0] })
}

fn read_quote(fixed: &[f64], values: Values<'_>) -> Result<Way, String> {
    let (mut family, mut traits) = (None, Traits::default());
    for &(column, value) in values {
        match (TRAITS.iter().position(|&name| name == column), FAMILIES.iter().find(|&&name| name == column)) {
            (Some(at), _) => traits[at] = value,
            (_, Some(&name)) => family = family.or((value > 0.0).then_some(name)),
            _ => return Err(unknown(column)),
        }
    }
    Ok(Way::Quote { family: family.ok_or("has a row of no family")?, price: fixed[0], traits })
}
