//! Finds adapters, opens them, and describes a device as plain data.

use std::sync::{Arc, LazyLock};

use wgpu::{DeviceType, Features};

use super::cut::Bounds;
use super::rates::{self, Rates};
use super::{Context, Wgpu};
use crate::backend::gpu::{Limits, Matrices};
use crate::backend::{Backend, Capabilities};
use crate::error::{Error, Result};
use crate::types::DType;

/// The optional features that kernels use.
const FEATURES: [Features; 4] = [Features::SHADER_F64, Features::SHADER_INT64, Features::SUBGROUP, MATRICES];

/// All that cooperative matrices need.
const MATRICES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);

/// Kernels are written for blocks of up to this many threads, which is WebGPU's default limit.
const THREADS: u32 = 256;

/// Every adapter that can run the kernels, the most capable first. wgpu's own environment variables apply.
static ADAPTERS: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| {
    let flags = wgpu::InstanceFlags::empty();
    let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    adapters.retain(|adapter| shortfall(&adapter.limits()).is_none());
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
});

/// Whether adapter 0 is a GPU, and not a program that imitates one.
pub(crate) fn has_hardware() -> bool {
    ADAPTERS.first().is_some_and(|adapter| adapter.get_info().device_type != DeviceType::Cpu)
}

/// Opens an adapter with all its limits.
pub(crate) fn open(index: usize) -> Result<Arc<dyn Backend>> {
    let adapter = ADAPTERS.get(index).ok_or_else(|| match ADAPTERS.len() {
        0 => unavailable("no adapter was found".into(), "Install your GPU's Vulkan, Metal or DX12 driver"),
        count => unavailable(format!("there is no adapter {index}, only {count}"), "`einfold devices` lists them"),
    })?;
    let wanted = FEATURES.into_iter().filter(|&feature| adapter.features().contains(feature));
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("einfold"),
        required_features: wanted.fold(Features::empty(), Features::union),
        // SAFETY: the only such feature is cooperative matrices. Kernels use them in a form that the adapter lists, in
        // uniform control flow, and on aligned places inside their own workgroup arrays.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        required_limits: adapter.limits(),
        ..Default::default()
    };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
        .map_err(|error| unavailable(error.to_string(), "Update the GPU's driver"))?;
    Ok(Arc::new(Wgpu::new(format!("wgpu:{index}"), device, queue)?))
}

fn unavailable(reason: String, remedy: &str) -> Error {
    Error::BackendUnavailable { backend: "wgpu", reason, remedy: remedy.into() }
}

/// The first limit that is too low for the kernels.
fn shortfall(limits: &wgpu::Limits) -> Option<String> {
    let needs = [
        ("max_compute_invocations_per_workgroup", limits.max_compute_invocations_per_workgroup, THREADS),
        ("max_compute_workgroup_size_x", limits.max_compute_workgroup_size_x, THREADS),
        ("max_compute_workgroup_storage_size", limits.max_compute_workgroup_storage_size, 16_352),
        ("max_compute_workgroups_per_dimension", limits.max_compute_workgroups_per_dimension, 64),
        ("max_storage_buffers_per_shader_stage", limits.max_storage_buffers_per_shader_stage, 6),
        ("max_storage_buffer_binding_size", limits.max_storage_buffer_binding_size.min(1 << 31) as u32, 1 << 14),
    ];
    let (name, has, needs) = needs.into_iter().find(|(_, has, needs)| has < needs)?;
    Some(format!("the device's {name} is {has}, but kernels need {needs}"))
}

