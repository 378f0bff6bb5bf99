//! Every integration test, in one executable that needs no source tree. `docs/reliability.md` lists the environment
//! variables that it reads.

mod devices;
mod reference;

mod api;
mod errors;
mod grammar;
mod properties;
