// CUDA's threads as fibers. One runs at a time, until it ends or meets a barrier or a shuffle.

#include <cstdio>
#include <cstdlib>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

// swapcontext makes a system call each time, and a model takes a hundred million switches.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
    .pushsection .text
    .hidden switch_stack
    .globl switch_stack
switch_stack:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .popsection
)");

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, SAVED_REGISTERS = 6;
// Not a power of two, or the stacks would all compete for the same cache lines.
constexpr unsigned STACK_WORDS = 8192 + 72;

enum Stop { ENDED = 1, AT_SHUFFLE = 2, AT_BARRIER = 4 };

alignas(16) void* stacks[MAX_THREADS][STACK_WORDS];
void *fibers[MAX_THREADS], *scheduler;
Stop last_stop;
const std::function<void()>* work;
// Two sets in turn, since a lane gives its next value before later lanes have read its last.
uint64_t given[2][WARP];
unsigned turn;

void stop(Stop why) {
    last_stop = why;
    switch_stack(&fibers[threadIdx.x], scheduler);
}

void fiber() {
    for (;;) {
        (*work)();
        stop(ENDED);
    }
}

Stop resume(unsigned thread) {
    if (!fibers[thread]) {
        stacks[thread][STACK_WORDS - 2] = (void*)fiber;
        fibers[thread] = &stacks[thread][STACK_WORDS - 2 - SAVED_REGISTERS];
    }
    threadIdx.x = thread;
    switch_stack(&scheduler, fibers[thread]);
    return last_stop;
}

unsigned run_warp(unsigned warp) {
    for (;; turn ^= 1) {
        unsigned stops = 0;
        for (unsigned lane = 0; lane < WARP; lane++) stops |= resume(warp * WARP + lane);
        if (!(stops & AT_SHUFFLE)) return stops;
        if (stops != AT_SHUFFLE) fault("only part of a warp reached a shuffle");
    }
}

void run_block() {
    for (unsigned stops = 0, warps = blockDim.x / WARP; stops != ENDED;) {
        stops = 0;
        begin_phase();
        // Both orders, so that a missing barrier has two chances to show.
        for (unsigned warp = 0; warp < warps; warp++) stops |= run_warp(blockIdx.x % 2 ? warps - 1 - warp : warp);
        if (stops == (ENDED | AT_BARRIER)) fault("only part of a block reached a barrier");
    }
}

}  // namespace

void fault(const char* what) {
    fprintf(stderr, "stand-in: %s\n", what);
    _Exit(86);
}

void wait_for_block() { stop(AT_BARRIER); }

uint64_t exchange(uint64_t value, unsigned lane) {
    uint64_t* set = given[turn];
    set[threadIdx.x % WARP] = value;
    stop(AT_SHUFFLE);
    return lane < WARP ? set[lane] : value;
}

void run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes, const std::function<void()>& thread) {
    if (threads % WARP) fault("blocks must be whole warps");
    gridDim.x = blocks;
    blockDim.x = threads;
    work = &thread;
    // Backwards, since nothing may depend on the order of blocks.
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
        begin_block(shared_bytes);
        run_block();
    }
}
