"""One view of a tower's settings and tensors, be they in an mmproj GGUF file or in a model's folder."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Weight
from llmsrv.models.checkpoint import Checkpoint, Names
from llmsrv.models.options import LoadOptions

USE_ANOTHER = "use another projector, or give --no-mmproj to serve only text"

# Releases of transformers nest a folder's tensors in several ways. The name that towers use comes last.
_RENAMES = (
    (re.compile(r"^model\."), ""),
    (re.compile(r"^(vision_tower\.vision_model|vision_tower|vision_model|vision_embedder|visual)\."), "tower."),
    (re.compile(r"^embed_vision\.multimodal_embedder\."), "embed_vision."),
    (re.compile(r"^embed_vision\.(?=patch_|pos_)"), "tower."),
)
_OF_TOWER = ("tower.", "connector.", "multi_modal_projector.", "embed_vision.")
_OF_AUDIO = ("a.", "mm.a.")


class TowerFile(Checkpoint):
    """Has `settings` from clip.vision.* or from vision_config, and a folder's two other kinds of settings."""

    def __init__(
        self,
        path: Path,
        projector: str,
        settings: Fields,
        tensors: dict[str, Weight],
        *,
        outer: Fields | None = None,
        processor: Fields | None = None,
    ) -> None:
        super().__init__(path, projector, settings, tensors, LoadOptions(), is_gguf=outer is None)
        self.outer = outer or settings  # all of config.json
        self.processor = processor or settings  # the image processor's

    @classmethod
    def from_gguf(cls, projector: str, metadata: Fields, tensors: dict[str, Weight]) -> "TowerFile":
        """Leaves an audio tower in the same file unread."""
        kept = {name: weight for name, weight in tensors.items() if not name.startswith(_OF_AUDIO)}
        return cls(metadata.path, projector, metadata, kept)

    @classmethod
    def from_folder(
        cls, projector: str, config: Fields, tensors: dict[str, Weight], defaults: Mapping[str, Any]
    ) -> "TowerFile":
        folder = config.path.parent
        given = {key: value for key, value in config.section("vision_config").values.items() if value is not None}
        settings = Fields(config.path, {**defaults, **given})
        processor = Fields.from_json(folder / "processor_config.json", optional=True).section("image_processor")
        if not processor.values:
            processor = Fields.from_json(folder / "preprocessor_config.json", optional=True)
        return cls(folder, projector, settings, tower_tensors(tensors), outer=config, processor=processor)

    def key(self, gguf: str, hugging_face: str) -> str:
        return self.pick(f"clip.vision.{gguf}", hugging_face)

    def unsupported(self, what: str) -> BadFileError:
        return BadFileError(self.settings.path, f"{what} is not supported in a {self.family} projector", USE_ANOTHER)

    def expect_in(self, settings: Fields, key: str, *allowed: object) -> None:
        """Refuses any other value for a key of `outer` or `processor`."""
        if key in settings and settings.values[key] not in allowed:
            raise BadFileError(settings.path, f"{key} {quote(settings.values[key])} is not supported", USE_ANOTHER)

    def add(self, names: Names, weight: Weight) -> None:
        """Supplies a tensor that the file lacks."""
        self._tensors[self.pick(*names)] = weight

    def kernel(self, names: Names, width: int, patch: int) -> Weight:
        """Reads the convolution that embeds patches, as a matrix whose inputs are [3, patch, patch]."""
        weight = self.floats(names, width, 3, patch, patch)
        return replace(weight, shape=(width, 3 * patch * patch), data=weight.data.reshape(width, -1))


def tower_tensors(tensors: dict[str, Weight]) -> dict[str, Weight]:
    """Picks a folder's tensors that serve images, under the names that towers use."""

    def usual(name: str) -> str:
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        return name

    renamed = {usual(name): weight for name, weight in tensors.items()}
    return {name: weight for name, weight in renamed.items() if name.startswith(_OF_TOWER)}
