"""Which rank this process is, as Lightning's cluster environments tell."""

import ipaddress
import os
from dataclasses import dataclass

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from splatlab.errors import SplatlabError, require

_NODE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    node_rank: int
    address: str  # of the first rank's node
    port: int  # 0: any that is free
    workers: int  # the further ranks of its node that this one starts
    is_on_one_machine: bool  # the whole run

    @property
    def endpoint(self) -> str:
        return f"{self.address}:{self.port}"


def find_rank(devices: int, nodes: int) -> RankInfo:
    """Under torchrun, under `srun`, or started by hand once on each node."""
    size, settings = devices * nodes, f"trainer.devices={devices} trainer.num_nodes={nodes}"
    try:
        cluster = _cluster()
        local_rank, node_rank = cluster.local_rank(), cluster.node_rank()
        if not isinstance(cluster, LightningEnvironment):
            started, rank = cluster.world_size(), cluster.global_rank()
            require(started == size, f"{settings} needs {size} processes, and {started} started.")
        elif nodes == 1 and not cluster.creates_processes_externally:
            return RankInfo(0, size, 0, 0, _LOOPBACK, 0, devices - 1, is_on_one_machine=True)
        else:
            missing = ", ".join(name for name in _NODE_VARIABLES if name not in os.environ)
            require(
                not missing,
                f"{settings} needs torchrun, srun, or these variables on each node: {missing}. "
                "On one machine, set trainer.num_nodes=1.",
            )
            rank = node_rank * devices + local_rank
        address, port = cluster.main_address, cluster.main_port
    except (ValueError, KeyError, RuntimeError) as error:
        raise SplatlabError(
            f"Cannot tell this process's rank from its variables: {error}"
        ) from None
    require(
        0 <= local_rank < devices and 0 <= node_rank < nodes,
        f"{settings} has no place for process {local_rank} of node {node_rank}. Both count from 0.",
    )
    require(0 < port < 2**16, f"MASTER_PORT must be from 1 to 65535, not {port}.")
    if nodes == 1 and not isinstance(cluster, TorchElasticEnvironment):
        address = _LOOPBACK  # Slurm gives the node's name
    workers = 0 if cluster.creates_processes_externally else devices - 1
    is_local = nodes == 1 or _is_loopback(address)
    return RankInfo(rank, size, local_rank, node_rank, address, port, workers, is_local)


def is_started_by_cluster() -> bool:
    """Whether this process is one of several that all run the same command."""
    return _cluster().creates_processes_externally


def _cluster() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return SLURMEnvironment(auto_requeue=False) if _has_slurm_siblings() else LightningEnvironment()


def _has_slurm_siblings() -> bool:
    """A lone task, such as submitit's job or a batch script's own command, starts its ranks."""
    if tasks := os.environ.get("SLURM_STEP_NUM_TASKS"):  # Lightning misses `srun` within `salloc`
        return int(tasks) > 1
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH"
    tasks = os.environ.get("SLURM_NTASKS", "1")
    return int(tasks) > 1 and SLURMEnvironment.detect() and not is_batch_script


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.IPv4Address(address).is_loopback
    except ValueError:
        return address == "localhost"
