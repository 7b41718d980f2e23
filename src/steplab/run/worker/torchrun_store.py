"""Reads and writes one key of torchrun's store, for a coordinator that has no torch."""

from datetime import timedelta

import torch.distributed as dist

_PATIENCE = timedelta(seconds=120)


class TorchrunStoreWorker:
    def post(self, host: str, port: int, hosts: bool, key: str, notice: bytes) -> None:
        # Kept, because the store ends with it where this is its host.
        self._store = dist.TCPStore(host, port, is_master=hosts, timeout=_PATIENCE)
        self._store.set(key, notice.decode())

    def read(self, host: str, port: int, _: bool, key: str) -> bytes | None:
        store = dist.TCPStore(host, port, timeout=_PATIENCE)
        return store.get(key) if store.check([key]) else None
