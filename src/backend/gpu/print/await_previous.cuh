// From sm_90 on, programmatic dependent launch lets a kernel start before the writes of the one ahead of it have landed.
// It must touch no device memory until this function returns. A compiler may move a load above the wait if it takes the
// data for constant, so no pointer is `__restrict__`, and no load is `__ldg`. No kernel lets the next start earlier
// still: that one's blocks would crowd onto the multiprocessors that are free first.
static __device__ __forceinline__ void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
