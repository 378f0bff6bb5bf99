//! Weights that are named `resource.feature`: how much of a resource one unit of a kernel's feature takes.

use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

/// The variant with this name.
pub(crate) fn named<T: DeserializeOwned>(name: &str) -> Option<T> {
    T::deserialize(StrDeserializer::<Error>::new(name)).ok()
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Terms<Resource, Feature>(Vec<(Resource, Feature, f64)>);

impl<Resource, Feature> Default for Terms<Resource, Feature> {
    fn default() -> Self {
        Terms(Vec::new())
    }
}

impl<Resource: DeserializeOwned, Feature: DeserializeOwned> Terms<Resource, Feature> {
    /// `None` if `name` names no resource and feature.
    pub fn add(&mut self, name: &str, weight: f64) -> Option<()> {
        let (resource, feature) = name.split_once('.')?;
        self.0.push((named(resource)?, named(feature)?, weight));
        Some(())
    }
}

impl<Resource: Copy, Feature: Copy> Terms<Resource, Feature> {
    /// The cycles of each resource, by its `place`, for these amounts of the features.
    pub fn cycles<const N: usize>(&self, place: fn(Resource) -> usize, amount: impl Fn(Feature) -> f64) -> [f64; N] {
        let mut cycles = [0.0; N];
        self.0.iter().for_each(|&(resource, feature, weight)| cycles[place(resource)] += amount(feature) * weight);
        cycles
    }
}
