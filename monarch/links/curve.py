"""The only sockets that are not private to the user. Both ends of each must hold the user's key."""

import zmq
from zmq.utils import z85

CHUNK = 256 << 10
"""The most data in one packet. Small ones let encrypting, sending and decrypting overlap."""

Socket = zmq.Socket[bytes]


def dial(context: zmq.Context[Socket], key: bytes) -> Socket:
    """A socket that is ready to connect."""
    socket = _socket(context, zmq.DEALER, key)
    socket.curve_serverkey = socket.curve_publickey = zmq.curve_public(key)
    socket.reconnect_ivl, socket.reconnect_ivl_max = 100, 500
    return socket


def listen(context: zmq.Context[Socket], key: bytes) -> tuple[Socket, Socket]:
    """A socket that is ready to bind, and the one on which `authenticate` must answer for it."""
    questions = context.socket(zmq.REP)
    questions.bind("inproc://zeromq.zap.01")
    socket = _socket(context, zmq.ROUTER, key)
    socket.curve_server, socket.zap_domain, socket.backlog = True, b"monarch", 1024
    return socket, questions


def authenticate(questions: Socket, question: list[bytes], key: bytes) -> None:
    """Answer libzmq's question whether a peer may come in (ZAP). By itself, CURVE admits any client key."""
    version, request, *_, mechanism, theirs = question
    is_user = mechanism == b"CURVE" and z85.encode(theirs) == zmq.curve_public(key)
    questions.send_multipart([version, request, b"200" if is_user else b"400", b"", b"", b""])


def _socket(context: zmq.Context[Socket], kind: int, key: bytes) -> Socket:
    socket = context.socket(kind)
    socket.curve_secretkey = key
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.maxmsgsize = 2 * CHUNK  # Or a stranger's first bytes could have any amount of memory set aside.
    return socket
