"""llama-server's flags for the threads of prompts and of drafts. One pool computes it all here, so they must agree."""

from dataclasses import replace

from llmsrv.cli.flags import GROUPS, Flag
from llmsrv.cli.settings import Given
from llmsrv.system.cpus import CpuWish
from llmsrv.system.errors import StartupError

_OTHER_NAMES = {
    "cpus.mask": "-Cb --cpu-mask-batch -Cd --cpu-mask-draft --spec-draft-cpu-mask "
    "-Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch",
    "cpus.range": "-Crb --cpu-range-batch -Crd --cpu-range-draft --spec-draft-cpu-range",
    "cpus.strict": "--cpu-strict-batch --cpu-strict-draft --spec-draft-cpu-strict "
    "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch",
    "cpus.priority": "--prio-batch --prio-draft --spec-draft-prio --prio-batch-draft --spec-draft-prio-batch",
    "cpus.poll": "--poll-batch --poll-draft --spec-draft-poll --poll-batch-draft --spec-draft-poll-batch",
}
_TWINS: dict[str, Flag] = {
    name: flag for group in GROUPS.values() for flag in group for name in _OTHER_NAMES.get(flag.field, "").split()
}
POOL_FLAGS = {name: replace(twin, field=name, names=name) for name, twin in _TWINS.items()}


def take_pool_flags(given: Given, cpus: CpuWish) -> None:
    """Takes these flags out of `given`, and refuses one that asks for something else than its twin does."""
    for name in [name for name in given if name in _TWINS]:
        twin, value = _TWINS[name], given.pop(name)
        own = getattr(cpus, twin.field.removeprefix("cpus."))
        both_poll = twin.field == "cpus.poll" and value == 1 and own  # llama-server documents these as 0 or 1
        if value != own and not both_poll:
            twin_name = twin.names.split()[-1]
            raise StartupError(
                f"{name} differs from {twin_name}, and the same threads compute prompts, replies and drafts; "
                f"give that value to {twin_name}, or leave {name} out"
            )
