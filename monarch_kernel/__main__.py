"""`python -m monarch_kernel -f CONNECTION_FILE`, as the kernelspec runs it."""

import os
import sys

# `-m` puts the notebook's folder first, where a random.py would shadow the standard one. IPython adds it later.
if sys.path and sys.path[0] in ("", os.getcwd()):
    del sys.path[0]

from monarch_kernel import head_start

head_start.for_kernel()

from ipykernel.kernelapp import IPKernelApp  # noqa: E402

from monarch_kernel.kernel import MonarchKernel  # noqa: E402

IPKernelApp.launch_instance(kernel_class=MonarchKernel)
