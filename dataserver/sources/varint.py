"""The variable-length integers of protobuf and LevelDB."""


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Return the number at `at` and where it ends. Raise ValueError if it is incomplete."""
    number = shift = 0
    while at < len(data) and shift < 70:
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
        shift += 7
    raise ValueError("a varint is incomplete")


def write_varint(number: int) -> bytes:
    """Encode a number. A negative one takes ten bytes, as its 64-bit two's complement."""
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
