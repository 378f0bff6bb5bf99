//! Compiles kernels, once each.

use std::sync::Arc;

use super::context::Context;
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::print::wgsl;
use crate::cache::Cache;
use crate::error::{Error, Result};

/// How many pipelines the cache holds. Plans keep their own alive.
const CAPACITY: usize = 512;

#[cfg(test)]
thread_local! {
    /// The kernels of which this thread has made pipelines.
    pub(super) static BUILT: std::cell::RefCell<Vec<Kernel>> = const { std::cell::RefCell::new(Vec::new()) };
}

pub(super) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub(super) struct Pipelines(Cache<Kernel, Arc<Pipeline>>);

impl Default for Pipelines {
    fn default() -> Pipelines {
        Pipelines(Cache::new(CAPACITY))
    }
}

impl Context {
    pub(super) fn pipeline(&self, kernel: &Kernel) -> Result<Arc<Pipeline>> {
        let make = || self.pipelines.0.get_or_make(kernel.clone(), |kernel| Ok((Arc::new(self.build(kernel)?), 1)));
        self.pipelines.0.get(kernel).map_or_else(make, Ok)
    }

    fn build(&self, kernel: &Kernel) -> Result<Pipeline> {
        #[cfg(test)]
        BUILT.with_borrow_mut(|built| built.push(kernel.clone()));
        let has_int64 = self.device.features().contains(wgpu::Features::SHADER_INT64);
        let unrolls = self.device.adapter_info().device_type != wgpu::DeviceType::Cpu;
        self.compile(kernel, wgsl::source(kernel, wgsl::Target { has_int64, unrolls }))
    }

    /// `source` is the text of `kernel`.
    pub(super) fn compile(&self, kernel: &Kernel, source: String) -> Result<Pipeline> {
        let (device, label) = (&self.device, Some(kernel.name));
        let _span = tracing::debug_span!("compile", kernel = kernel.name).entered();
        tracing::trace!(source);
        let storage =
            kernel.buffers.iter().map(|buffer| wgpu::BufferBindingType::Storage { read_only: !buffer.written });
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<_> =
            (0..).zip([wgpu::BufferBindingType::Uniform].into_iter().chain(storage)).map(entry).collect();
        let mut messages = Vec::new();
        let built = self.scoped(|| {
            let text = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
            // SAFETY: generated kernels end, never divide by zero, and address only what their step does, which was
            // checked against each buffer.
            let module = unsafe { device.create_shader_module_trusted(text, wgpu::ShaderRuntimeChecks::unchecked()) };
            messages = pollster::block_on(module.get_compilation_info()).messages;
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
            let groups =
                wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
            let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Pipeline { raw, layout }
        });
        built.map_err(|error| Error::Compilation {
            kernel: kernel.name.into(),
            log: messages.iter().fold(error.to_string(), |log, line| log + &line.message),
        })
    }
}
