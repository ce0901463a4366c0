"""Says which of a resize's two passes Pillow runs first. Each rounds, so the order matters."""

import functools


@functools.cache
def _version() -> tuple[int, ...]:
    import PIL

    return tuple(map(int, PIL.__version__.split(".")[:2]))


def is_vertical_first(width: int, height: int, new_width: int, new_height: int) -> bool:
    if new_height >= height:
        return False
    if _version() >= (13, 0):
        return height - new_height > 2 * (width - new_width)
    return _version() >= (12, 2) and height > 100 * width


@functools.cache
def order_is_known() -> bool:
    """Whether the installed Pillow follows that rule, as a later release or a fork may not."""
    from PIL import Image

    sources = [(30, 30), (30, 36), (30, 37), (36, 30), (17, 25), (17, 12), (5, 501), (5, 500)]
    for width, height in sources:
        noise = bytes(number**2 * 37 % 251 for number in range(width * height))
        image, size = Image.frombytes("L", (width, height), noise), (22, 20)
        between = (width, size[1]) if is_vertical_first(width, height, *size) else (size[0], height)
        if image.resize(size).tobytes() != image.resize(between).resize(size).tobytes():
            return False
    return True
