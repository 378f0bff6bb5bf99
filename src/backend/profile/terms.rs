//! Weights that are named `resource.feature`: how much of a resource one unit of a kernel's feature takes.

use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

/// The variant with this name.
pub(crate) fn named<T: DeserializeOwned>(name: &str) -> Option<T> {
    T::deserialize(StrDeserializer::<Error>::new(name)).ok()
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Terms<Resource, Feature>(pub Vec<(Resource, Feature, f64)>);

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
