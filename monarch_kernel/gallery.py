"""The ranks' displays in a front end. Equal ones are shown once, whenever each rank's arrives."""

import threading
from dataclasses import dataclass, field

from monarch.logs.terminal import kernel_shell, write
from monarch.runtime.addresses import token
from monarch_kernel import screen
from monarch_kernel.protocol import Bundle, Display

_MOST_REMEMBERED = 1000
_MOST_BYTES = 200_000_000
_NOTHING: Bundle = ({"text/plain": ""}, {})


@dataclass
class _Exhibit:
    """One display, which takes an output of the notebook for each different thing that the ranks show in it."""

    name: str = field(default_factory=token)
    bundles: dict[int, Bundle] = field(default_factory=dict)
    outputs: list[Bundle] = field(default_factory=list)
    showing: str | None = None
    size: int = 0


class Gallery:
    def __init__(self) -> None:
        self._exhibits: dict[str, _Exhibit] = {}
        self._lock = threading.Lock()

    def show(self, display: Display) -> None:
        if not (shell := kernel_shell()):
            for ranks, (data, _) in _group(display.bundles):
                write(1, screen.with_label(ranks, data["text/plain"], display.remark) + "\n")
            return
        with self._lock:
            if (exhibit := self._exhibit_for(display)) is None:
                return
            exhibit.bundles.update(display.bundles)
            groups = _group(exhibit.bundles)
            exhibit.size = display.size * len(groups)
            outputs = [each for ranks, bundle in groups for each in screen.outputs_for(ranks, bundle, display.remark)]
            outputs += [_NOTHING] * (len(exhibit.outputs) - len(outputs))
            for at, output in enumerate(outputs):
                if at >= len(exhibit.outputs) or output != exhibit.outputs[at]:
                    transient = {"display_id": f"monarch-{exhibit.name}-{at}"}
                    shell.display_pub.publish(*output, transient=transient, update=at < len(exhibit.outputs))
            exhibit.outputs = outputs

    def forget(self, keys: set[str]) -> None:
        """These will not be updated where they are: they were cleared, or are to be shown again."""
        with self._lock:
            for key in keys:
                self._exhibits.pop(key, None)

    def _exhibit_for(self, display: Display) -> _Exhibit | None:
        exhibit = self._exhibits.pop(display.key, None)
        if exhibit is None and display.is_update:
            return None
        if exhibit is None:
            exhibit = _Exhibit(showing=display.showing)
        elif not display.is_update and display.showing != exhibit.showing:  # A second view under the same id.
            exhibit = _Exhibit(exhibit.name, showing=display.showing)
        while (
            len(self._exhibits) > _MOST_REMEMBERED or sum(each.size for each in self._exhibits.values()) > _MOST_BYTES
        ):
            del self._exhibits[next(iter(self._exhibits))]
        self._exhibits[display.key] = exhibit
        return exhibit


def _group(bundles: dict[int, Bundle]) -> list[tuple[list[int], Bundle]]:
    return screen.group_equal(sorted(bundles.items()))
