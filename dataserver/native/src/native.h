/* What the extension's parts share. Only module*.c and arguments.h know Python, and they check
 * the arguments: the other parts rely on the conditions stated here. */
#ifndef DATASERVER_NATIVE_H
#define DATASERVER_NATIVE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#ifdef __x86_64__
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))
/* Picks `name##_avx2` or `name##_plain`. */
#define BEST(name) (use_avx2 ? name##_avx2 : name##_plain)
#else
#define HAVE_AVX2 0
#define BEST(name) name##_plain
#endif

extern bool use_avx2;

typedef ptrdiff_t Size;

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size magnitude(Size a) { return a < 0 ? -a : a; }
INLINE Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
INLINE Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

/* scratch.c: memory for one call. It comes from the stack while that lasts. */

#ifdef __SANITIZE_ADDRESS__
#define SCRATCH_ON_STACK 32 /* so that every piece gets its own guard zones */
#else
#define SCRATCH_ON_STACK (56 * 1024)
#endif

typedef struct {
    _Alignas(32) uint8_t stack[SCRATCH_ON_STACK];
    Size used;
    void *heap; /* the latest heap block; each begins with a pointer to the one before */
} Scratch;

void scratch_open(Scratch *scratch);
/* Uninitialised and aligned to 32 bytes, or NULL. */
void *scratch_take(Scratch *scratch, Size count, Size item);
void scratch_close(Scratch *scratch);

/* A strided image: `dy`, `dx` and `dc` are the bytes from one row, column, channel to the next. */
typedef struct {
    uint8_t *at;
    Size height, width, channels;
    Size dy, dx, dc;
} Image;

typedef struct {
    Image first;
    Size count, step, item;
} Batch;

INLINE Image image_of(const Batch *batch, Size index) {
    Image image = batch->first;
    image.at += index * batch->step;
    return image;
}

INLINE Image part_of(Image image, Size x, Size y, Size width, Size height) {
    image.at += y * image.dy + x * image.dx;
    image.width = width;
    image.height = height;
    return image;
}

INLINE void reverse_rows(Image *image) {
    image->at += (image->height - 1) * image->dy;
    image->dy = -image->dy;
}

INLINE void reverse_columns(Image *image) {
    image->at += (image->width - 1) * image->dx;
    image->dx = -image->dx;
}

INLINE void reverse_channels(Image *image) {
    image->at += (image->channels - 1) * image->dc;
    image->dc = -image->dc;
}

/* Mirrored horizontally if flips[0], and vertically if flips[1]. */
INLINE Image flipped(Image image, const uint8_t *flips) {
    if (flips[0])
        reverse_columns(&image);
    if (flips[1])
        reverse_rows(&image);
    return image;
}

/* copy.c: the images have one shape, which is not empty. */
void copy_image(Image source, Image target, Size item);
/* copy_avx2.c: for bytes, with the target's dx and dc not negative. False if it has no way. */
bool copy_bytes_avx2(const Image *source, const Image *target);

/* cut.c: nothing is empty, and corners are within FARTHEST_CORNER of zero. */
typedef enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_SYMMETRIC } Padding;
#define FARTHEST_CORNER ((int64_t)1 << 40)
void cut_window(Image source, Image target, Size item, int64_t x, int64_t y, Padding padding,
                uint8_t *fill);

/* draws.c: writes `count` doubles for one counter, `step` bytes apart. */
void draw_uniforms(uint64_t counter, uint64_t key, uint8_t *into, Size step, Size count);

/* levels.c: the batches have one shape, which is not empty. */
void look_up(const Batch *source, const uint8_t *table, const Batch *target);
void subtract_scale(const Batch *source, const Batch *mean, float scale, const Batch *target);

/* blend.c: the rows do not overlap. It returns how many of the first items it has blended. */
typedef enum { BLEND_FLOAT, BLEND_HALF, BLEND_BFLOAT } BlendType;
Size blend_row(uint8_t *target, const uint8_t *other, Size count, BlendType type, float own_weight,
               float other_weight);

/* polyphase.c: all items are floats. `weights` has `up` rows of `taps`, a multiple of the lanes. */
#define POLYPHASE_LANES 32
typedef struct {
    const uint8_t *source, *weights;
    uint8_t *target;
    Size count, taps, up, down, phase;
} Polyphase;
void polyphase(const Polyphase *job);

/* resize.c: the target is a non-empty window, at (x, y), of the source resized to width by
 * height. No side is over LONGEST_SIDE. False if memory ran out. */
typedef enum { NEAREST, BILINEAR, BICUBIC } Kernel;
#define LONGEST_SIDE (1 << 24)
bool resize_window(Image source, Image target, Size width, Size height, Size x, Size y,
                   Kernel kernel);

/* reading.c: each returns 0, an errno or DIFFERENT, and leaves the entry at fault in `culprit`. */
typedef struct {
    int64_t place; /* the offset in the file, or that of the file's name in `names` */
    int64_t size;
    uint8_t *into;
} Entry;
#define DIFFERENT (-1) /* the file is not as the caller described it */
/* Reorders the entries. */
int gather_entries(int fd, Entry *entries, Size count, Size *culprit);
int read_whole_files(int directory, const char *names, const Entry *entries,
                     const int64_t *times, Size count, Size *culprit);
typedef struct {
    uint64_t name; /* its offset in `names` */
    uint64_t inode, size, modified;
} FileState;
/* Each entry has a FileState, and those of one file come together. Overwrites the entries. */
int gather_from_files(const char *names, const FileState *files, Entry *entries, Size count,
                      Size *culprit);
/* Fills three numbers for each file, which are all -1 if it cannot be found. */
void stat_files(int directory, const char *names, const int64_t *starts, Size count, uint8_t *into);

/* jpeg_walk.c and jpeg_splice.c trust nothing. A result lives in `scratch`; its `at` is NULL if
 * there is none. */
typedef struct {
    const uint8_t *at;
    Size size;
} Span;
typedef struct {
    Size left, top, width, height;
} Box;
Span mark_jpeg(Span file, Scratch *scratch);
/* Moves the box to where it lies in the result. */
Span splice_jpeg(Span file, Span marks, Box *box, Scratch *scratch);

/* jpeg_pack.c trusts nothing either. The size is that of pack_jpeg's target, or else a reason. */
enum { PACK_PROGRESSIVE = -1, PACK_UNUSUAL = -2, PACK_LARGE = -3 };
Size packed_jpeg_size(Span file, Size width, Size height);
/* Returns the workspace that the box's blocks need, or -1 if the arguments do not fit together. */
Size pack_jpeg(Span file, Box box, uint8_t *target, Size room);

#endif
