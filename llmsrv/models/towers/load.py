"""From an mmproj file or a model's folder to a tower that is ready to compile."""

import math
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote, unreadable
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.safetensors_file import read_safetensors
from llmsrv.graph import HIDDEN, Rows, Weight
from llmsrv.graph.tower import Tower
from llmsrv.media.processor import ImageProcessor
from llmsrv.media.sizes import Size
from llmsrv.models.load import Model
from llmsrv.models.towers import pixtral
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import USE_ANOTHER, TowerFile, tower_tensors
from llmsrv.models.towers.registry import Kind, kind_of_folder, kind_of_gguf
from llmsrv.system.errors import StartupError

MOST_PATCHES = 1 << 16  # of one image

_MOST_PIXELS = 1 << 26  # of one image, once it is resized
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_USE_ITS_OWN = "give the mmproj file that was published with this model, or --no-mmproj"


@dataclass(frozen=True)
class Projector:
    path: Path  # the mmproj file, or the folder
    tower: Tower
    processor: ImageProcessor
    warnings: tuple[str, ...] = ()


def has_tower(folder: Path) -> bool:
    """Says whether a model's folder has the weights of a tower that llmsrv can run."""
    kind = kind_of_folder(Fields.from_json(folder / "config.json"))
    return kind is not None and bool(tower_tensors(read_safetensors(folder)))


def load_projector(path: Path, model: Model, *, min_tokens: int = 0, max_tokens: int = 0) -> Projector:
    """Maps the tower that serves this model. The limits are those of the flags, and 0 keeps the model's own."""
    try:
        kind, file = _open_folder(path) if path.is_dir() else _open_gguf(path)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from error
    if kind.name == "pixtral" and not file.has(pixtral.BREAK_TENSOR, ""):
        file.add(pixtral.BREAK_TENSOR, _embedding_of(pixtral.BREAK_TOKEN, model, path))
    encoder = kind.build(file)
    file.check_all_used()
    _check_pair(file, encoder, model)
    processor, warnings = _with_limits(_with_filter(file, encoder.processor), min_tokens, max_tokens)
    most_tokens = _most_tokens(file, encoder, processor, max(min_tokens, max_tokens))
    most_rows = most_tokens * encoder.patching.merge**2
    if processor.row_breaks:  # an image is at most a column of the longest side, in its proportions
        most_tokens += math.isqrt(most_tokens * math.ceil(processor.longest_side / processor.token_side)) + 1
    closing = processor.frame(processor.plan(Size(1, 1)))[-1].strip()
    if _token_named(model, closing) is None:
        warnings += (f"{model.name} has no token {quote(closing)}, so {path.name} is likely for another model",)
    settings = kind.name, *astuple(encoder.patching), *encoder.host_settings
    tower = Tower(encoder.graph, encoder.encode, most_rows, most_tokens, encoder.host_weights, settings)
    return Projector(path, tower, processor, warnings)


def _open_gguf(path: Path) -> tuple[Kind, TowerFile]:
    metadata, tensors = read_gguf(path)
    kind = kind_of_gguf(metadata)
    return kind, TowerFile.from_gguf(kind.name, metadata, tensors)


def _open_folder(folder: Path) -> tuple[Kind, TowerFile]:
    config = Fields.from_json(folder / "config.json")
    if (kind := kind_of_folder(config)) is None:
        cause = f"a model of type {quote(config.values['model_type'])} has no tower that is supported"
        raise BadFileError(config.path, cause, USE_ANOTHER)
    return kind, TowerFile.from_folder(kind.name, config, read_safetensors(folder), kind.defaults)


def _embedding_of(token: str, model: Model, path: Path) -> Weight:
    number, lookup = _token_named(model, token), model.graph.embed[0]
    if number is None or not isinstance(lookup, Rows) or number >= lookup.table.rows:
        raise BadFileError(path, f"this projector needs the token {token}, which {model.name} lacks", _USE_ITS_OWN)
    return Weight.from_floats(token, lookup.table.to_floats(slice(number, number + 1))[0])


def _token_named(model: Model, text: str) -> int | None:
    return model.tokenizer.encoder.token_to_id(text)


def _check_pair(file: TowerFile, encoder: Encoder, model: Model) -> None:
    graph, decoder = encoder.graph, model.graph
    width = graph.part(len(graph.layers) - 1).outputs[HIDDEN]
    if width != (wanted := decoder.embedding_width):
        cause = f"this {file.family} projector gives {width} floats a token, but {model.name} takes {wanted}"
        raise BadFileError(file.path, cause, _USE_ITS_OWN)
    if decoder.longest_input or decoder.has_rope_axes != file.family.startswith("qwen"):
        raise BadFileError(file.path, f"a {file.family} projector is not for the family of {model.name}", _USE_ITS_OWN)


def _with_filter(file: TowerFile, processor: ImageProcessor) -> ImageProcessor:
    file.expect_in(file.processor, "do_resize", True)
    file.expect_in(file.processor, "resample", *range(len(_FILTERS)))
    if "resample" not in file.processor:
        return processor
    return replace(processor, resample=_FILTERS[file.processor.get("resample", int)])


def _with_limits(processor: ImageProcessor, least: int, most: int) -> tuple[ImageProcessor, tuple[str, ...]]:
    """Applies the flags, and warns of those that this projector cannot follow. One flag may move the other limit."""
    if most and least > most:
        raise StartupError("--image-min-tokens is more than --image-max-tokens; lower it")
    warnings = []
    name, tile_tokens = processor.projector, (processor.tile_side // processor.token_side) ** 2
    if least and (processor.tile_side or name.startswith("gemma4")):
        warnings.append(f"--image-min-tokens has no effect, since a {name} projector enlarges every small image")
        least = 0
    if 0 < most < tile_tokens:
        warnings.append(f"--image-max-tokens cannot be met, since a {name} projector makes {tile_tokens} or more")
    most = most or (processor.max_tokens and max(processor.max_tokens, least))
    least = least or min(processor.min_tokens, most)
    return replace(processor, min_tokens=least, max_tokens=most), tuple(warnings)


def _most_tokens(file: TowerFile, encoder: Encoder, processor: ImageProcessor, asked: int) -> int:
    """Gives the most tokens in the grid of one tile, and refuses sizes that the tower cannot take."""
    side = processor.token_side
    most = (processor.tile_side // side) ** 2 or processor.max_tokens
    limit = min(MOST_PATCHES // encoder.patching.merge**2, _MOST_PIXELS // side**2, encoder.longest_row)
    if most > limit and most == asked:
        raise StartupError(f"--image-min-tokens and --image-max-tokens are {limit} at most with this projector")
    if most > limit:
        raise file.unsupported(f"an image of {most} tokens, which is more than {limit},")
    if processor.longest_side**2 > _MOST_PIXELS:
        raise file.unsupported(f"an image of {processor.longest_side} pixels a side")
    return most
