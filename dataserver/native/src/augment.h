/* What the loops for instructions share. They are plain C that the compiler vectorises, and each
 * is compiled twice. Their arithmetic is in augment_pixel.h. */
#ifndef DATASERVER_AUGMENT_H
#define DATASERVER_AUGMENT_H

#include "native.h"

#include "instruction.h"

#include "augment_pixel.h"

/* A loop whose arrays do not overlap, which the compiler cannot see. */
#define EACH_FROM(i, first, end) _Pragma("GCC ivdep") for (Size i = (first); i < (end); i++)
#define EACH(i, count) EACH_FROM(i, 0, count)

/* One channel after another, with no gaps. It is never empty. */
typedef struct {
    uint8_t *at;
    Size width, height, channels;
} Planes;

INLINE Size area_of(Planes planes) { return planes.width * planes.height; }
INLINE Size size_of(Planes planes) { return area_of(planes) * planes.channels; }
INLINE uint8_t *plane_of(Planes planes, Size channel) {
    return planes.at + channel * area_of(planes);
}

/* Each runs an instruction that `follow_instruction` has accepted, into other memory that has the
 * result's shape. False if memory ran out. */
typedef bool Loop(const Instruction *instruction, Planes from, Planes to, Scratch *scratch);
Loop adjust_colors, filter_planes, map_affine;

/* Defines the Loop `name` from the inline function `name##_loops`. */
#define LOOP_AS(attributes, title, name)                                                       \
    attributes bool title(const Instruction *instruction, Planes from, Planes to,              \
                          Scratch *scratch) {                                                  \
        return name##_loops(instruction, from, to, scratch);                                   \
    }
#if HAVE_AVX2
#define AVX2_LOOP(name) LOOP_AS(AVX2 static, name##_avx2, name)
#else
#define AVX2_LOOP(name)
#endif
#define DEFINE_LOOP(name)                                                                      \
    LOOP_AS(static, name##_plain, name)                                                        \
    AVX2_LOOP(name)                                                                            \
    bool name(const Instruction *instruction, Planes from, Planes to, Scratch *scratch) {      \
        return BEST(name)(instruction, from, to, scratch);                                     \
    }

/* interpreter.c trusts no instruction. The batches hold bytes and are not empty. `program` holds
 * `steps` arrays, each with one instruction for every image. */
typedef enum { RAN, BAD_INSTRUCTION, OUT_OF_MEMORY } Outcome;
Outcome run_instructions(const Batch *source, const Batch *target, const uint8_t *program,
                         Size steps);

/* colors_avx2.c */

typedef struct {
    uint8_t *red, *green, *blue;
} Channels;

Size blend_levels_avx2(const uint8_t *from, uint8_t *to, Size count, int base, float factor);
Size saturate_avx2(Channels in, Channels out, Size count, float factor);
Size turn_hues_avx2(Channels in, Channels out, Size count, int turn);

/* How many pixels `name##_avx2` has done. The caller's plain loop does the rest. */
#if HAVE_AVX2
#define DONE_BY(name, ...) (use_avx2 ? name##_avx2(__VA_ARGS__) : 0)
#else
#define DONE_BY(name, ...) 0
#endif

/* colors.c */
void make_noise(float *values, Size count, int first_key, int second_key);

#endif
