//! A point in a device's queue.

use crate::error::Result;

/// Stands for all the work that was queued on a device before it was made. Any thread may ask, any number of times.
pub(crate) trait Fence: Send + Sync {
    /// Whether that work is done. It never blocks, and repeated calls alone are enough for the work to finish.
    fn is_done(&self) -> Result<bool>;

    /// Blocks until that work is done, without holding up other threads that queue more.
    fn wait(&self) -> Result<()>;
}
