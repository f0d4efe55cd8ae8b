"""Records signed with the swarm secret."""

import hmac

import msgpack

from experts.secret import Secret
from experts.swarm.upstream import DHTRecord, RecordValidatorBase

_MARK = b"[experts-hmac-1]"
_TAG_BYTES = len(_MARK) + 32


def is_signed(value: bytes) -> bool:
    return value[-_TAG_BYTES:].startswith(_MARK)


class Signer(RecordValidatorBase):  # type: ignore[misc]
    """On a full node it refuses to store what is unsigned, so an outsider overwrites nothing there."""

    def __init__(self, secret: Secret) -> None:
        self._key = secret.derive("records")

    def validate(self, record: DHTRecord) -> bool:
        return is_signed(record.value) and hmac.compare_digest(record.value[-_TAG_BYTES:], self._tag(record))

    def sign_value(self, record: DHTRecord) -> bytes:
        """Signing twice changes nothing."""
        return self.strip_value(record) + self._tag(record)

    def strip_value(self, record: DHTRecord) -> bytes:
        value: bytes = record.value
        return value[:-_TAG_BYTES] if is_signed(value) else value

    def _tag(self, record: DHTRecord) -> bytes:
        """Over the key and the expiry too, so that a record can be neither moved nor kept alive."""
        signed = [record.key, record.subkey, self.strip_value(record), float(record.expiration_time)]
        return _MARK + hmac.digest(self._key, msgpack.packb(signed), "sha256")
