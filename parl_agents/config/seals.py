"""Signatures by a key that only this user has, and the file in which a folder keeps them."""

from __future__ import annotations

import contextlib
import functools
import hmac
import secrets
from collections.abc import Iterable
from pathlib import Path

from parl_agents import _files
from parl_agents._files import write_atomic
from parl_agents.errors import TrainingError

FILE = "seal.txt"
_KEY_BYTES = 32


def sign(text: str) -> str:
    """Return an HMAC of `text`. Nobody else can make it, or use it to guess the text."""
    key = _key(_files.in_config_folder("signing.key"))
    return hmac.new(key, text.encode(errors="surrogatepass"), "sha256").hexdigest()


def read(folder: Path) -> set[str]:
    """Return the signatures in the seal of `folder`, by anyone. Without a readable seal there are none."""
    try:
        return set((folder / FILE).read_text("ascii").split())
    except (OSError, ValueError):
        return set()


def add(folder: Path, texts: Iterable[str]) -> None:
    """Sign `texts` in the seal of `folder`. Earlier signatures stay, as other users may have made them."""
    earlier = read(folder)
    if new := set(map(sign, texts)) - earlier:
        try:
            write_atomic(folder / FILE, "".join(f"{one}\n" for one in sorted(earlier | new)))
        except OSError as error:
            raise TrainingError(f"Cannot write {folder / FILE}: {error.strerror}.") from error


@functools.cache
def _key(path: Path) -> bytes:
    """The key is made on first use. Where it cannot be stored, it lasts as long as this process."""
    key = secrets.token_bytes(_KEY_BYTES)
    if not path.is_absolute():  # There is no home folder, and the working directory may be a stranger's.
        return key
    with contextlib.suppress(OSError):
        _files.create(path, key)
    with contextlib.suppress(OSError):
        if len(stored := path.read_bytes()) == _KEY_BYTES:
            return stored
    return key
