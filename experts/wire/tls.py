"""Frames over TLS 1.3. Both ends derive one certificate from the swarm secret, and trust only that."""

import datetime
import math
import secrets
import socket
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from experts.errors import ConnectionFault, ConnectionLost, TimedOut
from experts.secret import Secret, explain_mismatch
from experts.wire import frames
from experts.wire.frames import Encoded, Frame, Op
from experts.wire.tcp import SILENCE_S, Channel

_RECORD_BYTES = 16 << 10  # the most that TLS encrypts at once
_BURST_BYTES = 16 * _RECORD_BYTES  # moved by one system call, and still in the core's cache
_HANDSHAKE = b"\x16"  # the first byte of one


class SecureChannel(Channel):
    """`shake_hands` comes before anything else.

    OpenSSL works on memory here. Given the socket, it would make three system calls for each record.
    """

    def __init__(
        self, sock: socket.socket, secret: Secret, serving: bool, silence_s: float = SILENCE_S
    ) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context_for(secret, serving).wrap_bio(self._incoming, self._outgoing, serving)
        super().__init__(sock, silence_s)

    def shake_hands(self, deadline: float = math.inf) -> None:
        """Raises ConnectionFault, and says so if the secrets differ."""
        deadline = min(deadline, time.monotonic() + SILENCE_S)
        try:
            if self._tls.server_side:
                self._await_hello(deadline)
            while not self._step_handshake(deadline):
                self._incoming.write(self._await_bytes(deadline))
        except ssl.SSLCertVerificationError:
            raise ConnectionFault("it has another swarm secret") from None
        except ssl.SSLError as error:
            raise ConnectionFault(_explain(error)) from None
        except TimedOut as error:
            raise ConnectionFault(f"TLS failed: {error}") from None

    def readable(self, timeout_s: float = 0.0) -> bool:
        return bool(self._tls.pending() or self._incoming.pending) or super().readable(timeout_s)

    def nudge(self, encoded: Encoded) -> None:
        try:
            for burst in self._encrypt(encoded.buffers):
                super().nudge(Encoded(burst, []))
        except ConnectionLost:
            self.interrupt()

    def _write(self, buffers: list[memoryview], deadline: float) -> None:
        for at, burst in enumerate(self._encrypt(buffers)):
            if at:
                self.check_time(time.monotonic(), deadline)
            super()._write(burst, deadline)

    def _await_hello(self, deadline: float) -> None:
        """Turns a peer without TLS away in the clear, since it knows no better."""
        if (start := self._await_bytes(deadline)).startswith(_HANDSHAKE):
            self._incoming.write(start)
            return
        refusal = {"kind": "fault", "message": f"it {explain_mismatch(None, '')}"}
        super()._write(frames.encode(Frame(Op.ERROR, 0, refusal)).buffers, deadline)
        raise ConnectionFault("it has no swarm secret")

    def _step_handshake(self, deadline: float) -> bool:
        """Whether it is complete."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            with suppress(ConnectionLost):  # the next read says so. After a failure, this is the alert
                if self._outgoing.pending:
                    super()._write(self._take_burst(), deadline)
        return True

    def _await_bytes(self, deadline: float) -> bytes:
        while time.monotonic() < deadline:
            if data := self._receive(_BURST_BYTES):
                return data
        raise TimedOut("the handshake timed out")

    def _encrypt(self, buffers: list[memoryview]) -> Iterator[list[memoryview]]:
        for buffer in buffers:
            while buffer:
                try:
                    buffer = buffer[self._tls.write(buffer[:_RECORD_BYTES]) :]
                except ssl.SSLError as error:
                    raise ConnectionLost(f"connection lost while sending: {error}") from None
                if self._outgoing.pending >= _BURST_BYTES:
                    yield self._take_burst()
        if self._outgoing.pending:
            yield self._take_burst()

    def _take_burst(self) -> list[memoryview]:
        return [memoryview(self._outgoing.read())]

    def _read(self, view: memoryview, flags: int) -> int:
        """It reads the socket once at most, so that a trickle cannot keep it from its deadline."""
        if got := self._decrypt(view):
            return got
        self._incoming.write(self._receive(min(len(view) + _RECORD_BYTES, _BURST_BYTES)))
        return self._decrypt(view)

    def _decrypt(self, view: memoryview) -> int:
        got = 0
        try:
            while got < len(view) and (self._incoming.pending or self._tls.pending()):
                if not (more := self._tls.read(len(view) - got, view[got:])):
                    raise ConnectionLost("connection closed by the peer")
                got += more  # type: ignore[operator]  # given a buffer, it returns a count
        except ssl.SSLWantReadError:  # the rest of a record is on its way
            pass
        except ssl.SSLError as error:
            raise ConnectionLost(f"connection lost: {error}") from None
        return got

    def _receive(self, most: int) -> bytes:
        """What has arrived within a tick, still encrypted."""
        try:
            if data := self._sock.recv(most):
                return data
        except BlockingIOError:
            return b""
        except OSError as error:
            raise ConnectionLost(f"connection lost: {error}") from None
        raise ConnectionLost("connection closed by the peer")


def _explain(error: ssl.SSLError) -> str:
    if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it has no swarm secret, and this process has one"
    return "it has another swarm secret" if "ALERT" in str(error.reason) else f"TLS failed: {error}"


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
