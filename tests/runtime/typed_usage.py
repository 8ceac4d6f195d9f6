"""Never run: mypy checks it. An ignore that is not needed is an error too, so each marks a mistake that is caught."""

from typing import assert_type

from monarch.actor import (
    Accumulator,
    Actor,
    Channel,
    Future,
    Port,
    ValueMesh,
    as_endpoint,
    concurrent_endpoint,
    endpoint,
    get_or_spawn_controller,
    this_host,
)


class Typed(Actor):
    @endpoint
    async def bare(self, count: int) -> str:
        return "x" * count

    @endpoint(instrument=False)
    def called(self, *, scale: float) -> float:
        return scale

    @concurrent_endpoint
    async def concurrent(self) -> bytes:
        return b""

    @endpoint(explicit_response_port=True)
    def with_port(self, port: Port[int], text: str) -> None:
        port.send(len(text))

    def plain(self, text: str) -> list[str]:
        return text.split()


async def use() -> None:
    procs = await this_host().spawn_procs({"gpus": 2})
    mesh = await procs.spawn("typed", Typed)
    assert_type(await mesh.bare.call(1), ValueMesh[str])
    assert_type(mesh.slice(gpus=0).called.call_one(scale=1.0).get(), float)
    assert_type(mesh.concurrent.choose(), Future[bytes])
    assert_type(mesh.with_port.call_one("text"), Future[int])
    assert_type(as_endpoint(mesh.plain).call_one("text"), Future[list[str]])
    assert_type(next(mesh.bare.stream(1)), Future[str])
    async for text in mesh.bare.stream(1):
        assert_type(text, str)
    assert_type(Accumulator(mesh.bare, 0, lambda total, text: total + len(text)).accumulate(1), Future[int])
    assert_type(await get_or_spawn_controller("one", Typed), Typed)
    port, receiver = Channel[int].open()
    assert_type(receiver.ranked().recv(), Future[tuple[int, int]])
    await mesh.stop()

    mesh.bare.call("one")  # type: ignore[arg-type]
    mesh.called.broadcast()  # type: ignore[call-arg]
    mesh.with_port.call_one(1)  # type: ignore[arg-type]
    mesh.misspelt.call()  # type: ignore[attr-defined]
    port.send("text")  # type: ignore[arg-type]
