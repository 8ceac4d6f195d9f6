"""The actor that runs cells. It has its proc's main thread, since only that can be interrupted."""

import bdb
import contextlib
import faulthandler
import gc
import importlib
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo  # The first optimizer would otherwise import it in every rank.
import torch.distributed as dist

from monarch.collectives import c10d_hooks, guards, stamps, store
from monarch.collectives.c10d_hooks import GroupSpec
from monarch.collectives.child_stores import ChildStores
from monarch.collectives.default_group import DefaultGroup
from monarch.collectives.environment import rank_variables
from monarch.collectives.ledger import Ledger
from monarch.collectives.repair import Repairs, Survey
from monarch.collectives.training import Training
from monarch.collectives.work import is_caused_by_others
from monarch.collectives.world import World
from monarch.debugger import session as debugger
from monarch.hosts.protocol import DUMP_SIGNAL, dump_path
from monarch.logs import orders, tagging
from monarch.logs.format import TRACE
from monarch.logs.tagging import flush_streams
from monarch.runtime import addresses, sources
from monarch.runtime.actor import Actor, control_endpoint, endpoint
from monarch.runtime.context import context, current_rank
from monarch.runtime.errors import format_exception, summarize
from monarch.runtime.frames import is_users, main_thread_frame
from monarch.runtime.node import local_node
from monarch.runtime.serialize import Payload
from monarch.runtime.shape import Extent, Point
from monarch_kernel import assistant, frames, loaders, modules, publisher, transfer
from monarch_kernel.errors import MonarchError
from monarch_kernel.installs import Installs
from monarch_kernel.interrupts import Interrupter
from monarch_kernel.protocol import Cell, Completing, Describing, Ending, Outcome, Probe, Problem
from monarch_kernel.shell import shell

_TELL_OF_TEXTS_EVERY = 64

# Here, so that the fork server does it once. A look at every module would cost each rank 13 MB of shared pages.
modules.watch_imports()
c10d_hooks.watch_batches()


class Identity(NamedTuple):
    host: str
    pid: int
    main_thread: int


