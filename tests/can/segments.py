"""Messages cut into frames, as each transport protocol's standard says."""

from tests.can.builders import EXTENDED, J1939

ISO_ID, NMEA_ID, BIG_PGN, ADDRESSED_PGN = 0x7E8, EXTENDED | 0x0DF80517, 0xFEE3, 0xDA00
_SIGNALS = "".join(f' SG_ B{n} : {8 * n}|8@1+ (1,0) [0|0] "" X\n' for n in (0, 7, 19, 99))
DBC = (
    f"BO_ {ISO_ID} Iso: 100 X\n{_SIGNALS}BO_ {NMEA_ID} Fast: 100 X\n{_SIGNALS}"
    f"BO_ {EXTENDED | 0x180000FE | BIG_PGN << 8} Big: 100 X\n{_SIGNALS}"
    f"BO_ {EXTENDED | 0x1800FEFE | ADDRESSED_PGN << 8} Sent: 100 X\n{_SIGNALS}{J1939}"
    f'BA_ "TransportProtocolType" BO_ {ISO_ID} "ISOTP";\nBA_ "TransportProtocolType" BO_ {NMEA_ID} "NMEATP";\n'
)


def expected_row(payload):
    return tuple(payload[n] if n < len(payload) else None for n in (0, 7, 19, 99))


def _pieces(data, size):
    return [data[at : at + size].ljust(size, b"\xaa") for at in range(0, len(data), size)]


def iso_tp(payload, width=8):
    if len(payload) < 8:
        return [(ISO_ID, bytes([len(payload)]) + payload.ljust(7, b"\xaa"))]
    if len(payload) <= width - 2:
        return [(ISO_ID, bytes([0, len(payload)]) + payload.ljust(width - 2, b"\xaa"))]
    head = (
        (0x1000 | len(payload)).to_bytes(2, "big")
        if len(payload) < 4096
        else b"\x10\0" + len(payload).to_bytes(4, "big")
    )
    rest = _pieces(payload[width - len(head) :], width - 1)
    first = (ISO_ID, head + payload[: width - len(head)])
    return [first, *((ISO_ID, bytes([0x20 | n & 15]) + piece) for n, piece in enumerate(rest, 1))]


def fast_packet(payload, sequence=5):
    return [
        (NMEA_ID, bytes([sequence << 5 | n]) + piece)
        for n, piece in enumerate(_pieces(bytes([len(payload)]) + payload, 7))
    ]


def j1939(payload, source=3, destination=0xFF):
    pieces, address = _pieces(payload, 7), destination << 8 | source
    kind, pgn = (0x20, BIG_PGN) if destination == 0xFF else (0x10, ADDRESSED_PGN)
    opening = bytes(
        [kind, *len(payload).to_bytes(2, "little"), len(pieces), 0xFF, *pgn.to_bytes(3, "little")]
    )
    data = [(EXTENDED | 0x1CEB0000 | address, bytes([n]) + piece) for n, piece in enumerate(pieces, 1)]
    return [(EXTENDED | 0x18EC0000 | address, opening), *data]
