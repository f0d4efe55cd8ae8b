"""Frames over TLS 1.3. Both ends derive one certificate from the swarm secret, and trust only that."""

import datetime
import math
import secrets
import select
import socket
import ssl
import tempfile
import time
from contextlib import suppress
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from experts.errors import ConnectionFault, ConnectionLost
from experts.secret import Secret, explain_mismatch
from experts.wire import frames
from experts.wire.frames import Encoded, Frame, Op
from experts.wire.tcp import SILENCE_S, TICK_S, Channel

_RECORD_BYTES = 16 << 10  # the most that TLS encrypts at once
_WRITE_BYTES = 1 << 20  # between looks at the deadline
_HANDSHAKE = b"\x16"  # the first byte of one


class SecureChannel(Channel):
    """`shake_hands` comes before anything else."""

    _sock: ssl.SSLSocket

    def __init__(
        self, sock: socket.socket, secret: Secret, serving: bool, silence_s: float = SILENCE_S
    ) -> None:
        context = context_for(secret, serving)
        super().__init__(context.wrap_socket(sock, serving, do_handshake_on_connect=False), silence_s)

    def shake_hands(self, deadline: float = math.inf) -> None:
        """Raises ConnectionFault, and says so if the secrets differ."""
        timeout_s = max(0.001, min(SILENCE_S, deadline - time.monotonic()))
        try:
            self._sock.settimeout(timeout_s)
            if self._sock.server_side and socket.socket.recv(self._sock, 1, socket.MSG_PEEK) != _HANDSHAKE:
                self._turn_away()
            self._sock.do_handshake()
            self._sock.settimeout(TICK_S)  # OpenSSL would retry a kernel timeout for ever
        except ssl.SSLCertVerificationError:
            raise ConnectionFault("it has another swarm secret") from None
        except ssl.SSLError as error:
            plain = error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
            unknown = (
                "it has another swarm secret" if "ALERT" in str(error.reason) else f"TLS failed: {error}"
            )
            raise ConnectionFault(
                "it has no swarm secret, and this process has one" if plain else unknown
            ) from None
        except OSError as error:
            raise ConnectionFault(f"TLS failed: {error}") from None

    def readable(self, timeout_s: float = 0.0) -> bool:
        return bool(self._sock.pending()) or super().readable(timeout_s)

    def nudge(self, encoded: Encoded) -> None:
        poll = select.poll()
        with suppress(OSError, ValueError):
            poll.register(self._sock, select.POLLOUT)
            if poll.poll(0):
                self._sock.sendall(b"".join(encoded.buffers))
                return
        self.interrupt()

    def _turn_away(self) -> None:
        """In the clear, since the peer knows no better."""
        refusal = {"kind": "fault", "message": f"it {explain_mismatch(None, '')}"}
        socket.socket.sendall(self._sock, frames.encode(Frame(Op.ERROR, 0, refusal)).buffers[0])
        socket.socket.recv(self._sock, 1 << 16)  # or closing would reset the connection, and lose the reply
        raise ConnectionFault("it has no swarm secret")

    def _write(self, pending: list[memoryview]) -> int:
        """After a timeout it is called again with the same bytes, as OpenSSL demands."""
        data: bytes | memoryview = pending[-1][:_WRITE_BYTES]
        if len(data) < _RECORD_BYTES and len(pending) > 1:  # a header shares a record with what follows
            data = b"".join(buffer[:_RECORD_BYTES] for buffer in pending[:-5:-1])[:_RECORD_BYTES]
        try:
            return self._sock.send(data)
        except TimeoutError as error:
            if error.errno:  # the kernel's: the connection is dead
                raise
            return 0

    def _read(self, view: memoryview, flags: int) -> int:
        """It returns after a short record, so that a trickle cannot keep it from its deadline."""
        got = 0
        try:
            while more := self._sock.recv_into(view[got:]):
                got += more
                if not flags or more < _RECORD_BYTES or got >= min(len(view), _WRITE_BYTES):
                    return got
        except OSError as error:
            if isinstance(error, TimeoutError) and not error.errno:
                return got
            raise ConnectionLost(f"connection lost: {error}") from None
        raise ConnectionLost("connection closed by the peer")


def context_for(secret: Secret, serving: bool) -> ssl.SSLContext:
    return _context(secret.derive("tls"), serving)


@lru_cache(maxsize=16)
def _context(seed: bytes, serving: bool) -> ssl.SSLContext:
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "balanced-experts swarm")])
    # Valid for ever, so that no clock matters.
    since, until = [datetime.datetime(year, 1, 1, tzinfo=datetime.timezone.utc) for year in (1970, 9999)]
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until).sign(key, None)
    pem, password = certificate.public_bytes(serialization.Encoding.PEM), secrets.token_hex(32).encode()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=pem.decode())
    if serving:
        context.num_tickets = 0  # they would make an idle connection look readable, and so closed
    with tempfile.NamedTemporaryFile() as file:  # ssl reads keys only from files, so this one is encrypted
        locked = serialization.BestAvailableEncryption(password)
        file.write(
            pem + key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
        )
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context