impl Wgpu {
    /// The backend on a device, within the limits and the features that it was opened with.
    pub fn new(name: String, device: wgpu::Device, queue: wgpu::Queue) -> Result<Wgpu> {
        let (info, features, given) = (device.adapter_info(), device.features(), device.limits());
        if let Some(reason) = shortfall(&given) {
            return Err(unavailable(reason, "Request at least `wgpu::Limits::default()`"));
        }
        let memory = heap_size(&device);
        let (mut limits, bounds) = (limits(&info, features, &given, memory), bounds(&info, &given));
        let stored = rates::profile(&info, &limits).stored()?;
        stored.iter().for_each(|profile| rates::apply(profile, &mut limits));
        let mention = stored.map(|profile| profile.mention()).unwrap_or_default();
        let capabilities = Capabilities {
            name,
            description: describe(&info, features, &given, &limits) + &mention,
            total_memory: memory.unwrap_or(given.max_buffer_size.clamp(1 << 31, 1 << 34)) as usize,
            is_host: false,
            needs_alignment: true,
            unsupported: unsupported(&info, features),
        };
        Ok(Wgpu(Arc::new(Context::new(device, queue, capabilities, limits, bounds))))
    }
}

/// `memory` is the bytes of the device's own memory, if it tells them.
fn limits(info: &wgpu::AdapterInfo, features: Features, given: &wgpu::Limits, memory: Option<u64>) -> Limits {
    let Rates { multiprocessors, bandwidth, flops_32, flops_64 } = Rates::guess(info.device_type, memory);
    let subgroup = subgroup(info, features);
    let workgroup_memory = given.max_compute_workgroup_storage_size as usize;
    Limits {
        workgroup_memory,
        multiprocessor_memory: 4 * workgroup_memory,
        threads: given.max_compute_invocations_per_workgroup.min(given.max_compute_workgroup_size_x) as usize,
        subgroup,
        matrices: subgroup.filter(|_| features.contains(MATRICES)).and_then(|threads| matrices(info, threads)),
        multiprocessors,
        bandwidth,
        flops_32,
        flops_64,
        launch_seconds: 8e-6,
        wide_indices: false,
        buffers: given.max_storage_buffers_per_shader_stage as usize,
        narrow_stores: false,
        has_watchdog: info.device_type != DeviceType::Cpu,
        patch_cost: 0.01,
    }
}

/// The threads of a subgroup, if that number is fixed. For Metal wgpu reports the range of all GPUs that Macs have had, but
/// Apple's own always have 32.
fn subgroup(info: &wgpu::AdapterInfo, features: Features) -> Option<usize> {
    let is_apple = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple");
    let (least, most) = if is_apple { (32, 32) } else { (info.subgroup_min_size, info.subgroup_max_size) };
    (features.contains(Features::SUBGROUP) && least == most).then_some(least as usize)
}

/// The dtypes that a device lacks, each with the cause and any remedy.
fn unsupported(info: &wgpu::AdapterInfo, features: Features) -> Vec<(DType, String)> {
    let remedy = match info.backend {
        wgpu::Backend::Dx12 => ". On DX12 it needs Microsoft's dxcompiler.dll on the PATH; or set WGPU_BACKEND=vulkan",
        _ => "",
    };
    let needs = [
        (Features::SHADER_F64, "the wgpu feature SHADER_F64".to_owned(), [DType::F64, DType::C128]),
        (Features::SHADER_INT64, format!("the wgpu feature SHADER_INT64{remedy}"), [DType::I64, DType::U64]),
    ];
    let lacked = needs.into_iter().filter(|need| !features.contains(need.0));
    lacked.flat_map(|(_, cause, dtypes)| dtypes.map(|dtype| (dtype, cause.clone()))).collect()
}

/// The largest cooperative matrices that kernels can use. Only an adapter tells which it has, and not its devices.
fn matrices(info: &wgpu::AdapterInfo, threads: usize) -> Option<Matrices> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let forms = ADAPTERS.iter().find(|adapter| adapter.get_info() == *info)?.cooperative_matrix_properties();
    let has = |side: usize| {
        forms.iter().any(|form| {
            let square = [form.m_size, form.n_size, form.k_size] == [side as u32; 3];
            square && (form.ab_type, form.cr_type, form.saturating_accumulation) == (F16, F32, false)
        })
    };
    let side = [16, 8].into_iter().find(|&side| has(side) && (side..=side * side).contains(&threads))?;
    Some(Matrices { side, threads })
}

