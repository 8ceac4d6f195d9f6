"""`python -m monarch_kernel -f CONNECTION_FILE`, as the kernelspec runs it."""

import os
import sys

# `-m` puts the notebook's folder first, where a random.py would shadow the standard one. IPython adds it later.
if sys.path and sys.path[0] in ("", os.getcwd()):
    del sys.path[0]

from ipykernel.kernelapp import IPKernelApp

from monarch_kernel.kernel import MonarchKernel

IPKernelApp.launch_instance(kernel_class=MonarchKernel)
