"""Authenticated encryption under `secret_key`."""

import base64
import codecs
import os
from collections.abc import Sequence

from toolaware.dto.base import in_pieces
from toolaware.errors import ConfigError, Undecryptable
from toolaware.settings import Settings

_SEALED, _PLAIN = "aes1:", "plain1:"
_NONCE_BYTES = 12


class Cipher:
    """AES-256-GCM. The first key writes and all read; text sealed for one `purpose` opens for no other."""

    def __init__(self, keys: Sequence[str]) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        self._keys = [AESGCM(HKDF(SHA256(), 32, None, b"toolaware").derive(key.encode())) for key in keys]

    def seal(self, data: bytes, purpose: str) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        raw = nonce + self._keys[0].encrypt(nonce, data, purpose.encode())
        return "".join(base64.urlsafe_b64encode(piece).decode() for piece in in_pieces(raw))

    def open(self, text: str, purpose: str) -> bytes:
        """Raises `ValueError` for text that was changed, or sealed with another key."""
        from cryptography.exceptions import InvalidTag

        raw = memoryview(b"".join(base64.urlsafe_b64decode(piece) for piece in in_pieces(text)))
        for key in self._keys:
            try:
                return key.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], purpose.encode())
            except InvalidTag:
                continue
        raise ValueError("no key opens this text")


def keys_of(settings: Settings) -> list[str]:
    keys = [settings.secret_key, *settings.old_secret_keys] if settings.secret_key else []
    return [key.get_secret_value() for key in keys]


class Sealer:
    """Decides in what form a turn's own data may enter the store."""

    def __init__(self, settings: Settings, persistent: bool) -> None:
        self._cipher = Cipher(keys_of(settings)) if settings.secret_key and persistent else None
        self._may_be_plain = settings.plaintext_checkpoints or not persistent

    def seal(self, data: bytes, correlation_id: str) -> str:
        if self._cipher:
            return _SEALED + self._cipher.seal(data, correlation_id)
        if self._may_be_plain:
            return _PLAIN + "".join(
                piece.encode("unicode_escape").decode() for piece in in_pieces(data.decode())
            )
        raise ConfigError(
            "Pausing or submitting a turn writes its messages and tool data to the store. Set secret_key "
            "(TOOL_AWARE_SECRET_KEY, 32 characters or more) to encrypt them, or plaintext_checkpoints=True."
        )

    def open(self, text: str, correlation_id: str) -> bytes:
        # Where a key is required, plain text is refused: whoever can write a row could forge an approval.
        if text.startswith(_PLAIN) and self._may_be_plain:
            pieces = codecs.iterdecode(in_pieces(text.removeprefix(_PLAIN).encode()), "unicode_escape")
            return b"".join(piece.encode() for piece in pieces)
        try:
            if self._cipher and text.startswith(_SEALED):
                return self._cipher.open(text.removeprefix(_SEALED), correlation_id)
        except ValueError:
            pass
        raise Undecryptable(
            f"Turn {correlation_id} was stored under another key, or has been changed. Set secret_key to "
            "that key or add it to old_secret_keys; for a turn stored with none, set plaintext_checkpoints=True."
        )
