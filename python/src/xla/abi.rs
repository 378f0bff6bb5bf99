//! The part of XLA's foreign function interface that the handler uses, as `xla/ffi/api/c_api.h` lays it out.
//!
//! Each structure there starts with its own size and a list of extensions, and later versions only add to its end.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use einfold::DType;

/// The version of the interface that these layouts follow.
pub const VERSION: (c_int, c_int) = (0, 3);
pub const METADATA_EXTENSION: c_int = 1;
pub const STRING_ATTRIBUTE: c_int = 4;
pub const INVALID_ARGUMENT: c_int = 3;
pub const RESOURCE_EXHAUSTED: c_int = 8;
pub const INTERNAL: c_int = 13;

/// The numbers of `XLA_FFI_DataType`.
pub const DTYPES: [(c_int, DType); 17] = [
    (1, DType::Bool),
    (2, DType::I8),
    (3, DType::I16),
    (4, DType::I32),
    (5, DType::I64),
    (6, DType::U8),
    (7, DType::U16),
    (8, DType::U32),
    (9, DType::U64),
    (10, DType::F16),
    (11, DType::F32),
    (12, DType::F64),
    (15, DType::C64),
    (16, DType::BF16),
    (18, DType::C128),
    (19, DType::F8E5M2),
    (20, DType::F8E4M3),
];

/// An `XLA_FFI_Error`, or null for success.
pub type Status = *mut c_void;

/// A structure with the fields that all of them start with.
#[repr(C)]
pub struct Record<T> {
    size: usize,
    pub extension: *const Extension,
    pub fields: T,
}

impl<T> Record<T> {
    pub fn new(fields: T) -> Record<T> {
        Record { size: size_of::<Record<T>>(), extension: ptr::null(), fields }
    }
}

/// `XLA_FFI_Metadata_Extension`. Only an extension of that kind has the last field.
#[repr(C)]
pub struct Extension {
    size: usize,
    pub kind: c_int,
    next: *const Extension,
    pub metadata: *mut Metadata,
}

#[repr(C)]
pub struct Version {
    pub major: c_int,
    pub minor: c_int,
}

#[repr(C)]
pub struct Metadata {
    size: usize,
    pub version: Record<Version>,
    pub traits: u32,
}

#[repr(C)]
pub struct Buffer {
    pub dtype: c_int,
    pub data: *mut c_void,
    pub rank: i64,
    pub extents: *const i64,
}

#[repr(C)]
pub struct Bytes {
    pub start: *const u8,
    pub len: usize,
}

/// The arguments or the results, all of which are buffers.
#[repr(C)]
pub struct Buffers {
    pub count: i64,
    kinds: *const c_int,
    pub buffers: *const *const Record<Buffer>,
}

#[repr(C)]
pub struct Attributes {
    pub count: i64,
    pub kinds: *const c_int,
    pub names: *const *const Bytes,
    pub values: *const *const Bytes,
}

#[repr(C)]
pub struct CallFrame {
    pub api: *const Record<Api>,
    pub context: *mut c_void,
    stage: c_int,
    pub arguments: Record<Buffers>,
    pub results: Record<Buffers>,
    pub attributes: Record<Attributes>,
}

#[repr(C)]
pub struct NewError {
    pub message: *const c_char,
    pub code: c_int,
}

/// The arguments of a function that reads one value from the context.
#[repr(C)]
pub struct Query<T> {
    pub context: *mut c_void,
    pub answer: T,
}

#[repr(C)]
pub struct Allocate {
    pub context: *mut c_void,
    pub bytes: usize,
    pub alignment: usize,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct Free {
    pub context: *mut c_void,
    pub bytes: usize,
    pub data: *mut c_void,
}

pub type Function<T> = unsafe extern "C" fn(*mut Record<T>) -> Status;

/// XLA's table of functions. The arrays stand for those that the handler does not call.
#[repr(C)]
pub struct Api {
    pub version: Record<Version>,
    internal: *const c_void,
    pub create_error: Function<NewError>,
    errors_and_registration: [*const c_void; 3],
    pub stream: Function<Query<*mut c_void>>,
    types_and_state: [*const c_void; 4],
    pub allocate: Function<Allocate>,
    pub free: Function<Free>,
    threads_and_futures: [*const c_void; 6],
    pub device_ordinal: Function<Query<i32>>,
}
