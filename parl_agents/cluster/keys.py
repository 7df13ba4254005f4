"""The cluster's key: where its file is, how one is made, and which secrets are refused."""

from __future__ import annotations

import codecs
import hashlib
import itertools
import os
import secrets
import shlex
from pathlib import Path
from typing import Literal

from parl_agents import _files
from parl_agents.errors import InputError

KeyChoice = str | os.PathLike[str] | Literal[False] | None
"""What `cluster_key` takes: the path of a key file, None for the default file, or False for no key."""

NO_KEY = (
    "A cluster without a key, such as one started by `xparl start`, needs --no-key, or cluster_key=False."
)
_LEAST_BYTES, _MOST_BYTES = 20, 1 << 20
_LEAST_PATTERNS = 16


class Key:
    """The two CURVE key pairs, of all servers and of all clients, that follow from the secret in a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        secret = _read_secret(self.path)
        self.server, self.client = _pair(b"server", secret), _pair(b"client", secret)

    def callback(self, domain: str, public: bytes) -> bool:
        """Tell ZeroMQ's authenticator whether to admit the client with this public key."""
        return public == self.client[0]


def default_file() -> Path:
    """Return the path of the key file that is used unless another is named."""
    if not (path := _files.in_config_folder("cluster.key")).is_absolute():
        raise InputError("There is no home folder for the cluster's key. Name its file with --key.")
    return path


def file_of(choice: KeyChoice) -> Path | None:
    """Return the key file that `choice` stands for, which need not exist."""
    if choice is False:
        return None
    if choice is None:
        return default_file()
    if not (choice and isinstance(choice, (str, os.PathLike))):
        raise InputError(f"cluster_key must be the path of a key file, None or False, not {choice!r}.")
    return Path(choice).expanduser().absolute()


def make(path: Path) -> None:
    """Write a random secret to `path`, unless there is a file."""
    try:
        if not path.exists():  # Its folder may be read-only, as in a container.
            _files.create(path, f"{secrets.token_hex(32)}\n".encode())
    except OSError as error:
        raise InputError(f"Cannot make the key file {path}: {error.strerror}. Name one with --key.") from None


def _read_secret(path: Path) -> bytes:
    quoted = shlex.quote(str(path))
    try:
        with path.open("rb") as file:
            mode, content = os.fstat(file.fileno()).st_mode, file.read(_MOST_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot read the key file {path}: {error.strerror}. Copy it from the master's host with scp "
            "-p, or give another file with --key. `parl-agents cluster start` makes the default one. "
            f"{NO_KEY}"
        ) from None
    if mode & 0o077:
        raise InputError(f"Others can read or change the key file {path}. Run: chmod 600 {quoted}")
    if _is_weak(secret := content.removeprefix(codecs.BOM_UTF8).strip()):
        raise InputError(
            f"The secret in the key file {path} is {'weak' if secret else 'empty'}: a key needs at least "
            f"{_LEAST_BYTES} bytes that neither repeat nor count up. Make one, and give it to every host: "
            f"(umask 077; head -c 32 /dev/urandom | base64 > {quoted})"
        )
    return secret


def _is_weak(secret: bytes) -> bool:
    """Whether it is short, or has few patterns of three steps from byte to byte, as `abab` and `1234` do."""
    steps = [after - before for before, after in itertools.pairwise(secret)]
    patterns = set(zip(steps, steps[1:], steps[2:], strict=False))
    return len(secret) < _LEAST_BYTES or len(patterns) < _LEAST_PATTERNS


def _pair(role: bytes, secret: bytes) -> tuple[bytes, bytes]:
    """Derive the public key and the private one of servers or of clients."""
    import zmq
    from zmq.utils import z85

    private = z85.encode(hashlib.sha256(role + secret).digest())
    return zmq.curve_public(private), private
