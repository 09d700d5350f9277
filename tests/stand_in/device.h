// What the stand-in driver and the kernels that it runs know of each other.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

struct Index {
    unsigned x;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

// Says what a real device would not have survived, and ends the process.
[[noreturn]] void fault(const char* what);

// Runs `thread` for each thread of a grid.
void run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes, const std::function<void()>& thread);

void wait_for_block();

// Gives `value` to the warp, and returns the one that `lane` gave.
uint64_t exchange(uint64_t value, unsigned lane);

constexpr size_t SHARED_LIMIT = 48 << 10;

enum Access { READ, WRITE, ATOMIC };

// Tells shared memory that a new block starts, or that a block has passed a barrier.
void begin_block(unsigned shared_bytes);
void begin_phase();

// Checks one access to shared memory, and returns where its bytes are.
void* shared_at(uint32_t address, unsigned length, Access access);

struct Kernel {
    void (*thread)(void** arguments);
    std::vector<size_t> parameter_sizes;
    size_t max_threads, static_shared;
};

bool add_kernel(const char* name, const Kernel& kernel);
