//! Loads the driver, opens the first device, and loads the kernels on it.

use std::ffi::CStr;

use cudarc::driver::DriverError;
use cudarc::driver::result::{self, ctx, device, module, primary_ctx};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use crate::error::{Doing, GpuError, PtxProblem};
use crate::official::OfficialPtx;

const PTX: &str = concat!(include_str!("../../../kernels/kernels.ptx"), "\0");

/// The name of dfloat11's kernel. Every other kernel comes from `kernels/kernels.ptx`.
pub(crate) const OFFICIAL: &CStr = c"decode";

/// The driver functions that this crate calls. cudarc panics if one is missing, so they are looked up first.
const CALLS: [&str; 26] = [
    "cuInit",
    "cuDeviceGet",
    "cuDeviceGetName",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxSetCurrent",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuModuleUnload",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemsetD8Async",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuStreamDestroy_v2",
    "cuLaunchKernel",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventElapsedTime",
    "cuEventDestroy_v2",
];

pub(crate) struct Context {
    pub name: String,
    pub multiprocessors: u64,
    device: sys::CUdevice,
    handle: sys::CUcontext,
    ours: Option<sys::CUmodule>,
    official: Option<sys::CUmodule>,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

fn load_driver() -> Result<(), GpuError> {
    // SAFETY: this runs the driver library's initialisers, as any use of CUDA does.
    let library = unsafe { sys::is_culib_present().then(|| sys::culib()) }.ok_or(GpuError::NoDriver)?;
    // SAFETY: the symbol is only looked up, and never called through this type.
    let is_missing = |call: &&str| unsafe { library.get::<*const ()>(call.as_bytes()) }.is_err();
    CALLS.into_iter().find(is_missing).map_or(Ok(()), |call| Err(GpuError::OldDriver(call)))
}

impl Context {
    pub fn open(official: Option<&OfficialPtx>) -> Result<Context, GpuError> {
        const OPENING: &str = "opening the device";
        load_driver()?;
        let device = result::init().and_then(|()| device::get(0)).doing(OPENING)?;
        let name = device::get_name(device).doing(OPENING)?;
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        // SAFETY: the device came from the driver.
        let multiprocessors =
            unsafe { device::get_attribute(device, attribute) }.doing(OPENING)?.max(1) as u64;
        // SAFETY: the device came from the driver.
        let handle = unsafe { primary_ctx::retain(device) }.doing(OPENING)?;
        let mut context = Context { name, multiprocessors, device, handle, ours: None, official: None };
        context.bind()?;
        // SAFETY: the text ends in a NUL byte.
        let ours = unsafe { module::load_data(PTX.as_ptr().cast()) };
        context.ours = Some(ours.map_err(|DriverError(code)| match code {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => GpuError::OutOfMemory("loading the kernels".into()),
            _ => GpuError::Unloadable(code),
        })?);
        if let Some(ptx) = official {
            // SAFETY: the text ends in a NUL byte.
            context.official = Some(match unsafe { module::load_data(ptx.text.as_ptr().cast()) } {
                Err(DriverError(CUresult::CUDA_ERROR_INVALID_PTX | CUresult::CUDA_ERROR_INVALID_IMAGE)) => {
                    return Err(ptx.refusal(PtxProblem::Uncompilable));
                }
                loaded => loaded.doing("loading the official kernel")?,
            });
        }
        Ok(context)
    }

    /// Makes this context current on the calling thread. Every other driver call needs that.
    pub fn bind(&self) -> Result<(), GpuError> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { ctx::set_current(self.handle) }.doing("choosing the device")
    }

    pub fn has_official(&self) -> bool {
        self.official.is_some()
    }

    pub fn function(&self, name: &CStr) -> Result<sys::CUfunction, DriverError> {
        let module = if name == OFFICIAL { self.official } else { self.ours };
        let module = module.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;
        // SAFETY: the module is loaded until `self` is dropped.
        unsafe { module::get_function(module, name.into()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        let _ = self.bind();
        // SAFETY: every lane holds a reference to the context, so no lane is left to use the modules.
        unsafe {
            for module in [self.ours, self.official].into_iter().flatten() {
                let _ = module::unload(module);
            }
            let _ = primary_ctx::release(self.device);
        }
    }
}
