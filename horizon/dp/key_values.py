"""The key-value store in which ranks post their heartbeats, for ranks that Horizon starts.

Note [Only each other]
Torch's TCP store lets anyone who reaches its port read and write every key, and so pose as a rank. Ranks that Horizon
starts therefore open no such port. They find each other through an anonymous file, and post heartbeats over socket
pairs, all of which they inherit. Gloo still listens on the loopback interface and asks nobody who they are, so each
pickle that it carries is signed with a secret that rank 0 sends down the others' pipes.
"""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch.distributed as dist


class KeyValues(Protocol):
    """What the watchdog uses of `torch.distributed.Store`."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, value: str, /) -> bytes: ...


class LocalKeyValues:
    """Rank 0's side, which holds the values. Torch's file store would grow with every heartbeat."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def set(self, key: str, value: str) -> None:
        with self._lock:
            self._values[key] = value.encode()

    def get(self, key: str) -> bytes:
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        with self._lock:
            if self._values.get(key, b"") == expected.encode():
                self._values[key] = value.encode()
            return self._values.get(key, expected.encode())

    def serve(self, connection: Connection) -> None:
        """Answer a `RemoteKeyValues` until its process ends."""
        with connection, suppress(EOFError, OSError):
            while True:
                method, arguments = connection.recv()
                connection.send(getattr(self, method)(*arguments))


class RemoteKeyValues:
    """Another rank's side. If rank 0 is gone it raises `DistError`, as torch's stores do."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def set(self, key: str, value: str) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> bytes:
        return self._ask("get", key)

    def check(self, keys: list[str]) -> bool:
        return self._ask("check", keys)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        return self._ask("compare_set", key, expected, value)

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                self._connection.send((method, arguments))
                return self._connection.recv()
        except (EOFError, OSError) as error:
            raise dist.DistError("rank 0 no longer answers") from error
