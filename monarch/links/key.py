"""The user's key. Whoever holds it can run code on the user's workers.

The file is one line: the word below, and a CURVE secret key in Z85. Every later version must still read it.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import platformdirs
import zmq

_FORMAT = b"monarch-key-1"


def path() -> Path:
    named = os.environ.get("MONARCH_KEY_FILE", "").strip()
    return Path(named).expanduser().absolute() if named else Path(platformdirs.user_config_dir("monarch"), "key")


def load() -> bytes:
    """The secret key, which is created on first use."""
    file = path()
    if not file.exists():
        _create(file)
    status = file.stat()
    # Kubernetes mounts a secret as a link to a file that only the container can see, whatever its mode.
    if status.st_mode & 0o077 and not (file.parent / "..data").is_symlink():
        raise PermissionError(
            f"Other users can read your key, and run code as you with it. Run `chmod 600 {file}`, "
            "or delete it everywhere to get a new one."
        )
    return parse(file.read_bytes(), str(file))


def parse(text: bytes, origin: str) -> bytes:
    found = re.fullmatch(rb"\s*" + _FORMAT + rb"\s+([-0-9a-zA-Z.:+=^!/*?&<>()\[\]{}@%$#]{40})\s*", text)
    if not found:
        raise ValueError(f"{origin} does not hold a Monarch key. Copy yours there again, or delete it for a new one.")
    return found[1]


def as_line(secret: bytes) -> bytes:
    return b"%s %s\n" % (_FORMAT, secret)


def _create(file: Path) -> None:
    """Of several processes that do this at once, on any hosts that share the folder, the first wins."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(as_line(zmq.curve_keypair()[1]))
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, file)
