"""Makes a tiny DeepSeek V4's weights, whose experts are exact in FP4. It needs only NumPy, for both venvs."""

import re
import zlib

import numpy as np

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def with_tables_and_fp4(tensors, experts):
    """Replaces the seeded values of the routed experts and the hash tables."""

    def own(name, values):
        if name.endswith("tid2eid"):
            return _random(name).rand(len(values), experts).argsort()[:, : values.shape[1]].astype(np.int64)
        if ".experts." not in name:
            return values
        codes, exponents = _fp4_parts(name, values.shape)
        return np.ldexp(np.r_[_FP4, -_FP4][codes], exponents.repeat(32, axis=1).astype(np.int32) - 127)

    return {name: own(name, values) for name, values in tensors.items()}


def published_name(name):
    """Gives DeepSeek's name for a tensor that transformers saved."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return re.sub(r"\.attn\.norm\.", ".attn.kv_norm.", name)


def as_published(tensors):
    """Gives the tensors under DeepSeek's names, with each routed expert as packed FP4 and its scales."""
    published = {published_name(name): values for name, values in tensors.items()}
    for name in (name for name in tensors if ".experts." in name):
        codes, exponents = _fp4_parts(name, tensors[name].shape)
        published[published_name(name)] = codes[:, ::2] | codes[:, 1::2] << 4
        published[published_name(name).removesuffix("weight") + "scale"] = exponents
    return published


def _fp4_parts(name, shape):
    random = _random(name)
    return random.randint(0, 16, shape, np.uint8), random.randint(121, 123, (shape[0], shape[1] // 32), np.uint8)


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))
