"""Has transformers show tiny models an image, and llama.cpp's converter convert them: run_towers.py JOBS.json.

It runs in the oracles' venv. A job is as in run_converter.py, and also leaves NAME.npz with transformers' image
embeddings and logits, and NAME.mmproj.gguf. A job that is `published` names a real model, which it only runs.
"""

import importlib
import json
import logging
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from run_converter import convert, write_and_run
from safetensors.numpy import save_file
from seeded_weights import seeded_tensors

_PROCESSORS = {
    "idefics3": ("idefics3", "Idefics3", {"do_image_splitting": False}),
    "qwen3vl_merger": ("qwen2_vl", "Qwen2VL", {}),
    "qwen2.5vl_merger": ("qwen2_vl", "Qwen2VL", {}),
    "gemma3": ("gemma3", "Gemma3", {}),
    "gemma4v": ("gemma4", "Gemma4", {}),
    "gemma4uv": ("gemma4", "Gemma4", {"pooling_kernel_size": 1}),
    "pixtral": ("pixtral", "Pixtral", {}),
}
_MEANS = {"_min": -1.5, "_max": 1.5, "std_scale": 1}  # so that clamps matter, and leave something


def write(folder, job):
    write_and_run(folder, job | {"tokens": [5, 6]})
    path = Path(f"{folder}.layout.json")
    layout = json.loads(path.read_text())
    if job["projector"] == "gemma3":  # as it is published, which the converter expects. transformers reads both
        layout = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in layout.items()}
    for name, each in layout.items():
        for end in filter(name.endswith, _MEANS):
            each["mean"] = _MEANS[end]
    path.write_text(json.dumps(layout))
    save_file(seeded_tensors(layout), folder / "model.safetensors", {"format": "pt"})


def image_inputs(folder, job):
    """Has the model's own processor normalize the pixels and cut them into patches."""
    family, name, options = _PROCESSORS[job["projector"]]
    module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    processor = getattr(module, f"{name}ImageProcessorPil").from_pretrained(folder)
    if job["projector"] == "gemma4uv":  # its own needs torchvision, and gives this with patches three times the side
        options = options | {"patch_size": 3 * processor.patch_size}
    given = processor([Image.fromarray(np.load(job["pixels"]))], do_resize=False, return_tensors="pt", **options)
    return {key: value for key, value in given.items() if key.startswith(("pixel_", "image_"))}


def run(folder, job):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report  # it would make them up
    image, tokens = image_inputs(folder, job), torch.tensor([job["tokens"]])
    is_image = (tokens == model.config.image_token_id).long()
    marks = {}
    if job["projector"] == "gemma3":
        marks = {"token_type_ids": is_image}
    elif job["projector"].startswith(("qwen", "gemma4")):
        marks = {"mm_token_type_ids": is_image}
    if job["projector"] == "gemma4uv":  # `forward` lets all layers see both ways, and `generate` only the sliding ones
        states, positions = torch.zeros(*tokens.shape, 1), torch.arange(tokens.shape[1])[None]
        marks["attention_mask"] = model.create_masks_for_generate(model.config, states, None, None, positions, is_image)
    given = {}
    decoder = getattr(model.model, "language_model", None) or model.model.text_model
    decoder.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True)
    with torch.no_grad():
        logits = model(input_ids=tokens, **image, **marks).logits[0]
    first, last = is_image[0].nonzero()[[0, -1], 0]
    stack = [
        torch.cat(list(each)) if isinstance(each, tuple) else each
        for each in given.get("deepstack_visual_embeds") or []
    ]
    embeddings = torch.cat([given["inputs_embeds"][0, first : last + 1], *stack], dim=1)
    np.savez(job["out"], embeddings=embeddings.numpy(), logits=logits[last + 1 :].numpy())


def convert_both(folder, job):
    stem = Path(job["out"]).with_suffix("")
    for flags in (
        [*job["converter_flags"], "--outfile", f"{stem}.gguf"],
        ["--mmproj", "--outfile", f"{stem}.mmproj.gguf"],
    ):
        if job.get("published"):  # in F16 and with its own tokenizer, as users get it
            script = Path(job["source"]) / "convert_hf_to_gguf.py"
            subprocess.run(
                [sys.executable, "-B", script, folder, "--outtype", "f16", *flags], check=True, capture_output=True
            )
        else:
            convert(folder, job | {"converter_flags": flags})


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # into llama.cpp's folder
    logging.basicConfig(level=logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        folder = Path(job["folder"])
        try:
            if not job.get("published"):
                write(folder, job)
            run(folder, job)
            convert_both(folder, job)
        except (Exception, SystemExit):
            Path(job["out"]).with_suffix(".error").write_text(traceback.format_exc())
