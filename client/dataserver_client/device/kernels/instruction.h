/* One thing to do to one image. The C extension and the kernels both include this file, and
 * dataserver_client/common/instructions.py mirrors it. */
#ifndef DATASERVER_INSTRUCTION_H
#define DATASERVER_INSTRUCTION_H

/* A function whose source the C extension and the kernels share. */
#ifdef __CUDACC__
#define SHARED_FUNCTION static __device__ __forceinline__
#else
#define SHARED_FUNCTION static inline __attribute__((always_inline))
#endif

enum Opcode {
    OP_SKIP = 0,
    /* These move images about on a device. */
    OP_RESTORE = 1,
    OP_SAVE = 2,
    OP_STORE = 3,
    OP_COPY_OUT = 4,
    OP_CUT = 5,
    OP_RESAMPLE_ACROSS = 6,
    OP_RESAMPLE_DOWN = 7,
    OP_LOOK_UP = 8,
    OP_SUBTRACT_DIVIDE = 9,
    OP_SUBTRACT_SCALE = 10,
    OP_ROUND_TO_HALF = 11,
    /* augment_pixel.h documents these. */
    OP_BRIGHTNESS = 16,
    OP_CONTRAST = 17,
    OP_SATURATION = 18,
    OP_HUE = 19,
    OP_GRAY = 20,
    OP_SOLARIZE = 21,
    OP_SOLARIZE_ADD = 22,
    OP_POSTERIZE = 23,
    OP_INVERT = 24,
    OP_AUTOCONTRAST = 25,
    OP_EQUALIZE = 26,
    OP_SHARPNESS = 27,
    OP_GAUSSIAN_BLUR = 28,
    OP_BOX_BLUR = 29,
    OP_AFFINE = 30,
    OP_ERASE = 31,
};

typedef struct {
    int op;
    int width, height; /* of the result */
    int constant;      /* where its table or the like lies, in bytes from the packet's start */
    int ints[8];
    double reals[6];
} Instruction;

#endif
