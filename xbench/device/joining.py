"""Starting the process group that the environment describes."""

import ipaddress
import json
import os
import socket
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from xbench.errors import RunError, UserError

INTERFACE_ADVICE = "set GLOO_SOCKET_IFNAME on every node to the interface that reaches the others, such as eth0"

# With no launcher, rank 0 serves the store. It must outlive the group, since a quicker rank
# may already have connected for the script's next run.
_last_store: list[dist.Store] = []


def launched_processes() -> int:
    """The process count that torch.distributed.run, or Kubeflow's PyTorchJob, announced."""
    return int(os.environ.get("WORLD_SIZE", 1))


def start_group(backend: str, timeout: timedelta, rendezvous: str = "env://") -> None:
    _check_one_process_a_pod()
    try:
        store, rank, size = next(dist.rendezvous(rendezvous, timeout=timeout))
        _last_store[:] = [store]
        store = dist.PrefixStore(_attempt_name(store, rank, size, timeout), store)
        _check_gloo_addresses(store, rank, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except ValueError as error:
        raise UserError(f"WORLD_SIZE is set, but {error}. Start with torch.distributed.run") from error


def _attempt_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name that only this attempt's processes share.

    The launcher's store outlives a restart and still holds the dead processes' addresses, and its
    restart count can differ between nodes. So each rank asks under a fresh name, and rank 0 answers.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"xbench/ask/{rank}", name)
        name = store.get(f"xbench/answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{name}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise RunError(f"rank {other} did not join within device.timeout_minutes")
            store.set(f"xbench/answer/{store.get(f'xbench/ask/{other}').decode()}", name)
            time.sleep(0.005)
    return name


def _check_gloo_addresses(store: dist.Store, rank: int, size: int) -> None:
    """gloo listens on the address of its host's name, which Debian and Ubuntu set to 127.0.1.1."""
    host = socket.gethostname()
    unreachable = "GLOO_SOCKET_IFNAME" not in os.environ and _is_loopback(host)
    store.set(f"host/{rank}", json.dumps([host, unreachable]))
    hosts = [json.loads(store.get(f"host/{other}")) for other in range(size)]
    hidden = sorted({name for name, unreachable in hosts if unreachable})
    if not hidden or len({name for name, _ in hosts}) == 1:
        return
    # Rank 0 may be serving the store, so it stays until all have read it.
    store.set(f"read/{rank}", "")
    if rank == 0:
        store.wait([f"read/{other}" for other in range(size)])
    raise UserError(
        f"on {', '.join(hidden)}, the host's own name leads to a loopback address or to none, so the other "
        f"nodes could not reach it; {INTERFACE_ADVICE}"
    )


def _is_loopback(host: str) -> bool:
    try:
        address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    except socket.gaierror:
        return True  # gloo then falls back to 127.0.0.1
    return ipaddress.ip_address(address).is_loopback


def _check_one_process_a_pod() -> None:
    pods = os.environ.get("PET_NNODES", "")
    if "LOCAL_RANK" not in os.environ and pods.isdigit() and int(pods) != launched_processes():
        raise UserError(
            f"this job expects {launched_processes()} processes in {pods} pods, but the command starts one a pod; "
            "make it `python -m torch.distributed.run train.py ...`"
        )
