"""Keys that two clients agree on, and letters between them that the server relays and cannot read."""

import secrets
import struct
from collections.abc import Mapping

from fedjax_lib.secure.protocol import library

KEY_BYTES = 32
TAG_BYTES = 16


class KeyPair:
    """A client's X25519 keys: fresh ones, or those of a recovered `secret`."""

    def __init__(self, owner: int, secret: bytes | None = None) -> None:
        self._x25519 = library("cryptography.hazmat.primitives.asymmetric.x25519")
        self.owner = owner
        self.secret = secret or secrets.token_bytes(KEY_BYTES)
        self._private = self._x25519.X25519PrivateKey.from_private_bytes(self.secret)
        self.public: bytes = self._private.public_key().public_bytes_raw()

    def agree(self, peer: int, public: bytes, context: bytes) -> bytes:
        """The key that the peer also derives, for this pair and this context alone."""
        shared = self._private.exchange(self._x25519.X25519PublicKey.from_public_bytes(public))
        sha256 = library("cryptography.hazmat.primitives.hashes").SHA256()
        info = context + struct.pack("<2I", *sorted((self.owner, peer)))
        return library("cryptography.hazmat.primitives.kdf.hkdf").HKDF(sha256, KEY_BYTES, None, info).derive(shared)


class SecureLinks:
    """A client's authenticated encryption with each peer, good for one letter each way."""

    def __init__(self, keys: KeyPair, directory: Mapping[int, bytes], context: bytes) -> None:
        cipher = library("cryptography.hazmat.primitives.ciphers.aead").ChaCha20Poly1305
        self._owner = keys.owner
        self._ciphers = {
            peer: cipher(keys.agree(peer, public, context)) for peer, public in directory.items() if peer != keys.owner
        }

    def seal(self, receiver: int, text: bytes) -> bytes:
        return self._ciphers[receiver].encrypt(_nonce(self._owner, receiver), text, None)

    def open(self, sender: int, letter: bytes) -> bytes:
        return self._ciphers[sender].decrypt(_nonce(sender, self._owner), letter, None)


def _nonce(sender: int, receiver: int) -> bytes:
    return struct.pack("<2I4x", sender, receiver)
