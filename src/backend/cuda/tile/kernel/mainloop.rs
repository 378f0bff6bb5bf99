//! The main loop, which runs the loaders ahead of the MMA through a ring of stages.

use super::writer::Writer;
use crate::backend::cuda::tile::tiling::K;

impl Writer<'_> {
    pub(super) fn mainloop(&mut self) {
        let (tiling, storage) = (&self.spec.tiling, self.spec.storage());
        self.constants([("STAGES", tiling.stages), ("PREFETCH", tiling.prefetch()), ("RING_END", storage.epilogue)]);
        self.flags([("PADDED_DEPTH", tiling.padded(K) > tiling.sizes[K])]);
        self.text += include_str!("mainloop.cuh");
        if tiling.uses_tma() {
            let [own, others] = tiling.producer.unwrap_or_default();
            self.constants([
                ("BARRIERS", storage.mainloop),
                ("PRODUCER_REGISTERS", own),
                ("CONSUMER_REGISTERS", others),
            ]);
            self.text += concat!(include_str!("mbarrier.cuh"), include_str!("mainloop_tma.cuh"));
        } else {
            self.flags([("FETCHES_LATE", tiling.fetches_late), ("ASYNC_PROXY", tiling.math.is_warpgroup())]);
            self.text += include_str!("mainloop_multistage.cuh");
        }
    }
}
