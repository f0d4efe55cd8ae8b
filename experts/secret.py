"""The swarm secret, and the keys that come from it. No torch here."""

import os
import secrets
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from experts.errors import UsageError
from experts.textfile import read_text_file

MIN_CHARACTERS = 32  # anyone who sees a signed record can test guesses, so a password will not do
_MAX_FILE_BYTES = 4096
_QUOTES = tuple("\"'`\u2018\u2019\u201c\u201d")  # cmd's echo and docker's --env-file keep them


class Secret:
    def __init__(self, text: str, source: str = "the secret") -> None:
        """`source` names where it came from, in errors. They never show the text."""
        self.text = text.strip().lstrip("\ufeff")
        if len(self.text.split()) > 1:
            raise UsageError(f"{source} should be one word on one line, as 'experts secret' makes it")
        if extra := _extra_in(self.text):
            raise UsageError(f"{source} has {extra}: give the secret alone, as 'experts secret' makes it")
        if len(self.text) < MIN_CHARACTERS:
            raise UsageError(
                f"{source} has {len(self.text)} characters, and needs at least {MIN_CHARACTERS}: "
                "make one with 'experts secret FILE'"
            )
        self.fingerprint = self.derive("fingerprint")[:4].hex()  # public: it tells secrets apart in messages

    def derive(self, purpose: str) -> bytes:
        """32 bytes that say nothing of those for any other purpose."""
        return HKDF(SHA256(), 32, None, f"balanced-experts 1 {purpose}".encode()).derive(self.text.encode())

    def __repr__(self) -> str:
        return f"Secret({self.fingerprint})"


def _extra_in(text: str) -> str:
    """What copying a secret often adds to it, and would silently make it another."""
    if not text.isprintable():
        return "an invisible character"
    if text.startswith("EXPERTS_SECRET="):
        return "a variable's name before it"
    return "quotes around it" if text.startswith(_QUOTES) and text.endswith(_QUOTES) else ""


def find_secret(text: str | None = None, file: str | os.PathLike[str] | None = None) -> Secret | None:
    """The one given, else that of EXPERTS_SECRET_FILE or EXPERTS_SECRET. Raises UsageError."""
    if text is not None and file is not None:
        raise UsageError("give either a secret or a secret file, not both")
    if text is not None:
        return Secret(text)
    if (file := os.environ.get("EXPERTS_SECRET_FILE") or None if file is None else file) is not None:
        return Secret(read_text_file(Path(file), _MAX_FILE_BYTES), f"the secret in {str(file)!r}")
    # An empty variable is refused, since it is usually a secret that failed to arrive.
    return Secret(os.environ["EXPERTS_SECRET"], "EXPERTS_SECRET") if "EXPERTS_SECRET" in os.environ else None


def new_secret() -> str:
    return secrets.token_hex(32)


def explain_mismatch(ours: Secret | None, theirs: str) -> str:
    """`theirs` is a fingerprint, or empty for none."""
    if ours is None:
        return "needs a swarm secret, and none was given: pass --secret-file, or set EXPERTS_SECRET"
    if not theirs:
        return "has no swarm secret, and this process has one: give both the same"
    return f"has another swarm secret (fingerprint {theirs:.8}, and ours is {ours.fingerprint})"
