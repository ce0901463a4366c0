"""The closing Normalize. It only moves bits, so it needs no header and cannot round differently."""

THREADS = 256
MAX_BLOCKS = 1 << 14

# By the size of the table's items.
NAMES = {2: "look_up_2", 4: "look_up_4"}

SOURCE = r"""
typedef unsigned long long u64;

template <typename Item>
__device__ void look_up(Item* target, const unsigned char* source, const Item* table,
                        u64 count, u64 channels, u64 inner) {
    const u64 stride = (u64)gridDim.x * blockDim.x;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
        target[i] = table[i / inner % channels * 256 + source[i]];
}

extern "C" __global__ void look_up_2(unsigned short* target, const unsigned char* source,
                                     const unsigned short* table,
                                     u64 count, u64 channels, u64 inner) {
    look_up(target, source, table, count, channels, inner);
}

extern "C" __global__ void look_up_4(unsigned int* target, const unsigned char* source,
                                     const unsigned int* table,
                                     u64 count, u64 channels, u64 inner) {
    look_up(target, source, table, count, channels, inner);
}
"""
