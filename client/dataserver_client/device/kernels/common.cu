// What all the decoding kernels share. Each gives one thread block to each row of a batch.
//
// The files of a module are joined, so none includes another. They also compile as host code after
// emulator.h, and so may use only as much of CUDA as that file provides.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#ifdef __CUDACC__
#define KERNEL(threads, blocks_per_sm) \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
#define BLOCK_SHARED(Type, name) __shared__ Type name
#endif
#define DEVICE static __device__ __forceinline__

#define THREAD ((int)threadIdx.x)
#define THREADS ((int)blockDim.x)
#define EACH_ITEM(i, count) for (int i = THREAD; i < (count); i += THREADS)
// A warp takes 32 neighbours in a row, so that its loads and stores are merged.
#define EACH_PIXEL(x, y, width, height)                       \
    for (int y = THREAD / 32; y < (height); y += THREADS / 32) \
        for (int x = THREAD % 32; x < (width); x += 32)

// The client gives each row a line of a table, which is a Row followed by its Outputs.
struct Row {
    i64 packet, workspace;
};

struct Output {
    i64 offset;
    i64 width, height;  // of the array that takes it, which may be larger than the image
};

// Every decoding kernel takes the same arguments.
#define ROW_PARAMETERS \
    const u8 *packets, const u8 *table, u64 line_bytes, u8 *workspaces, u8 *outputs, int *statuses
#define ROW (*(const Row *)(table + blockIdx.x * line_bytes))

DEVICE int clamped(int value, int least, int most) { return min(max(value, least), most); }

DEVICE const Jpeg &jpeg_of(const Packet &packet) {
    return *(const Jpeg *)((const u8 *)&packet + packet.source);
}

DEVICE int blocks_per_mcu(const Jpeg &jpeg) { return jpeg.across * jpeg.down + jpeg.components - 1; }

DEVICE int kept_blocks(const Jpeg &jpeg) {
    return jpeg.kept_columns * jpeg.kept_rows * blocks_per_mcu(jpeg);
}

struct alignas(16) EightCoefficients {
    short values[8];
};
