import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch.links import key

VERSION_1 = b"monarch-key-1 JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6\n"  # The test key of ZeroMQ's manual.


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MONARCH_KEY_FILE", str(tmp_path / "new folder" / "key"))
    return key.path()


def test_all_who_create_it_at_once_get_the_same_private_key(file):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: key.load(), range(8)))) == 1
    assert (file.stat().st_mode & 0o777, os.listdir(file.parent)) == (0o600, ["key"])


@pytest.mark.parametrize("stored", [VERSION_1, b"\n  " + VERSION_1.replace(b"\n", b" \r\n\r\n")])
def test_a_key_of_the_first_format_opens_however_it_was_pasted(file, stored):
    key.load()
    file.write_bytes(stored)
    assert key.as_line(key.load()) == VERSION_1


def test_a_key_that_is_damaged_or_exposed_is_refused_and_left_alone(file):
    key.load()
    file.write_bytes(VERSION_1[:-5])
    with pytest.raises(ValueError, match=f"{file} does not hold a Monarch key"):
        key.load()
    file.write_bytes(VERSION_1)
    file.chmod(0o640)
    with pytest.raises(PermissionError, match="chmod 600"):
        key.load()
    assert file.read_bytes() == VERSION_1
