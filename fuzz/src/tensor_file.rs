//! Any bytes are refused, or give a tensor no larger than they could hold.

use std::io::Cursor;

use crate::files::{Wanted, decode};

pub fn check(bytes: &[u8]) {
    for wanted in [None, Some("matrix"), Some("mask")].map(Wanted::One).into_iter().chain([Wanted::Numbered(2)]) {
        match decode(Cursor::new(bytes), wanted) {
            Ok(tensors) => {
                let inflation = if bytes.starts_with(b"PK") { 1032 } else { 1 };
                assert!(tensors.iter().all(|tensor| tensor.to_bytes().unwrap().len() <= bytes.len() * inflation));
            }
            Err(failure) => assert_eq!(failure.status(), 2, "{failure}"),
        }
    }
}
