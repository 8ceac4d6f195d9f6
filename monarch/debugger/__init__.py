"""One pdb for every rank. `breakpoint()` in a proc stops it, and registers it with one controller."""

from monarch.debugger.commands import Attach, Cast, Continue, DebugCommand, Focus, Help, ListCommand, Quit

__all__ = ["Attach", "Cast", "Continue", "DebugCommand", "Focus", "Help", "ListCommand", "Quit"]
