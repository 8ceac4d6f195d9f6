import re

import pytest

from tests.support import lines_of, monarch

WAIT = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.01)"


@pytest.fixture
def kernel(kernel):
    kernel.ok("%monarch start 3")
    return kernel


def test_bars_update_in_place_and_only_their_last_state_stays(kernel, tmp_path):
    cell = kernel.send(
        "%%remote\nfrom tqdm.auto import tqdm\nbar = tqdm(total=4, desc='train', mininterval=0); bar.update(2)\n"
        + WAIT.format(str(tmp_path / "go"))
        + "\nfor _ in tqdm(range(9), leave=False): time.sleep(0.01 * rank)\nbar.update(2); bar.close()"
    )
    kernel.read_until(cell, lambda cell: any(re.match(r"\[0-2\] train: +50%", text) for text in cell.shown))
    assert cell.stderr == ""
    (tmp_path / "go").touch()
    kernel.finish(cell)
    assert cell.displays == []
    for rank in range(3):
        (last,) = lines_of(cell.stderr, rank)
        assert re.fullmatch(r"train: 100%\|█+\| 4/4 \[.*\]", last)
    assert len(lines_of(kernel.ok("%monarch logs --text --grep %").stdout, 0)) == 1


def test_the_notebook_kind_of_bar_works_too(kernel):
    cell = kernel.ok("%remote --ranks 0 from tqdm.notebook import trange; sum(trange(5))")
    assert (cell.shown, "5/5" in cell.stderr) == (["[0] 10"], True)


def test_equal_displays_are_shown_once_however_late_and_others_under_their_ranks(kernel, tmp_path):
    cell = kernel.send(
        "%%remote\nfrom IPython.display import HTML\n"
        + WAIT.format(str(tmp_path / "go")).replace("while", "while rank == 2 and")
        + "\ndisplay(HTML('<b>same</b>')); display(rank // 2); display({'image/png': b'\\x89'}, raw=True)"
    )
    kernel.read_until(cell, lambda cell: "[0-1] 0" in cell.shown)
    (tmp_path / "go").touch()
    displays = kernel.finish(cell).displays
    assert [data.get("text/html") or data.get("image/png") or data["text/plain"] for data in displays] == [
        *["[0-2]", "<b>same</b>", "[0-1] 0", "[0-2]", "iQ==", "[2] 1"]
    ]
    assert all(data["text/plain"] for data in displays)


def test_figures_and_data_frames(kernel):
    cell = kernel.ok(
        """
        %%remote --ranks 0-1
        import matplotlib.pyplot as plt, pandas as pd
        plt.plot([1, 2]); plt.show()
        plt.plot([1, rank])
        pd.DataFrame({"a": [1]})
        """
    )
    figures = [data["text/plain"].split()[0] for data in cell.displays if "image/png" in data]
    assert sorted(figures) == ["[0-1]", "[0]", "[1]"]
    assert "<table" in cell.displays[-1]["text/html"]


def test_updates_reach_each_ranks_display_also_from_a_later_cell(kernel):
    first = kernel.ok(
        "%%remote\nhandle = display('start', display_id=True)\n"
        "for i in range(5000): handle.update(i)\nif rank == 1: handle.update('odd')"
    )
    assert first.shown == ["[0,2] 4999", "[1] 'odd'"]
    second = kernel.send("%remote handle.update('end')")
    second.outputs = first.outputs
    assert kernel.finish(second).shown == ["[0-2] 'end'"]


def test_clear_output_clears_only_its_own_ranks(kernel, tmp_path):
    cell = kernel.send(
        "%%remote\nimport sys\nfrom IPython.display import clear_output\n"
        "print('old'); print('warned', file=sys.stderr); display('figure')\n"
        + WAIT.format(str(tmp_path / "go"))
        + "\nfor i in range(2000 * (rank == 1)): clear_output(wait=True); display(i)"
    )
    kernel.read_until(cell, lambda cell: cell.shown[:1] == ["[0-2] 'figure'"] and lines_of(cell.stderr, 1))
    (tmp_path / "go").touch()
    kernel.finish(cell)
    assert cell.shown == ["[0,2] 'figure'", "[1] 1999"]
    assert [lines_of(cell.stdout + cell.stderr, rank) for rank in range(3)] == [
        ["old", "warned"],
        [],
        ["old", "warned"],
    ]