fn bounds(info: &wgpu::AdapterInfo, given: &wgpu::Limits) -> Bounds {
    let software = info.device_type == DeviceType::Cpu;
    let binding = given.max_storage_buffer_binding_size.min(given.max_buffer_size).min((1 << 31) - (1 << 26));
    Bounds {
        binding: binding as usize / 16 * 16,
        alignment: (given.min_storage_buffer_offset_alignment as usize).max(16),
        // Desktops reset a GPU after about two seconds, and a slow one takes fifty times the modelled time.
        seconds: if software { 1.0 } else { 0.02 },
        // Mesa's software driver silently ends a thread's loops after 65,535 turns in all.
        terms: if software { 1 << 14 } else { 1 << 30 },
    }
}

fn describe(info: &wgpu::AdapterInfo, features: Features, given: &wgpu::Limits, limits: &Limits) -> String {
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => "discrete",
        DeviceType::IntegratedGpu => "integrated",
        DeviceType::Cpu => "software",
        DeviceType::VirtualGpu | DeviceType::Other => "other",
    };
    let mut text = format!(
        "{} ({}, {kind}); bindings of {} MiB, {} KiB of workgroup memory, {} threads",
        info.name,
        info.backend,
        given.max_storage_buffer_binding_size >> 20,
        given.max_compute_workgroup_storage_size >> 10,
        given.max_compute_invocations_per_workgroup,
    );
    // Only what the kernels really use is listed.
    text.extend(features.contains(Features::SHADER_F64).then_some(", f64"));
    text.extend(features.contains(Features::SHADER_INT64).then_some(", i64"));
    text.extend(limits.subgroup.map(|threads| format!(", subgroups of {threads}")));
    text.extend(limits.matrices.map(|_| ", f16 matrices"));
    text
}

/// The largest heap of device memory, which only Vulkan tells.
#[cfg(any(windows, target_os = "linux"))]
fn heap_size(device: &wgpu::Device) -> Option<u64> {
    /// `VK_MEMORY_HEAP_DEVICE_LOCAL_BIT`
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are only read, while the guard keeps them alive.
    let memory = unsafe {
        let raw = device.as_hal::<wgpu::hal::api::Vulkan>()?;
        raw.shared_instance().raw_instance().get_physical_device_memory_properties(raw.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    heaps.map(|heap| heap.size).max()
}

#[cfg(not(any(windows, target_os = "linux")))]
fn heap_size(_: &wgpu::Device) -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(name: &str, backend: wgpu::Backend) -> wgpu::AdapterInfo {
        let usual = wgpu::AdapterInfo::new(DeviceType::IntegratedGpu, backend);
        wgpu::AdapterInfo { name: name.into(), subgroup_min_size: 4, subgroup_max_size: 64, ..usual }
    }

    #[test]
    fn a_device_lists_subgroups_only_where_kernels_get_them() {
        let given = wgpu::Limits::default();
        for (name, wanted) in [("Apple M2", Some(32)), ("AMD Radeon Pro 5500M", None)] {
            let info = info(name, wgpu::Backend::Metal);
            let limits = limits(&info, Features::SUBGROUP, &given, None);
            assert_eq!(limits.subgroup, wanted);
            assert_eq!(describe(&info, Features::SUBGROUP, &given, &limits).contains("subgroups"), wanted.is_some());
        }
    }

    #[test]
    fn dx12_says_how_to_get_64_bit_integers() {
        let lacked = unsupported(&info("any", wgpu::Backend::Dx12), Features::SHADER_F64);
        assert!(
            lacked.len() == 2
                && lacked.iter().all(|(dtype, cause)| dtype.is_integer() && cause.contains("dxcompiler.dll"))
        );
    }
}
