//! Opens the first device, and loads the kernels on it.

use std::ffi::CStr;

use crate::api::{self, Api, Device, Handle, Status, output};
use crate::error::{Doing, GpuError, PtxProblem};
use crate::official::OfficialPtx;

const SM_70_PTX: &str = concat!(include_str!("../../../kernels/sm_70.ptx"), "\0");

/// The same kernels, for GPUs that have instructions for FP8.
const SM_89_PTX: &str = concat!(include_str!("../../../kernels/sm_89.ptx"), "\0");

/// The name of dfloat11's kernel. Every other kernel comes from `kernels/`.
pub(crate) const OFFICIAL: &CStr = c"decode";

pub(crate) struct Context {
    pub api: &'static Api,
    pub name: String,
    pub multiprocessors: u64,
    /// The compute capability, such as 90 for sm_90.
    capability: i32,
    device: Device,
    handle: Handle,
    ours: Option<Handle>,
    official: Option<Handle>,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(official: Option<&OfficialPtx>) -> Result<Context, GpuError> {
        let mut context = Context::on_first_device(api::load()?).doing("opening the device")?;
        context.bind()?;
        let api = context.api;
        // SAFETY: every text ends in a NUL byte.
        let load = |text| output(|module| unsafe { (api.cuModuleLoadData)(module, text) });
        let ours = if context.capability >= 89 { SM_89_PTX } else { SM_70_PTX };
        context.ours = Some(load(ours.as_ptr().cast()).map_err(|status| match status {
            Status::OUT_OF_MEMORY => GpuError::OutOfMemory("loading the kernels".into()),
            _ => GpuError::Unloadable(status),
        })?);
        if let Some(ptx) = official {
            context.official = Some(match load(ptx.text.as_ptr().cast()) {
                Err(Status::INVALID_PTX | Status::INVALID_IMAGE) => {
                    return Err(ptx.refusal(PtxProblem::Uncompilable));
                }
                loaded => loaded.doing("loading the official kernel")?,
            });
        }
        Ok(context)
    }

    fn on_first_device(api: &'static Api) -> Result<Context, Status> {
        let mut name = [0u8; 256];
        // SAFETY: the device comes from the driver, and `name` has the room that the call is told of.
        unsafe {
            (api.cuInit)(0).checked()?;
            let device = output(|device| (api.cuDeviceGet)(device, 0))?;
            (api.cuDeviceGetName)(name.as_mut_ptr().cast(), name.len() as i32, device).checked()?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
            let attribute = |which| output(|value| (api.cuDeviceGetAttribute)(value, which, device));
            let multiprocessors = attribute(api::ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as u64;
            let major = attribute(api::ATTRIBUTE_CAPABILITY_MAJOR)?;
            let capability = 10 * major + attribute(api::ATTRIBUTE_CAPABILITY_MINOR)?;
            let handle = output(|context| (api.cuDevicePrimaryCtxRetain)(context, device))?;
            Ok(Context { api, name, multiprocessors, capability, device, handle, ours: None, official: None })
        }
    }

    /// Makes this context current on the calling thread. Every other driver call needs that.
    pub fn bind(&self) -> Result<(), GpuError> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { (self.api.cuCtxSetCurrent)(self.handle) }.checked().doing("choosing the device")
    }

    pub fn has_official(&self) -> bool {
        self.official.is_some()
    }

    pub fn function(&self, name: &CStr) -> Result<Handle, Status> {
        let module = if name == OFFICIAL { self.official } else { self.ours };
        let module = module.ok_or(Status::NOT_FOUND)?;
        // SAFETY: the module is loaded until `self` is dropped.
        output(|function| unsafe { (self.api.cuModuleGetFunction)(function, module, name.as_ptr()) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        let _ = self.bind();
        // SAFETY: every lane holds a reference to the context, so no lane is left to use the modules.
        unsafe {
            for module in [self.ours, self.official].into_iter().flatten() {
                let _ = (self.api.cuModuleUnload)(module);
            }
            let _ = (self.api.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}