def test_a_threads_output_goes_to_its_own_cell_and_a_pools_to_the_cell_that_asked(kernel):
    first = kernel.ok(
        """
        %%remote --ranks 0
        import threading
        from concurrent.futures import ThreadPoolExecutor
        go, pool = threading.Event(), ThreadPoolExecutor(1)
        pool.submit(int).result()
        thread = threading.Thread(target=lambda: (go.wait(), print("late")))
        thread.start()
        """
    )
    second = kernel.send("%remote --ranks 0 go.set(); thread.join(); pool.submit(print, 'pooled').result()")
    texts = {}
    while len(texts) < 2:
        message = kernel.client.get_iopub_msg(timeout=60)
        if message["msg_type"] == "stream":
            texts[message["parent_header"]["msg_id"]] = message["content"]["text"]
    assert texts[second.message_id] == "[0] pooled\n"
    number = re.fullmatch(r"\[0\] \(thread of cell (\d+)\) late\n", texts[first.message_id])[1]
    assert kernel.ok(f"%monarch logs --text --cell [{number}]").stdout == "[0] late\n"


def test_the_log_numbers_cells_as_the_notebook_does(kernel):
    reply = kernel.client.execute("%remote --ranks 0 print('a')\n%remote --ranks 0 print('b')", reply=True, timeout=60)
    assert kernel.ok(f"%monarch logs --text --cell {reply['content']['execution_count']}").stdout == "[0] a\n[0] b\n"


@pytest.mark.parametrize("procs", ["monarch_kernel.current().procs", "this_host().spawn_procs({'gpus': 3})"])
def test_actors_output_is_shown_once_in_the_cell_that_called_them(kernel, procs):
    kernel.ok(
        f"""
        import monarch_kernel
        from monarch.actor import Actor, endpoint, this_host
        class Hello(Actor):
            @endpoint
            def hello(self):
                print("hello")
        procs = {procs}
        actors = procs.spawn("hello", Hello).get()
        """
    )
    for _ in range(5):
        out = kernel.ok("actors.hello.call().get();").stdout
        assert [lines_of(out, rank) for rank in range(3)] == [["hello"]] * 3
    kernel.ok("if procs.is_owner: procs.stop().get()")


def test_stop_ends_an_endless_flood(kernel):
    cell = kernel.send("%%remote\nwhile True: print(rank, 'x' * 100)")
    kernel.read_until(cell, lambda cell: len(cell.stdout) > 1_000_000)
    kernel.interrupt()
    assert kernel.finish(cell).error_name == "KeyboardInterrupt"
    assert "left out; to see all: %monarch logs shared-one --text --cell" in cell.stderr
    assert lines_of(kernel.ok("%remote print('next')").stdout, 2) == ["next"]


@pytest.mark.parametrize(("count", "width"), [(150_000, 6), (5000, 1000)])
def test_a_large_log_as_text_is_its_head_a_count_and_its_end(kernel, count, width):
    kernel.ok(f"%remote --ranks 0 print('\\n'.join(str(line).zfill({width}) for line in range({count})))")
    cell = kernel.ok("%monarch logs --text")
    numbers = list(map(int, lines_of(cell.stdout, 0)))
    left_out, name = re.fullmatch(r"\.\.\. ([\d,]+) lines left out.*!monarch logs (\S+) > .*\n", cell.stderr).groups()
    assert numbers == [*range(count - 20 - int(left_out.replace(",", ""))), *range(count - 20, count)]
    assert len(numbers) == 100_020 or 3_900_000 < len(cell.stdout) < 4_100_000
    assert len(lines_of(monarch("logs", name).stdout, 0)) == count
