"""Compressed and encrypted logs, made with heatshrink2 and cryptography."""

import hashlib
import struct
import zlib

import heatshrink2
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tests.can.builders import DEVICE

SECRET = "kø-sécret-9"


def compressed(data, version=1, window_bits=9):
    stream = heatshrink2.compress(data, window_sz2=window_bits, lookahead_sz2=4)
    header = b"Generic File" + bytes([version, version, 0x22, 1]) + bytes.fromhex(DEVICE)
    checksum = struct.pack(">I", zlib.crc32(stream) ^ 0xFFFFFFFF) * version
    return header + struct.pack(">II", 4, 1 << window_bits) + stream + checksum


def encrypted(data, password=SECRET, rounds=256):
    nonce, salt = bytes(range(12)), bytes(range(16))
    header = b"Generic File\0\0\x11\1" + bytes.fromhex(DEVICE) + nonce + struct.pack(">I", rounds) + salt
    return header + AESGCM(hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 256)).encrypt(
        nonce, data, header
    )
