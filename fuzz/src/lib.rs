//! What the fuzz targets share: the program's readers of files, and the tests' oracle and cases.

#[path = "../../src/bin/einfold/failure.rs"]
pub mod failure;
#[path = "../../src/bin/einfold/files/mod.rs"]
pub mod files;
#[path = "../../tests/suite/reference/mod.rs"]
pub mod reference;
