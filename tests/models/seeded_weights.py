"""Makes a tiny model's weights from their names. Both venvs import this file, so it needs only NumPy."""

import zlib

import numpy as np


def seeded_tensors(layout):
    """Takes each tensor's shape and mean, or its `integers`. Norms and biases are random, so a wrong wiring shows."""

    def deviation(name, shape):
        if len(shape) < 2:
            return 1 if name.endswith(("sinks", "A_log")) else 0.3
        if name.endswith("bias") or "embed" in name or "wte" in name:
            return 0.25
        if name.endswith("gate_up_proj") and f"{name}_bias" in layout:
            return 0.5  # so that gpt-oss's clamp matters
        return shape[-1] ** -0.5

    def values(name, shape, mean):
        random = np.random.RandomState(zlib.crc32(name.encode()))  # its stream is frozen, so records outlive NumPy's
        return np.asarray(random.standard_normal(shape) * deviation(name, shape) + mean, np.float32)

    return {
        name: np.array(each["integers"], np.int64)
        if "integers" in each
        else values(name, each["shape"], each.get("mean", 0))
        for name, each in layout.items()
    }