class Rank(Actor):
    def __init__(self, extent: Extent, per_host: int, uses_gpus: bool, threads: int | None) -> None:
        self._extent, self._per_host, self._uses_gpus, self._threads = extent, per_host, uses_gpus, threads
        self._inbox = transfer.Inbox(shell.user_ns)
        self._cells_run = itertools.count(1)

    @endpoint
    def set_up(self, ranks: Sequence[int], epoch: int, stores: store.Stores, store_at: tuple[str, int]) -> Identity:
        rank = ranks[current_rank().rank]
        point = Point(rank, self._extent)
        # Scripts take LOCAL_RANK for the number of their GPU, so there it has to follow the real hosts.
        by_host = Point(rank, Extent(["hosts", "gpus"], [self._extent.nelements // self._per_host, self._per_host]))
        is_real = self._uses_gpus or addresses.is_remote(local_node().address)
        os.environ.update(rank_variables(by_host if is_real else point, *store_at))
        importlib.invalidate_caches()  # The user's modules may have been copied here since the fork server looked.
        publisher.prepare_libraries()
        # IPython sets it. Lightning would take this for a lone notebook, refuse DDP, and fork ranks of its own.
        vars(sys).pop("ps1", None)
        modules.report_again()
        if self._threads:
            torch.set_num_threads(self._threads)
        if gpu := torch.device("cuda", by_host["gpus"]) if self._uses_gpus else None:
            torch.cuda.set_device(gpu)
        shell.user_ns.update(
            rank=rank,
            world_size=self._extent.nelements,
            local_rank=int(os.environ["LOCAL_RANK"]),
            coords=dict(point),
            device=gpu or torch.device("cpu"),
            torch=torch,
            dist=dist,
        )
        scratch = os.path.join(
            os.path.dirname(addresses.path_of(local_node().address)), f"{context().actor_instance.mesh_id}-"
        )
        self._world = World(rank, self._extent.nelements, lambda: store.connect(*store_at), epoch, scratch, gpu)
        if addresses.is_remote(local_node().address):  # Later, the store's host may have been lost.
            self._world.move_to(store.connect(*store_at))
        self._child_stores = ChildStores(rank, stores, store_at)
        self._default_group = DefaultGroup(self._world)
        self._training = Training(self._world)
        self._interrupter = Interrupter(self._world.activity)
        shell.before_code, shell.after_code = self._interrupter.before_code, lambda: context().exit(None)
        debugger.interrupt_main_thread = self._interrupter.raise_now
        dumps = os.open(dump_path(local_node().address), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.enable(dumps)
        faulthandler.register(DUMP_SIGNAL, dumps)
        faulthandler.register(signal.SIGTERM, dumps, chain=True)
        os.register_at_fork(after_in_child=lambda: _dump_elsewhere(dumps))
        return Identity(socket.gethostname(), os.getpid(), threading.get_ident())

    @endpoint
    def move_store(self, stores: store.Stores, store_at: tuple[str, int]) -> None:
        self._child_stores.start_at(stores, store_at)
        self._world.move_to(store.connect(*store_at))

    @endpoint
    def join(self, backend: str) -> Ledger:
        if backend != "none" and not dist.is_initialized():
            self._default_group.create(backend)
        return self._world.ledger()

    @endpoint
    def execute(self, cell: Cell) -> Outcome:
        self._begin(cell)
        classes = transfer.classes_in(shell.user_ns) if "class" in cell.source else None
        try:
            if cell.is_post_mortem:
                self._post_mortem()
            else:
                shell.execute(cell.source, cell.filename, cell.keeps_value)
        except KeyboardInterrupt as error:  # It landed between the user's code and ours.
            shell.error = error
        finally:
            self._interrupter.end()
        if classes is not None:
            transfer.share_new_classes(shell.user_ns, classes, cell.token)
        self._world.is_replaying = False
        self._world.end_batches()
        self._default_group.restore()
        flush_streams()
        display, shell.display = shell.display, None
        problem = None if shell.error is None or cell.is_post_mortem else self._describe(shell.error)
        if problem and problem.ending is Ending.RAISED:
            tagging.send(TRACE, logging.ERROR, f"{problem.trace}{problem.message}\n")
        texts = None if next(self._cells_run) % _TELL_OF_TEXTS_EVERY else sources.lent()
        child_store = self._child_stores.end_cell(_is_stop(shell.error))
        return Outcome(problem, display, self._world.ledger(), modules.take_news(), texts, child_store)

    @endpoint
    def stage(self, payload: Payload, refresh: Collection[str]) -> list[str]:
        return self._inbox.stage(payload, refresh)

    @endpoint
    def finish_push(self, commit: bool) -> None:
        self._inbox.finish(commit)

    @endpoint
    def fetch(self, paths: Sequence[str] | None, receiver_has: Collection[str]) -> Payload:
        """Variables, or with None the last cell's value, which is then let go."""
        if paths is None:
            values, shell.value = {"the last expression": shell.value}, None
        else:
            values = {path: transfer.look_up(shell.user_ns, path) for path in paths}
        return transfer.serialize(values, receiver_has)

    @endpoint
    def survey(self, period: int) -> Survey:
        self._training.steps.period = period
        return self._training.survey()

    @endpoint
    def doubt(self, sites: Collection[orders.Site]) -> Ledger:
        self._world.activity.doubt(sites)
        return self._world.ledger()

    @endpoint
    def reconnect(
        self, epoch: int, groups: Sequence[GroupSpec], spared: Collection[str], new_default: str | None, named: int
    ) -> None:
        self._world.reconnect(epoch, groups, spared)
        c10d_hooks.set_groups_named(named)  # Giving up the default group starts the count again.
        if new_default:
            self._default_group.create(new_default, keys=f"default/{epoch}")

    @endpoint
    def choose_default_group(self, name: str | None) -> None:
        self._default_group.choose(name)

    @endpoint
    def settle(self, spared: Collection[str]) -> None:
        self._world.settle(spared)

    @endpoint
    def repair(self, repairs: Repairs, named: int) -> Ledger:
        c10d_hooks.set_groups_named(max(named, c10d_hooks.groups_named()))
        if repairs:
            self._training.repair(repairs)
        return self._world.ledger()

    @endpoint
    def distrust_shared_with(self, replaced: Collection[int]) -> list[str]:
        return self._training.distrust_shared_with(replaced)

    @control_endpoint
    def probe(self, measures_gpu: bool = False) -> Probe:
        """Measuring holds the GIL until CUDA's allocator is free, which may be waiting for a stuck collective."""
        main = threading.main_thread().ident or 0
        stack = frames.stack_of(main_thread_frame())
        cpu_seconds = time.clock_gettime(time.pthread_getcpuclockid(main)) if sys.platform == "linux" else 0.0
        gpus = range(torch.cuda.device_count()) if measures_gpu and torch.cuda.is_initialized() else ()
        gpu_bytes = sum(map(torch.cuda.memory_reserved, gpus)) if gpus else None
        return Probe(self._world.ledger(), stack, cpu_seconds, gpu_bytes, debugger.is_any_stopped())

    @control_endpoint
    def interrupt(self, run: int) -> None:
        self._interrupter.request(run)

    @control_endpoint
    def pause(self, run: int) -> None:
        actor = context().actor_instance
        self._interrupter.pause(run, lambda frame: debugger.debugger_for(actor).stop_now(frame))

    @control_endpoint
    def release(self, reason: str, epoch: int, close: bool, spared: Collection[str]) -> None:
        running = self._interrupter.running
        has_aborted = self._world.release(reason, close, epoch, spared, lambda: self._interrupter.leave_signal(running))
        if has_aborted and running is not None:
            self._interrupter.request(running)  # Or it would compute on with what the aborted operations left.

    @control_endpoint
    def peek(self, expression: str) -> str:
        walk = traceback.walk_stack(main_thread_frame())
        innermost = next((frame for frame, _ in walk if is_users(frame.f_code.co_filename)), None)
        running = self._interrupter.running is not None
        names = {**shell.user_ns, **(innermost.f_locals if innermost and running else {})}
        try:
            with self._beside_the_cell():
                return repr(eval(expression, names))
        except BaseException as error:  # User code: shown in place of the value.
            raise MonarchError(summarize(error)) from None

    @control_endpoint
    def assist(self, question: Completing | Describing) -> Any:
        with self._beside_the_cell():
            return assistant.answer(question)

    @contextlib.contextmanager
    def _beside_the_cell(self) -> Iterator[None]:
        """A collective from this thread would pair with one of the cell's."""
        forbidden = self._world.activity.forbidden_threads
        forbidden.add(threading.get_ident())
        try:
            yield
        finally:
            forbidden.discard(threading.get_ident())
            flush_streams()

    def _begin(self, cell: Cell) -> None:
        tagging.begin_cell(cell.label)
        shell.display_pub.begin(cell.run)
        shell.value, shell.installs = None, Installs(lambda: self._world.store, cell.run, self._world.activity.waits)
        if shell.error is not None and not cell.is_post_mortem:
            with loaders.impatient() if _is_stop(shell.error) else contextlib.nullcontext():
                shell.error = None
                gc.collect()  # An exception and its frames refer to each other.
        for left_by_pdb in ("__return__", "__exception__"):
            shell.user_ns.pop(left_by_pdb, None)
        guards.sweep()
        self._child_stores.begin_cell(cell.child_store)
        stamps.cell, self._training.steps.period = cell.number, cell.period
        orders.begin(cell.period)
        self._world.activity.waits.abandoned = None
        if cell.replay_from is not None:
            self._world.is_replaying = True
            c10d_hooks.set_groups_named(cell.replay_from)
        self._interrupter.begin(cell.run)

    def _post_mortem(self) -> None:
        if shell.error is not None and shell.error.__traceback__:
            with contextlib.suppress(KeyboardInterrupt):
                debugger.debugger_for(context().actor_instance).post_mortem(shell.error)

    def _describe(self, error: BaseException) -> Problem:
        chain = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
            chain.append(cause)
        released = [at for at, each in enumerate(chain) if is_caused_by_others(each)]
        # The rank's own error comes first if it then waited, as in `finally: dist.barrier()`.
        if released and chain[released[-1]] is not chain[-1]:
            error, released = chain[released[-1] + 1], []
        text, summary = format_exception(error, frames.is_left_out), summarize(error)
        ending = Ending.RELEASED if released else Ending.RAISED
        if _is_stop(error) or summary.startswith("RuntimeError: KeyboardInterrupt"):
            ending = Ending.INTERRUPTED
        trace, found, rest = text.rpartition(summary)
        trace, message = (trace, summary + rest) if found else (text + "\n", summary)
        place = frames.users_place(frames.stack_of_error(error))
        return Problem(ending, trace, message, place, self._world.activity.waits.abandoned)


def _is_stop(error: BaseException | None) -> bool:
    """Scripts, and Lightning, answer Ctrl-C by exiting."""
    if isinstance(error, SystemExit):
        return _is_stop(error.__context__)
    return isinstance(error, KeyboardInterrupt | bdb.BdbQuit)


def _dump_elsewhere(dumps: int) -> None:
    """In a forked child, whose last stack would be taken for the rank's."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), dumps, inheritable=False)
    faulthandler.enable(2, all_threads=False)
