"""The panel's requests and the widget's messages, with a real kernel and no browser."""

import os
import queue
import shlex
import signal
import subprocess

import pytest
from jupyter_client.session import Session

from monarch_kernel.live.control import REPLY, REQUEST
from monarch_kernel.live.tail import Filter
from tests.support import wait_until

BLOCK = "%%remote\nprint('began')\nimport time\nwhile True: time.sleep(0.05)"


def send(kernel, action, **parameters):
    request = kernel.client.session.msg(REQUEST, {"action": action, "parameters": parameters})
    kernel.client.control_channel.send(request)
    return request["msg_id"]


def ask(kernel, action, **parameters):
    request = send(kernel, action, **parameters)
    reply = kernel.client.get_control_msg(timeout=60)
    assert (reply["msg_type"], reply["parent_header"]["msg_id"]) == (REPLY, request)
    return reply["content"].get("answer", reply["content"].get("evalue"))


def drain(kernel):
    try:
        while True:
            yield kernel.client.get_iopub_msg(timeout=0.1)
    except queue.Empty:
        return


def test_requests_are_answered_during_a_cell_without_a_change_of_status(kernel):
    kernel.ok("%monarch start 2")
    cell = kernel.read_until(kernel.send(BLOCK), lambda cell: "began" in cell.stdout)
    (mesh,) = ask(kernel, "meshes")
    assert [rank["state"] for rank in ask(kernel, "ranks", mesh=mesh["key"])] == ["running", "running"]
    reading = {"mesh": mesh["key"], "reader": "a", "filter": Filter().to_json()}
    first = ask(kernel, "log", number=0, **reading)
    assert [passage[-2:] for passage in first["open"]] == [[[0, 1], "began"]]
    assert ask(kernel, "log", number=0, **reading) == first  # As after a reply that was lost.
    assert "status" not in [message["msg_type"] for message in drain(kernel)]

    assert ask(kernel, "restart", mesh=mesh["key"], ranks=None) is None
    assert "restarted or stopped" in kernel.finish(cell).error
    assert kernel.ok("%remote print('time' in dir())").stdout == "[0-1] False\n"


def test_a_mesh_at_rest_is_not_measured_again_until_something_happens(kernel):
    def rows():
        return ask(kernel, "ranks", mesh=mesh["key"])

    def probes():
        return kernel.value("__import__('monarch_kernel').current().peek('len(probed)', ranks=0)[0]")

    kernel.ok("%monarch start 2")
    (mesh,) = ask(kernel, "meshes")
    kernel.ok("%%remote\nprobed = []\ntorch.cuda.is_initialized = lambda: probed.append(1)")
    wait_until(lambda: (probes(), rows(), rows())[0] == probes())
    assert int(probes()) > 0
    before = rows()[0]["memoryBytes"]
    kernel.ok("%remote block = b'x' * 100_000_000")
    assert rows()[0]["memoryBytes"] > before + 50_000_000
    wait_until(lambda: (probes(), rows(), rows())[0] == probes())
    os.kill(rows()[1]["pid"], signal.SIGKILL)
    wait_until(lambda: rows()[1]["state"] == "dead", seconds=8)


def test_a_button_never_acts_on_a_later_mesh_of_the_same_name(kernel):
    kernel.ok("%monarch start 2 --name twice")
    (first,) = ask(kernel, "meshes")
    kernel.ok("%monarch stop\n%monarch start 2 --name twice")
    assert "has ended" in ask(kernel, "stop", mesh=first["key"])
    kernel.ok("%remote 1")


def test_bad_requests_are_refused(kernel):
    assert "cannot name a mesh" in ask(kernel, "start", size=1, name="a; b")
    assert "This kernel cannot 'dance'" in ask(kernel, "dance")
    unsigned = Session(key=b"another key")
    unsigned.send(kernel.client.control_channel.socket, REQUEST, {"action": "meshes", "parameters": {}})
    with pytest.raises(queue.Empty):
        kernel.client.get_control_msg(timeout=0.5)
    assert ask(kernel, "meshes") == []


def test_the_debug_command_needs_no_path(kernel):
    kernel.ok("%monarch start 2 --name naïve")
    command = ask(kernel, "meshes")[0]["debugCommand"]
    assert shlex.split(command)[-2:] == ["debug", "naïve"]
    shell = ["/bin/sh", "-c", command]
    result = subprocess.run(shell, env={**os.environ, "PATH": ""}, input="", capture_output=True, text=True, timeout=60)
    assert "Debugging naïve." in result.stdout


def test_the_widget_has_a_plain_form_and_stops_sending_when_closed(kernel):
    kernel.ok("%monarch start 2\n%remote print('all'); print('own', rank)")
    (display,) = kernel.ok("%monarch logs --ranks 1").displays
    assert display["text/plain"].splitlines()[1:] == ["[1] all", "[1] own 1"]
    assert "application/vnd.jupyter.widget-view+json" in display
    kernel.ok("import ipywidgets, threading; ipywidgets.Widget.close_all()")
    wait_until(lambda: "monarch-widget" not in kernel.value("[thread.name for thread in threading.enumerate()]"))


def test_nothing_is_loaded_until_a_view_is_opened(new_kernel):
    modules = new_kernel().value("list(__import__('sys').modules)")
    live = [name for name in modules if name.startswith(("monarch_kernel.live.", "anywidget", "ipywidgets"))]
    assert live == ["monarch_kernel.live.control"]
