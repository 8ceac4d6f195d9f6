"""The Monarch kernel: IPython's own, with the magics loaded."""

from typing import Any

from ipykernel.ipkernel import IPythonKernel

import monarch


class MonarchKernel(IPythonKernel):
    implementation = "monarch"
    implementation_version = monarch.__version__

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shell.extension_manager.load_extension("monarch_magics")  # type: ignore[union-attr]
