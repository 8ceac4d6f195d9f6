"""Messages as a link's chunks, and back.

Messages go in pickled batches, each after its length. If a batch ends with a message whose body is in shared memory,
that body's bytes follow, and are put straight into shared memory at the other end.
"""

import itertools
import mmap
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence

from monarch.links.curve import CHUNK
from monarch.runtime import bulk
from monarch.runtime.messages import TAGS, Call, Message, Relay, Release, Reply, Spawn

_WITH_BODY = {TAGS[Call], TAGS[Spawn], TAGS[Reply]}
_LENGTH = 8


def is_bulk(relay: Relay) -> bool:
    return relay.tag in _WITH_BODY and bulk.segment_of(relay.fields[-1]) is not None


def as_chunks(batch: Sequence[Relay], send: Callable[[str, Message], None]) -> Iterator[bytes]:
    """Only the last of the batch may be bulk. Its sender is told through `send` once it has been read."""
    if not is_bulk(last := batch[-1]):
        return _pickled(batch)
    sizes, _, (_, *segment) = last.fields[-1]
    try:
        with bulk.open_segment(*segment) as descriptor:  # Now, while the sender lives.
            pages = mmap.mmap(descriptor, sum(sizes), prot=mmap.PROT_READ)
    except OSError as error:
        return _pickled([*batch[:-1], _with_body(last, bytes(bulk.unreadable(error).stream))])
    return itertools.chain(_pickled(batch), _bulk(pages, last, send))


def receiver(segments: bulk.SegmentPool, deliver: Callable[[list[Relay]], None]) -> Generator[None, memoryview]:
    """Is sent each chunk of one link."""
    while True:
        chunk = yield
        size, data = int.from_bytes(chunk[:_LENGTH]), bytearray(chunk[_LENGTH:])
        if len(data) != min(size, CHUNK):
            raise ValueError("a batch does not begin with its length")
        while len(data) < size:
            data += yield
        batch = list(map(Relay._make, pickle.loads(data)))
        if is_bulk(batch[-1]):
            last = batch.pop()
            deliver(batch)
            batch = [(yield from _receive_bulk(segments, last))]
        deliver(batch)
        del batch, data


def _receive_bulk(segments: bulk.SegmentPool, relay: Relay) -> Generator[None, memoryview, Relay]:
    sizes, starts, _ = relay.fields[-1]
    total, offset = sum(sizes), 0
    # The first reader stands for this function, so that the segment stays even if the receivers end meanwhile.
    segment = segments.reserve(total, ["", *relay.receivers]) if bulk.CAN_SHARE else None
    pages = segment.pages if segment else bytearray(total)
    try:
        while offset < total:
            chunk = yield
            pages[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
    finally:
        if segment:
            for reader in ["", *(relay.receivers if offset < total else ())]:
                segments.release(reader, segment.inode)
    if segment:
        return _with_body(relay, (sizes, starts, segments.source_for(segment)))
    ends = itertools.accumulate(sizes)
    return _with_body(relay, (sizes, starts, [pages[end - size : end] for size, end in zip(sizes, ends, strict=True)]))


def _pickled(batch: Sequence[Relay]) -> Iterator[bytes]:
    data = pickle.dumps(list(map(tuple, batch)), 5)
    yield len(data).to_bytes(_LENGTH) + data[:CHUNK]
    for start in range(CHUNK, len(data), CHUNK):
        yield data[start : start + CHUNK]


def _bulk(pages: mmap.mmap, relay: Relay, send: Callable[[str, Message], None]) -> Iterator[bytes]:
    with pages:
        for start in range(0, len(pages), CHUNK):
            yield pages[start : start + CHUNK]
    sender, _, _, inode = relay.fields[-1][2]
    for receiver in relay.receivers:
        send(sender, Release(inode, receiver))


def _with_body(relay: Relay, body: object) -> Relay:
    return relay._replace(fields=(*relay.fields[:-1], body))
