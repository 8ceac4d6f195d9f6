import re
import resource
import subprocess

import psutil
import pytest

from monarch.hosts.client import host_client
from monarch.logs import format
from monarch_kernel import MonarchError, RemoteError
from tests.support import MONARCH, lines_of, monarch, wait_until


def test_a_flood_shows_its_head_each_tail_and_a_count_and_the_log_has_it_all(start, capsys):
    mesh = start(2, name="flood")
    mesh.run("for i in range(100_000): print('line', i, 'of rank', rank)")
    out, err = capsys.readouterr()
    notices = re.findall(r"\.\.\. ([\d,]+) lines left out; to see all: %monarch logs flood --text --cell 1\n", err)
    assert out.count("\n") + sum(int(count.replace(",", "")) for count in notices) == 200_000
    assert len(out) < sum(len(f"[0] line {i} of rank 0\n") for i in range(100_000)) * 2
    whole = mesh.logs(cell=1)
    for rank in range(2):
        assert lines_of(whole, rank) == [f"line {i} of rank {rank}" for i in range(100_000)]
        assert lines_of(out, rank)[-1] == f"line 99999 of rank {rank}"
    assert {path.stat().st_mode & 0o777 for path in mesh.log_folder.iterdir()} == {0o600}
    assert mesh.log_folder.stat().st_mode & 0o777 == 0o700


def test_filters_work_during_the_mesh_and_after_it(start, tmp_path):
    mesh = start(2, name="Filters")
    mesh.run("import logging, os; print('first', rank)")
    mesh.run(
        f"log = logging.getLogger('to_file'); log.addHandler(logging.FileHandler({str(tmp_path / 'own')!r}))\n"
        "log.error('filed'); logging.getLogger('plain').warning('careful'); os.write(1, b'native\\n');"
    )
    with pytest.raises(RemoteError):
        mesh.run("1 / rank")
    with pytest.raises(RemoteError):
        mesh.run("os._exit(3)", ranks=1)
    assert lines_of(mesh.logs(cell=1), 1) == ["first 1"]
    assert sorted(line.split()[-1] for line in lines_of(mesh.logs(cell=2), 0)) == ["careful", "filed", "native"]
    assert mesh.logs(ranks=0, grep="^fir") == "[0] first 0\n"
    errors = mesh.logs(level="Error")
    assert "ZeroDivisionError: division by zero" in lines_of(errors, 0)
    assert "The process exited with code 3." in lines_of(errors, 1)
    assert "careful" not in errors
    for bad, message in [({"grep": "["}, "backslash"), ({"level": "loud"}, "no level"), ({"ranks": 2}, "2")]:
        with pytest.raises(MonarchError, match=message):
            mesh.logs(**bad)
    mesh.stop()
    after = monarch("logs", "filters", "--level", "warn", "--grep", "careful", "--ranks", "0", "--times")
    assert re.fullmatch(r"\[0\] [\d-]{10} [\d:]{8} careful\n", after.stdout)
    assert "has ended" in after.stderr
    assert "The latest are: Filters" in monarch("logs", "filtres").stderr


@pytest.mark.parametrize("damaged", [b"", b'{"name": "torn', b"\xff\0", b"{}"])
def test_a_log_with_a_damaged_description_hides_no_other(start, damaged):
    torn, whole = start(1, name="torn", backend="none"), start(1, name="whole", backend="none")
    folder = torn.log_folder
    for mesh in (torn, whole):
        mesh.run("print('kept')")
        mesh.stop()
    (folder / format.DESCRIPTION).write_bytes(damaged)
    assert monarch("logs", "whole").stdout == "[0] kept\n"
    assert "torn" not in monarch("logs").stdout


def test_following_lasts_through_a_restart_and_ends_with_the_mesh(start):
    mesh = start(1, name="followed")
    mesh.run("print('before')")
    with subprocess.Popen([MONARCH, "logs", "followed", "-f"], stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "[0] before\n"
        mesh.restart()
        mesh.run("print('after')")
        assert follower.stdout.readline() == "[0] after\n"
        mesh.stop()
        assert (follower.stdout.read(), follower.wait()) == ("", 0)


def test_a_log_that_cannot_be_written_stops_no_rank_and_records_the_gap(start, capsys):
    mesh = start(1)
    agent = psutil.Process(host_client().agent_process.pid)
    limits = agent.rlimit(resource.RLIMIT_FSIZE)
    agent.rlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        mesh.run("for i in range(5000): print('x' * 999)\nprint('done')")
    finally:
        agent.rlimit(resource.RLIMIT_FSIZE, limits)
    out, err = capsys.readouterr()
    assert out.endswith("[0] done\n")
    assert "left out; the log could not save them (File too large)" in err
    mesh.run("print('room again')")
    assert mesh.logs(grep="room") == "... 5,001 lines could not all be saved (File too large)\n[0] room again\n"


def test_output_follows_a_descriptor_that_the_user_has_moved(start, tmp_path, capsys):
    path = tmp_path / "own"
    start(1).run(
        f"import os, threading; saved = os.dup(1); os.dup2(os.open({str(path)!r}, os.O_WRONLY | os.O_CREAT), 1)\n"
        "thread = threading.Thread(target=print, args=['mine']); thread.start(); thread.join()\n"
        "os.dup2(saved, 1); print('back')"
    )
    assert (path.read_bytes(), capsys.readouterr().out) == (b"mine\n", "[0] back\n")


def test_a_chatty_thread_never_passes_for_a_later_cell(start, capsys):
    mesh = start(2)
    mesh.run(
        "import threading, time\n"
        "def chat():\n"
        "    while True: print('chat'); time.sleep(0.001)\n"
        "threading.Thread(target=chat, daemon=True).start()"
    )
    wait_until(lambda: "(thread of cell 1) chat" in capsys.readouterr().out)
    for turn in range(30):
        mesh.run(f"print('own', {turn})")
    mesh.stop()
    for rank in range(2):
        own = lines_of(mesh.logs(grep="own"), rank)
        assert own == [f"own {turn}" for turn in range(30)]
    assert set(lines_of(capsys.readouterr().out, 0)) == {"(thread of cell 1) chat", *own}
