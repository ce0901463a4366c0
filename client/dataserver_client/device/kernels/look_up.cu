// The closing Normalize of the CPU route. It only moves bits, so it cannot round differently.

template <typename Item>
__device__ void look_up(Item *target, const unsigned char *source, const Item *table,
                        unsigned long long count, unsigned long long channels,
                        unsigned long long inner) {
    const unsigned long long stride = 1ull * gridDim.x * blockDim.x;
    for (auto i = 1ull * blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
        target[i] = table[i / inner % channels * 256 + source[i]];
}

#define LOOK_UP(name, Item)                                                                      \
    extern "C" __global__ void name(Item *target, const unsigned char *source, const Item *table, \
                                    unsigned long long count, unsigned long long channels,       \
                                    unsigned long long inner) {                                  \
        look_up(target, source, table, count, channels, inner);                                  \
    }

LOOK_UP(look_up_2, unsigned short)
LOOK_UP(look_up_4, unsigned int)
