"""CAN identifiers, and a frame's key: its bus and its identifier in one integer."""

EXTENDED = 1 << 31
"""The bit that marks a 29-bit identifier, here as in DBC files."""
ID_MASK = (1 << 29) - 1
BUS_SHIFT = 32
LIN = 1 << 10
"""Set in the bus of a LIN frame, because CAN 1 and LIN 1 are different buses."""
WHOLE = 1 << 30
"""Set in the key of a message that was reassembled from several frames."""


def bus_of(key: int) -> int:
    return key >> BUS_SHIFT


def identifier_of(key: int) -> int:
    return key & (EXTENDED | ID_MASK)


def is_addressed(identifier: int) -> bool:
    """Whether a J1939 identifier names a receiver, which those of the format PDU1 do."""
    return (identifier >> 16) & 0xFF < 0xF0


def pgn(identifier: int) -> int:
    """The J1939 parameter group of a 29-bit identifier, without any destination address."""
    number = (identifier >> 8) & 0x3FFFF
    return number & 0x3FF00 if is_addressed(identifier) else number


def bus_name(bus: int) -> str:
    return f"{'LIN' if bus & LIN else 'CAN'}{bus & ~LIN}"


def identifier_text(identifier: int) -> str:
    return f"{identifier & ID_MASK:08X}" if identifier & EXTENDED else f"{identifier:03X}"
