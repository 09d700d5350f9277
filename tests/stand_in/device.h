// What the stand-in driver and the kernels that it runs know of each other.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

struct Index {
    unsigned x;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* dynamic_shared;

// Says what a real device would not have survived, and ends the process.
[[noreturn]] void fault(const char* what);

bool is_device_pointer(const void* pointer);

// Runs `thread` for each thread of a grid.
void run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes, const std::function<void()>& thread);

void wait_for_block();

// Gives `value` to the warp, and returns the one that `lane` gave.
uint64_t exchange(uint64_t value, unsigned lane);

struct Kernel {
    const char* name;
    // Copies the arguments, as a launch does, and returns the work of one thread.
    std::function<void()> (*bind)(void** arguments);
};

const Kernel* find_kernel(const char* name);
