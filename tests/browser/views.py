"""The log widget and the panel, as a user sees them."""

from playwright.sync_api import expect

from tests.support import wait_until

_ROWS = """root => [...root.querySelectorAll('.monarch-row')].map(row =>
    [...row.querySelectorAll('.monarch-label, .monarch-count, .monarch-origin, .monarch-text')]
        .map(part => part.textContent).join(' ').trim())"""


class View:
    def __init__(self, root):
        self.root = root
        self.text, self.ranks = root.get_by_label("Filter text"), root.get_by_label("Filter ranks")
        self.level, self.stream = root.get_by_label("Filter levels"), root.get_by_label("Filter streams")
        self.tiles, self.summary = root.locator(".monarch-tile"), root.locator(".monarch-summary")

    def button(self, name):
        return self.root.get_by_role("button", name=name)

    def rows(self):
        """Those in sight, as "[0-3] text"."""
        return self.root.evaluate(_ROWS)

    def states(self):
        return self.tiles.evaluate_all("tiles => tiles.map(tile => tile.dataset.state)")

    def expect_rows(self, *rows, in_any_order=False):
        arrange = sorted if in_any_order else list
        _expect(lambda: arrange(self.rows()), arrange(rows))

    def expect_last_row(self, row):
        _expect(lambda: self.rows()[-1:], [row])

    def expect_states(self, *states):
        _expect(self.states, list(states))


def widget_in(cell):
    root = cell.locator(".monarch-widget")
    expect(root).to_be_visible()
    return View(root)


def open_panel(lab):
    lab.command("monarch:show-panel")
    return View(lab.page.locator("#monarch-panel"))


def _expect(read, expected):
    try:
        wait_until(lambda: read() == expected)
    except TimeoutError:
        assert read() == expected
