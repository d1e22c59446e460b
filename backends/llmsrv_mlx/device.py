"""MLX's one device, and its memory."""

import mlx.core as mx

from llmsrv.backend import Device
from llmsrv.system.limits import host_memory

# MLX keeps freed buffers for reuse, by default until memory runs out. A server's shapes vary, so few are reused.
_CACHE_BYTES = 512 << 20


def is_gpu() -> bool:
    return mx.default_device().type == mx.DeviceType.gpu


def is_metal() -> bool:
    return is_gpu() and mx.metal.is_available()


def describe() -> Device:
    total, free = host_memory()
    if not is_gpu():
        return Device("MLX0", "MLX on the processor; slow, for testing", total, free, shares_host_memory=True)
    facts = mx.device_info()
    name = str(facts["device_name"])
    if not mx.metal.is_available():
        return Device("MLX0", name, int(facts["total_memory"]), int(facts["free_memory"]))
    limit = _working_set()
    # macOS compresses and pages out other programs to make room, so what it calls available is far too little.
    return Device("MTL0", name, limit, max(0, limit - mx.get_active_memory()), shares_host_memory=True)


def prepare() -> None:
    mx.set_cache_limit(_CACHE_BYTES)
    if is_metal():
        mx.set_wired_limit(_working_set())  # or a large model's weights are paged out between steps


def _working_set() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])
