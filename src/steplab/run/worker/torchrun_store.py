"""Reads and writes one key of torchrun's store, for a coordinator that has no torch."""

from datetime import timedelta

import torch.distributed as dist

_TIMEOUT = timedelta(seconds=120)


class TorchrunStoreWorker:
    def post(self, host: str, port: int, hosts: bool, key: str, address: bytes) -> None:
        # Keep a reference: if this process hosts the store, it closes when the object is freed.
        self._store = dist.TCPStore(host, port, is_master=hosts, timeout=_TIMEOUT)
        self._store.set(key, address.decode())

    def read(self, host: str, port: int, _: bool, key: str) -> bytes | None:
        store = dist.TCPStore(host, port, timeout=_TIMEOUT)
        return store.get(key) if store.check([key]) else None
