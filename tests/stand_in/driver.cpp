// A stand-in for libcuda, for tests only. It has the calls that crates/gpu makes, and is strict:
// a stream's work runs only when somebody waits for it, and new memory holds rubbish.
//
// STAND_IN_DEVICES and STAND_IN_MEMORY set the number of devices and the bytes that one has.

#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"

// That of the module which was translated into this library, such as 89 for sm_89.
extern "C" int CAPABILITY;

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    NOT_SUPPORTED = 801,
};

using Stream = std::vector<std::function<void()>>;

struct Module {
    std::string ptx;
};

size_t setting(const char* name, size_t otherwise) {
    const char* text = getenv(name);
    return text ? strtoull(text, nullptr, 10) : otherwise;
}

struct Memory {
    std::map<const char*, size_t> sizes;
    size_t used = 0;

    bool holds(const void* pointer, size_t bytes) const {
        auto after = sizes.upper_bound((const char*)pointer);
        if (after == sizes.begin()) return false;
        --after;
        return (const char*)pointer + bytes <= after->first + after->second;
    }

    Result allocate(void** pointer, size_t bytes, size_t limit) {
        if (bytes == 0) return INVALID_VALUE;
        if (used + bytes > limit || posix_memalign(pointer, 256, bytes)) return OUT_OF_MEMORY;
        memset(*pointer, 0xa5, bytes);
        used += sizes[(const char*)*pointer] = bytes;
        return SUCCESS;
    }

    Result release(void* pointer) {
        auto found = sizes.find((const char*)pointer);
        if (found == sizes.end()) fault("memory was freed that was not allocated");
        used -= found->second;
        sizes.erase(found);
        free(pointer);
        return SUCCESS;
    }
};

std::mutex one_at_a_time;
Memory device, pinned;
thread_local void* current_context;

Result enqueue(bool is_valid, Stream* stream, std::function<void()> work) {
    if (!is_valid || !stream) return INVALID_VALUE;
    stream->push_back(std::move(work));
    return SUCCESS;
}

// The translated kernels add themselves as the library loads, perhaps before this file's globals exist.
std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

}  // namespace

bool add_kernel(const char* name, const Kernel& kernel) { return kernels().emplace(name, kernel).second; }

#define API extern "C" __attribute__((visibility("default"))) Result
#define IN_CONTEXT                                 \
    if (!current_context) return INVALID_CONTEXT; \
    std::lock_guard<std::mutex> lock(one_at_a_time)

API cuInit(unsigned) { return setting("STAND_IN_DEVICES", 1) ? SUCCESS : NO_DEVICE; }
API cuGetErrorName(Result, const char**) { return INVALID_VALUE; }
API cuDeviceGet(int* found, int ordinal) { return (*found = ordinal) == 0 ? SUCCESS : INVALID_VALUE; }
API cuDeviceGetName(char* name, int room, int) { return strncpy(name, "stand-in (no GPU)", room), SUCCESS; }
API cuDevicePrimaryCtxRetain(void** context, int) { return *context = &device, SUCCESS; }
API cuCtxSetCurrent(void* context) { return current_context = context, SUCCESS; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
    const int MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76;
    switch (attribute) {
        case MULTIPROCESSORS: return *value = 1, SUCCESS;
        case CAPABILITY_MAJOR: return *value = CAPABILITY / 10, SUCCESS;
        case CAPABILITY_MINOR: return *value = CAPABILITY % 10, SUCCESS;
        default: return NOT_SUPPORTED;
    }
}

API cuDevicePrimaryCtxRelease_v2(int) {
    if (device.used || pinned.used) fault("memory was never freed");
    return SUCCESS;
}

API cuModuleLoadData(Module** module, const char* ptx) {
    IN_CONTEXT;
    if (!strstr(ptx, ".version")) return INVALID_PTX;
    bool is_ours = strstr(ptx, ".entry df11_decode(");
    if (is_ours && !strstr(ptx, (".target sm_" + std::to_string(CAPABILITY)).c_str())) {
        fault("the module that was loaded is not the one for this GPU");
    }
    *module = new Module{ptx};
    return SUCCESS;
}

API cuModuleUnload(Module* module) { return delete module, SUCCESS; }

API cuModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
    IN_CONTEXT;
    if (module->ptx.find(std::string(".entry ") + name + "(") == module->ptx.npos) return NOT_FOUND;
    return *kernel = &kernels().at(name), SUCCESS;
}

API cuMemAlloc_v2(void** pointer, size_t bytes) {
    IN_CONTEXT;
    return device.allocate(pointer, bytes, setting("STAND_IN_MEMORY", 128 << 20));
}

API cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
    IN_CONTEXT;
    return pinned.allocate(pointer, bytes, 128 << 20);
}

API cuMemFree_v2(void* pointer) {
    IN_CONTEXT;
    return device.release(pointer);
}

API cuMemFreeHost(void* pointer) {
    IN_CONTEXT;
    return pinned.release(pointer);
}

API cuStreamCreate(Stream** stream, unsigned) {
    IN_CONTEXT;
    return *stream = new Stream, SUCCESS;
}

API cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }

API cuStreamSynchronize(Stream* stream) {
    IN_CONTEXT;
    for (auto& work : *stream) work();
    stream->clear();
    return SUCCESS;
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    IN_CONTEXT;
    return enqueue(device.holds(to, bytes) && pinned.holds(from, bytes), stream, [=] { memcpy(to, from, bytes); });
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    IN_CONTEXT;
    return enqueue(pinned.holds(to, bytes) && device.holds(from, bytes), stream, [=] { memcpy(to, from, bytes); });
}

API cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    IN_CONTEXT;
    return enqueue(device.holds(to, bytes) && device.holds(from, bytes), stream, [=] { memcpy(to, from, bytes); });
}

API cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
    IN_CONTEXT;
    return enqueue(device.holds(to, bytes), stream, [=] { memset(to, value, bytes); });
}

API cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream* stream, void** arguments, void**) {
    IN_CONTEXT;
    bool is_flat = blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1;
    shared += kernel->static_shared;
    bool fits = blocks > 0 && blocks < 1u << 31 && threads > 0 && threads <= kernel->max_threads && shared <= SHARED_LIMIT;
    // A launch copies its arguments.
    std::vector<std::vector<char>> copies;
    for (size_t size : kernel->parameter_sizes) {
        char* argument = (char*)arguments[copies.size()];
        copies.emplace_back(argument, argument + size);
    }
    return enqueue(is_flat && fits, stream, [=]() mutable {
        std::vector<void*> pointers;
        for (auto& copy : copies) pointers.push_back(copy.data());
        run_grid(blocks, threads, shared, [&] { kernel->thread(pointers.data()); });
    });
}

API cuEventCreate(void** event, unsigned) { return *event = malloc(1), SUCCESS; }
API cuEventDestroy_v2(void* event) { return free(event), SUCCESS; }
API cuEventRecord(void*, Stream*) { return SUCCESS; }

// It has no clock, so that nothing it does can be mistaken for a measurement.
API cuEventElapsedTime(float*, void*, void*) { return NOT_SUPPORTED; }
