//! The calls of CUDA's driver API that this crate makes, looked up at run time.
//!
//! The cudarc crate would serve, but it prefers `libcuda.so`, which may be a toolkit's stub that hides the driver.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::sync::LazyLock;

use libloading::Library;

/// The name under which NVIDIA's driver installs its library.
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

pub(crate) const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub(crate) const ATTRIBUTE_CAPABILITY_MAJOR: c_int = 75;
pub(crate) const ATTRIBUTE_CAPABILITY_MINOR: c_int = 76;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;

pub(crate) type Device = c_int;
pub(crate) type DeviceAddress = u64;
/// A context, module, function, stream or event.
pub(crate) type Handle = *mut c_void;

/// What a call returns: a `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[repr(transparent)]
pub(crate) struct Status(c_uint);

impl Status {
    const SUCCESS: Status = Status(0);
    pub const OUT_OF_MEMORY: Status = Status(2);
    pub const STUB_LIBRARY: Status = Status(34);
    pub const NO_DEVICE: Status = Status(100);
    pub const INVALID_IMAGE: Status = Status(200);
    pub const INVALID_PTX: Status = Status(218);
    pub const NOT_FOUND: Status = Status(500);
    pub const NOT_SUPPORTED: Status = Status(801);

    pub fn checked(self) -> Result<(), Status> {
        if self == Status::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: the call only writes its result.
        match API.as_ref().map(|api| output(|name| unsafe { (api.cuGetErrorName)(*self, name) })) {
            // SAFETY: the name is a static string in the driver, which stays loaded.
            Ok(Ok(name)) => formatter.write_str(&unsafe { CStr::from_ptr(name) }.to_string_lossy()),
            _ => write!(formatter, "CUDA error {}", self.0),
        }
    }
}

/// Makes a call that returns its result through a pointer.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T, Status> {
    let mut result = T::default();
    call(&raw mut result).checked().map(|()| result)
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error("no CUDA driver was found: install NVIDIA's, or work without a GPU (--device cpu)")]
    NoDriver,
    #[error("the CUDA driver lacks {0}: install one for CUDA 12.1 or later")]
    OldDriver(&'static str),
}

static API: LazyLock<Result<Api, LoadError>> = LazyLock::new(Api::look_up);

/// Loads the driver, once for the process.
pub(crate) fn load() -> Result<&'static Api, LoadError> {
    API.as_ref().map_err(|error| *error)
}

macro_rules! calls {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $(pub $name: unsafe extern "system" fn($($parameter: $type),*) -> Status,)*
            _library: Library,
        }

        impl Api {
            fn look_up() -> Result<Api, LoadError> {
                // SAFETY: this runs the library's initialisers, as any use of CUDA does.
                let library = unsafe { Library::new(LIBRARY) }.map_err(|_| LoadError::NoDriver)?;
                // SAFETY: the types are those of cuda.h, and the library lives as long as the pointers.
                unsafe {
                    Ok(Api {
                        $($name: *library
                            .get(stringify!($name))
                            .map_err(|_| LoadError::OldDriver(stringify!($name)))?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

calls! {
    cuInit(flags: c_uint);
    cuGetErrorName(status: Status, name: *mut *const c_char);
    cuDeviceGet(device: *mut Device, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, room: c_int, device: Device);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: Device);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: Device);
    cuDevicePrimaryCtxRelease_v2(device: Device);
    cuCtxSetCurrent(context: Handle);
    cuModuleLoadData(module: *mut Handle, ptx: *const c_char);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuModuleUnload(module: Handle);
    cuMemAlloc_v2(address: *mut DeviceAddress, bytes: usize);
    cuMemFree_v2(address: DeviceAddress);
    cuMemHostAlloc(address: *mut *mut u8, bytes: usize, flags: c_uint);
    cuMemFreeHost(address: *mut u8);
    cuMemcpyHtoDAsync_v2(to: DeviceAddress, from: *const u8, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: DeviceAddress, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: DeviceAddress, from: DeviceAddress, bytes: usize, stream: Handle);
    cuMemsetD8Async(to: DeviceAddress, value: u8, bytes: usize, stream: Handle);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamSynchronize(stream: Handle);
    cuStreamDestroy_v2(stream: Handle);
    cuLaunchKernel(
        function: Handle,
        blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint,
        shared_bytes: c_uint, stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
    cuEventDestroy_v2(event: Handle);
}
