"""What a mesh's fork server does once. Each rank would take time over it, and lose the memory that it shares."""

import monarch_kernel.coordinator
import monarch_kernel.inspection  # noqa: F401
from monarch.collectives import c10d_hooks, reverse_dns
from monarch_kernel.shell import shell

c10d_hooks.clear_compiler_caches()
reverse_dns.give_up()
shell.rehearse()
