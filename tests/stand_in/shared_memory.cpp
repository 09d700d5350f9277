// The shared memory of a block. It remembers who last touched each byte, and so finds races in any order of threads.

#include "device.h"

namespace {

constexpr unsigned SEVERAL = ~0u;

// A phase is the time between two barriers.
uint64_t phase, first_phase;
unsigned size;
alignas(16) unsigned char bytes[SHARED_LIMIT];

struct Touch {
    uint64_t phase;
    unsigned thread;

    bool is_by_another() const { return phase == ::phase && thread != threadIdx.x; }
    void record() { *this = {::phase, is_by_another() ? SEVERAL : threadIdx.x}; }
};

Touch touches[SHARED_LIMIT][3];

}  // namespace

void begin_phase() { phase++; }

void begin_block(unsigned shared_bytes) {
    size = shared_bytes;
    first_phase = phase + 1;
}

void* shared_at(uint32_t address, unsigned length, Access access) {
    if (address % length) fault("an address in shared memory is not aligned");
    if ((uint64_t)address + length > size) fault("an address is outside shared memory");
    for (unsigned at = address; at < address + length; at++) {
        Touch* earlier = touches[at];
        if (access != WRITE && earlier[WRITE].phase < first_phase) fault("shared memory is read before it is written");
        for (Access other : {READ, WRITE, ATOMIC}) {
            if ((other != access || access == WRITE) && earlier[other].is_by_another()) fault("a race in shared memory");
        }
        earlier[access].record();
    }
    return bytes + address;
}
