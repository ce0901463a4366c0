/* The hash of dataserver_client/common/hashing.py, which is SplitMix64. */
#include "native.h"

#define GAMMA 0x9E3779B97F4A7C15u

static uint64_t mixed(uint64_t state) {
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9u;
    state = (state ^ state >> 27) * 0x94D049BB133111EBu;
    return state ^ state >> 31;
}

void draw_uniforms(uint64_t counter, uint64_t key, uint8_t *into, Size step, Size count) {
    uint64_t stream = mixed(counter * GAMMA + key);
    for (Size i = 0; i < count; i++) {
        double drawn = (double)(int64_t)(mixed((stream + i) * GAMMA) >> 11) * 0x1p-53;
        memcpy(into + i * step, &drawn, sizeof drawn);
    }
}
