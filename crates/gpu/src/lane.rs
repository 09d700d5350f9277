//! A lane is one CUDA stream, with the device memory and pinned host memory that its work reuses.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use bytemuck::Pod;
use ckptforge_engine::{Prepared, Result};

use crate::api::{Api, DeviceAddress, Handle, STREAM_NON_BLOCKING, Status, output};
use crate::driver::Context;
use crate::error::{Doing, GpuError};

/// The number of threads in a block, for all but some DF11 kernels.
pub(crate) const THREADS: u64 = 256;

/// The number of consecutive values that a thread takes in most kernels.
pub(crate) const RUN: u64 = 16;

/// Kernels move whole runs, of up to this many bytes, even at the end of a buffer.
const PADDING: usize = 128;

/// Device memory, valid until its lane is next reset.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    slot: usize,
    address: DeviceAddress,
    pub len: usize,
}

/// A kernel's parameter.
pub(crate) struct Argument {
    bytes: Vec<u8>,
    /// The size of the buffer that the argument points to. Speeds are computed from it.
    traffic: usize,
}

pub(crate) fn value<T: Pod>(value: T) -> Argument {
    Argument { bytes: bytemuck::bytes_of(&value).into(), traffic: 0 }
}

/// Passes the address of a buffer, or a null pointer for `None`.
pub(crate) fn pointer(buffer: impl Into<Option<Buffer>>) -> Argument {
    match buffer.into() {
        Some(buffer) => Argument { traffic: buffer.len, ..value(buffer.address) },
        None => value::<DeviceAddress>(0),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: u64,
    pub threads: u64,
    pub shared_bytes: u32,
}

impl Grid {
    /// Returns a grid for `count` items, of which each thread handles `per_thread`.
    pub fn covering(count: u64, per_thread: u64) -> Grid {
        Grid { blocks: count.div_ceil(per_thread * THREADS), threads: THREADS, shared_bytes: 0 }
    }
}

/// Work on the device, kept so that it can be run again and timed.
pub(crate) enum Step {
    Clear(Buffer),
    Copy { from: Buffer, to: Buffer },
    Launch { kernel: &'static CStr, grid: Grid, arguments: Vec<Argument> },
}

/// The name of a kernel, and the number of bytes that one launch reads and writes.
pub(crate) struct Traffic {
    pub kernel: String,
    pub bytes: usize,
}

impl Step {
    /// Describes a copy or a launch. Clearing a buffer is not reported.
    pub fn traffic(&self) -> Option<Traffic> {
        match self {
            Step::Clear(_) => None,
            Step::Copy { from, to } => Some(Traffic { kernel: "copy".into(), bytes: from.len + to.len }),
            Step::Launch { kernel, arguments, .. } => Some(Traffic {
                kernel: kernel.to_string_lossy().into(),
                bytes: arguments.iter().map(|argument| argument.traffic).sum(),
            }),
        }
    }
}

#[derive(Clone, Copy)]
struct Allocation<Address> {
    address: Address,
    capacity: usize,
}

/// The memory behind a buffer. Pinned host memory is allocated only once the buffer is uploaded or
/// downloaded.
#[derive(Default)]
struct Slot {
    device: Option<Allocation<DeviceAddress>>,
    pinned: Option<Allocation<*mut u8>>,
}

impl Slot {
    /// # Safety
    /// No queued work may use the slot.
    unsafe fn free(&mut self, api: &Api) {
        // SAFETY: both came from the driver, and are forgotten here. Nothing can be done about a failure.
        unsafe {
            let _ = self.device.take().map(|memory| (api.cuMemFree_v2)(memory.address));
            let _ = self.pinned.take().map(|memory| (api.cuMemFreeHost)(memory.address));
        }
    }
}

pub(crate) struct Lane {
    api: &'static Api,
    context: Arc<Context>,
    /// How many of the device's multiprocessors a launch should fill.
    pub multiprocessors: u64,
    stream: Handle,
    slots: Vec<Slot>,
    used: usize,
    pub steps: Vec<Step>,
}

// SAFETY: a lane owns its stream and memory, which are not tied to a thread.
unsafe impl Send for Lane {}

fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(PADDING)
}

impl Lane {
    pub fn new(context: Arc<Context>) -> Result<Lane> {
        context.bind()?;
        let api = context.api;
        // SAFETY: the call only writes its result.
        let stream = output(|stream| unsafe { (api.cuStreamCreate)(stream, STREAM_NON_BLOCKING) });
        let stream = stream.doing("making a stream")?;
        let multiprocessors = context.multiprocessors;
        Ok(Lane { api, context, multiprocessors, stream, slots: Vec::new(), used: 0, steps: Vec::new() })
    }

    /// Begins new work on the calling thread. Earlier buffers become invalid, and their memory is reused.
    pub fn reset(&mut self) -> Result<()> {
        self.context.bind()?;
        self.wait()?;
        self.used = 0;
        self.steps.clear();
        Ok(())
    }

    /// Resets the lane and frees its memory. Later buffers then have no spare capacity that could hide an
    /// overrun from the checks.
    pub fn release(&mut self) -> Result<()> {
        let waited = self.reset();
        // SAFETY: the stream has finished, or has failed for good.
        self.slots.drain(..).for_each(|mut slot| unsafe { slot.free(self.api) });
        waited
    }

    fn wait(&self) -> Result<(), GpuError> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { (self.api.cuStreamSynchronize)(self.stream) }.checked().doing("running the kernels")
    }

    /// Returns a buffer of `len` bytes with arbitrary contents.
    pub fn scratch(&mut self, len: usize) -> Result<Buffer> {
        self.slots.resize_with(self.slots.len().max(self.used + 1), Slot::default);
        let slot = &mut self.slots[self.used];
        let address = match slot.device {
            Some(Allocation { address, capacity }) if capacity >= padded(len) => address,
            // SAFETY: this slot has not been used since the stream last finished.
            _ => unsafe {
                slot.free(self.api);
                let address = output(|address| (self.api.cuMemAlloc_v2)(address, padded(len)))
                    .doing("allocating device memory")?;
                slot.device = Some(Allocation { address, capacity: padded(len) });
                address
            },
        };
        self.used += 1;
        Ok(Buffer { slot: self.used - 1, address, len })
    }

    pub fn zeros(&mut self, len: usize) -> Result<Buffer> {
        let buffer = self.scratch(len)?;
        self.enqueue(Step::Clear(buffer))?;
        Ok(buffer)
    }

    pub fn copy(&mut self, from: Buffer) -> Result<Buffer> {
        let to = self.scratch(from.len)?;
        self.enqueue(Step::Copy { from, to })?;
        Ok(to)
    }

    /// # Safety
    /// No queued work may use the buffer's pinned memory.
    unsafe fn pinned(&mut self, buffer: Buffer) -> Result<&mut [u8]> {
        let Slot { device, pinned } = &mut self.slots[buffer.slot];
        // SAFETY: the pinned memory is as large as the slot's device memory, is initialised, and is
        // borrowed with `self`.
        unsafe {
            if let (None, Some(Allocation { capacity, .. })) = (*pinned, *device) {
                let address = output(|address| (self.api.cuMemHostAlloc)(address, capacity, 0))
                    .doing("allocating pinned memory")?;
                address.write_bytes(0, capacity);
                *pinned = Some(Allocation { address, capacity });
            }
            let Allocation { address, capacity } = pinned.expect("a buffer's slot has device memory");
            Ok(&mut std::slice::from_raw_parts_mut(address, capacity)[..padded(buffer.len)])
        }
    }

    /// Uploads what `fill` writes. It writes straight into pinned memory, while earlier copies and kernels run.
    fn upload_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Buffer> {
        let buffer = self.scratch(len)?;
        let Lane { api, stream, .. } = *self;
        // SAFETY: the buffer is new.
        let pinned = unsafe { self.pinned(buffer) }?;
        fill(&mut pinned[..len])?;
        pinned[len..].fill(0);
        // SAFETY: both sides hold the padded length, and nothing writes the pinned memory until the
        // stream has finished.
        unsafe { (api.cuMemcpyHtoDAsync_v2)(buffer.address, pinned.as_ptr(), pinned.len(), stream) }
            .checked()
            .doing("copying to the device")?;
        Ok(buffer)
    }

    pub fn upload(&mut self, values: &[impl Pod]) -> Result<Buffer> {
        self.upload_with(size_of_val(values), |pinned| {
            pinned.copy_from_slice(bytemuck::cast_slice(values));
            Ok(())
        })
    }

    /// `len` bytes of `tensor` from `offset` on, with zeros for any past its end.
    pub fn read(&mut self, tensor: &Prepared, offset: u64, len: usize) -> Result<Buffer> {
        self.upload_with(len, |pinned| {
            let stored = tensor.spec().bytes().saturating_sub(offset).min(len as u64);
            let (stored, beyond) = pinned.split_at_mut(stored as usize);
            beyond.fill(0);
            tensor.read_into(offset, stored)
        })
    }

    /// Waits for the queued work, and then copies the buffer to the host.
    pub fn download<T: Pod>(&mut self, buffer: Buffer) -> Result<Vec<T>> {
        let Lane { api, stream, .. } = *self;
        self.wait()?;
        // SAFETY: the stream is idle before the copy, and again before its result is read.
        unsafe {
            let pinned = &mut self.pinned(buffer)?[..buffer.len];
            (api.cuMemcpyDtoHAsync_v2)(pinned.as_mut_ptr(), buffer.address, pinned.len(), stream)
                .checked()
                .and_then(|()| (api.cuStreamSynchronize)(stream).checked())
                .doing("copying from the device")?;
            Ok(bytemuck::pod_collect_to_vec(pinned))
        }
    }

    /// # Safety
    /// `arguments` must match the kernel's parameters, and each buffer must be as large as the kernel assumes.
    pub unsafe fn launch(
        &mut self,
        kernel: &'static CStr,
        grid: Grid,
        arguments: impl Into<Vec<Argument>>,
    ) -> Result<()> {
        self.enqueue(Step::Launch { kernel, grid, arguments: arguments.into() })
    }

    fn enqueue(&mut self, step: Step) -> Result<()> {
        self.start(&step)?;
        self.steps.push(step);
        Ok(())
    }

    fn start(&self, step: &Step) -> Result<(), GpuError> {
        let Lane { api, stream, .. } = *self;
        match step {
            // SAFETY: the buffer holds its padded length.
            Step::Clear(buffer) => unsafe {
                (api.cuMemsetD8Async)(buffer.address, 0, padded(buffer.len), stream)
                    .checked()
                    .doing("clearing")
            },
            // SAFETY: both buffers have the same length.
            Step::Copy { from, to } => unsafe {
                (api.cuMemcpyDtoDAsync_v2)(to.address, from.address, from.len, stream)
                    .checked()
                    .doing("copying")
            },
            Step::Launch { kernel, grid, arguments } => {
                let mut pointers: Vec<*mut c_void> =
                    arguments.iter().map(|argument| argument.bytes.as_ptr().cast_mut().cast()).collect();
                // The driver refuses a grid that is too large.
                let blocks = u32::try_from(grid.blocks).unwrap_or(u32::MAX);
                let threads = grid.threads as u32;
                let shared = grid.shared_bytes;
                // SAFETY: the caller of `launch` vouched for the arguments, which the driver only reads.
                let launch = |function| unsafe {
                    let pointers = pointers.as_mut_ptr();
                    let extra = std::ptr::null_mut();
                    (api.cuLaunchKernel)(
                        function, blocks, 1, 1, threads, 1, 1, shared, stream, pointers, extra,
                    )
                    .checked()
                };
                self.context.function(kernel).and_then(launch).doing(&format!("launching {kernel:?}"))
            }
        }
    }

    /// Runs the steps again, and returns the seconds that each took. Returns `None` if the driver has no
    /// clock.
    pub fn time_steps(&self) -> Result<Option<Vec<f64>>> {
        const TIMING: &str = "timing the kernels";
        // An untimed run keeps the device busy, so that the first interval does not include waiting for the
        // host.
        self.steps.iter().try_for_each(|step| self.start(step))?;
        let mut events = vec![Event::now(self).doing(TIMING)?];
        for step in &self.steps {
            self.start(step)?;
            events.push(Event::now(self).doing(TIMING)?);
        }
        self.wait()?;
        let between = |pair: &[Event]| {
            // SAFETY: both events were recorded, and have happened.
            output(|millis| unsafe { (self.api.cuEventElapsedTime)(millis, pair[0].handle, pair[1].handle) })
        };
        match events.windows(2).map(|pair| between(pair).map(|millis| f64::from(millis) / 1e3)).collect() {
            Err(Status::NOT_SUPPORTED) => Ok(None),
            seconds => Ok(Some(seconds.doing(TIMING)?)),
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        let _ = self.release();
        // SAFETY: the stream is not used again.
        let _ = unsafe { (self.api.cuStreamDestroy_v2)(self.stream) };
    }
}

/// A CUDA event, which records when the stream reaches it.
struct Event {
    api: &'static Api,
    handle: Handle,
}

impl Event {
    fn now(lane: &Lane) -> Result<Event, Status> {
        let api = lane.api;
        // SAFETY: the call only writes its result.
        let event = Event { api, handle: output(|event| unsafe { (api.cuEventCreate)(event, 0) })? };
        // SAFETY: the event and the stream are both alive.
        unsafe { (api.cuEventRecord)(event.handle, lane.stream) }.checked().map(|()| event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is not used again.
        let _ = unsafe { (self.api.cuEventDestroy_v2)(self.handle) };
    }
}
