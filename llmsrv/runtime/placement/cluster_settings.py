"""Holds the values of --rpc and its companions. Importing this loads nothing of the cluster."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClusterSettings:
    workers: tuple[str, ...] = ()  # their names, in the order of their layers
    listen: tuple[str, int | None] | None = None  # where they join; None is the address that faces them
    token: str | None = field(default=None, repr=False)
    timeout: int = 10  # seconds of silence after which a worker is lost
    memory_mib: tuple[int, ...] = ()  # one cap for all workers, or one for each
    ray_address: str | None = None  # of an existing cluster; None starts llmsrv's own
