//! Memory in the process's own address space.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ptr::NonNull;

/// A cache line, which is also the widest vector.
const LINE: usize = 64;

/// Bytes on the host, and what keeps them alive.
pub(crate) struct HostBuffer {
    start: NonNull<u8>,
    owner: Owner,
}

enum Owner {
    Allocator(Layout),
    Other(#[expect(dead_code, reason = "held for its destructor")] Box<dyn Any + Send + Sync>),
}

// SAFETY: the buffer owns its bytes, its owner is `Send + Sync`, and it hands out only a raw pointer.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    /// Uninitialised bytes, or `None` if the allocator has none.
    pub fn allocate(bytes: usize) -> Option<HostBuffer> {
        // Asking for more than `malloc`'s own alignment is slow, and only long runs gain by it.
        let layout = Layout::from_size_align(bytes.max(1), if bytes < 1024 { 16 } else { LINE }).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        Some(HostBuffer { start, owner: Owner::Allocator(layout) })
    }

    /// The bytes at `start`, which stay valid until `owner` is dropped.
    pub fn owned_by(start: NonNull<u8>, owner: Box<dyn Any + Send + Sync>) -> HostBuffer {
        HostBuffer { start, owner: Owner::Other(owner) }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Owner::Allocator(layout) = self.owner {
            // SAFETY: `allocate` got this pointer with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) }
        }
    }
}
