/* Cuts a window that may reach outside its image. Each axis falls into stretches along which the
 * source runs forwards, runs backwards or stands still, so each pair of them is one plain copy. */
#include "native.h"

typedef struct {
    Size first, step, length;
    bool outside;
} Stretch;

/* The stretch that starts at `position` on an axis of `size`, no longer than `wanted`. */
INLINE Stretch stretch_at(int64_t position, Size wanted, Size size, Padding padding) {
    if (position >= 0 && position < size)
        return (Stretch){position, 1, least(wanted, size - position), false};
    if (padding == PAD_CONSTANT || padding == PAD_EDGE || size == 1) {
        if (position < 0)
            return (Stretch){0, 0, -position < wanted ? -position : wanted, true};
        return (Stretch){size - 1, 0, wanted, true};
    }
    int repeat = padding == PAD_SYMMETRIC; /* whether the edge pixel comes twice */
    int64_t period = 2 * ((int64_t)size - 1 + repeat), phase = position % period;
    if (phase < 0)
        phase += period;
    if (phase < size)
        return (Stretch){phase, 1, least(wanted, size - phase), true};
    return (Stretch){period - repeat - phase, -1, least(wanted, period - phase), true};
}

void cut_window(Image source, Image target, Size item, int64_t x, int64_t y, Padding padding,
                uint8_t *fill) {
    Stretch down, across;
    for (Size row = 0; row < target.height; row += down.length) {
        down = stretch_at(y + row, target.height - row, source.height, padding);
        for (Size column = 0; column < target.width; column += across.length) {
            across = stretch_at(x + column, target.width - column, source.width, padding);
            Image from = part_of(source, across.first, down.first, across.length, down.length);
            from.dy *= down.step;
            from.dx *= across.step;
            if (padding == PAD_CONSTANT && (down.outside || across.outside))
                from = (Image){fill, from.height, from.width, from.channels, 0, 0, item};
            copy_image(from, part_of(target, column, row, across.length, down.length), item);
        }
    }
}
