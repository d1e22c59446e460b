"""Which file builds which projector."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.models.towers import gemma4, pixtral, qwen3vl, qwen25vl, siglip
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import TowerFile


class Kind(NamedTuple):
    name: str  # clip.projector_type in GGUF
    build: Callable[[TowerFile], Encoder]
    model_types: str  # model_type in config.json, with spaces between them
    defaults: Mapping[str, Any]  # transformers' own, of the keys of vision_config


def _vit(width: int, layers: int, heads: int, patch: int, **others: object) -> dict[str, object]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "patch_size": patch,
    } | others


_QWEN3 = _vit(1152, 27, 16, 16)

KINDS = (
    Kind("idefics3", siglip.build_idefics3, "idefics3 smolvlm", _vit(1152, 12, 16, 32, image_size=224)),
    Kind("gemma3", siglip.build_gemma3, "gemma3", _vit(768, 12, 12, 16, image_size=224)),
    Kind("gemma4v", gemma4.build, "gemma4", _vit(768, 16, 12, 16, num_key_value_heads=12, head_dim=64)),
    Kind("gemma4uv", gemma4.build_unified, "gemma4_unified", {"mm_embed_dim": 3840, "patch_size": 16}),
    Kind("qwen2.5vl_merger", qwen25vl.build, "qwen2_5_vl", _vit(3584, 32, 16, 14)),
    Kind("qwen3vl_merger", qwen3vl.build, "qwen3_vl qwen3_vl_moe", _QWEN3 | {"deepstack_visual_indexes": [8, 16, 24]}),
    Kind("qwen3vl_merger", qwen3vl.build, "qwen3_5 qwen3_5_moe qwen4_exp", _QWEN3),
    Kind("pixtral", pixtral.build, "mistral3 llava", _vit(1024, 24, 16, 16, image_size=1024)),
)


def kind_of_gguf(metadata: Fields) -> Kind:
    if metadata.values.get("general.architecture") != "clip":
        raise BadFileError(metadata.path, "this is no projector", "give --mmproj the model's file named mmproj-*.gguf")
    key = "clip.vision.projector_type" if "clip.vision.projector_type" in metadata else "clip.projector_type"
    name = metadata.get(key, str, "mlp")  # the first projectors had no type
    if not metadata.get("clip.has_vision_encoder", bool, False):
        raise BadFileError(metadata.path, "this projector is not for images", "give --no-mmproj to serve only text")
    known = {kind.name: kind for kind in KINDS}
    if name not in known:
        hint = f"use a model with one of {', '.join(sorted(known))}, or give --no-mmproj to serve only text"
        raise BadFileError(metadata.path, f"the projector type {quote(name)} is not supported", hint)
    return known[name]


def kind_of_folder(config: Fields) -> Kind | None:
    """Gives None for a model that has no tower, or one of a type that is not supported."""
    name = config.get("model_type", str)
    if "vision_config" not in config:
        return None
    if name == "llava" and config.section("vision_config").values.get("model_type") != "pixtral":
        return None
    return next((kind for kind in KINDS if name in kind.model_types.split()), None)
