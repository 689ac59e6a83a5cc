"""The one edit that xbench makes to a serialised HLO module. torch_xla ships no Python classes for those."""

from collections.abc import Sequence
from io import BytesIO

# Field numbers from XLA's hlo.proto: a module's computations, their instructions, and an instruction's sharding.
_SHARDINGS = (3, 2, 40)
_MANUAL = bytes([8, 4])  # an OpSharding whose type is MANUAL
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def with_manual_shardings(module: bytes) -> bytes:
    """Each instruction that names a sharding now says that the partitioner must leave it alone."""
    return _replaced(module, _SHARDINGS, _MANUAL)


def _replaced(message: bytes, path: Sequence[int], replacement: bytes) -> bytes:
    """`path` leads through nested messages, in protobuf's wire format."""
    stream, kept = BytesIO(message), bytearray()
    while (start := stream.tell()) < len(message):
        tag = _read_varint(stream)
        field, kind = divmod(tag, 8)
        if kind == _VARINT:
            _read_varint(stream)
        else:
            value = stream.read(_read_varint(stream) if kind == _LENGTH_PREFIXED else _FIXED_SIZES[kind])
        if field != path[0]:
            kept += message[start : stream.tell()]
        else:
            inner = _replaced(value, path[1:], replacement) if len(path) > 1 else replacement
            kept += _varint(tag) + _varint(len(inner)) + inner
    return bytes(kept)


def _read_varint(stream: BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + 128 * _read_varint(stream)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)
