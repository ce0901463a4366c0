"""Functions whose results are the same on every CPU, which the C library's are not."""

import math

_BITS = 128
_ONE = 1 << _BITS
_HALF_PI = 0x1921FB54442D18469898CC51701B839A2  # in units of 1 / _ONE
_TINY = 2.0**-30  # Below this, the sine and tangent round to the angle, and the cosine to 1.


def sin_cos(radians: float) -> tuple[float, float]:
    """Return the sine and cosine, correctly rounded. They nearly always equal those of `math`."""
    if abs(radians) < _TINY:
        return radians, 1.0
    sine, cosine = _fixed_sin_cos(radians)
    return sine / _ONE, cosine / _ONE


def tan(radians: float) -> float:
    if abs(radians) < _TINY:
        return radians
    sine, cosine = _fixed_sin_cos(radians)
    return sine / cosine


def _fixed_sin_cos(radians: float) -> tuple[int, int]:
    quarters, angle = divmod(int(math.ldexp(radians, _BITS)) + _HALF_PI // 2, _HALF_PI)
    angle -= _HALF_PI // 2
    square, term, sine, power = -(angle * angle >> _BITS), angle, 0, 1
    while term not in (0, -1):
        sine += term
        power += 2
        term = (term * square >> _BITS) // (power * (power - 1))
    cosine = math.isqrt(_ONE * _ONE - sine * sine)
    return ((sine, cosine), (cosine, -sine), (-sine, -cosine), (-cosine, sine))[quarters % 4]
