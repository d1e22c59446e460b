"""Has transformers read a prompt with an image whose embeddings are given: run_image_rows.py JOBS.json OUT_FOLDER.

Its own whole model places the embeddings, and makes the positions and the masks. No tower runs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# The whole model's type and its tower's settings, for the folders that have only a text model.
_WHOLE = {
    "gemma3_text": ("gemma3", _TOWER),
    "gemma4_text": ("gemma4", None),
    "qwen3_5_text": ("qwen3_5", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
}


def whole_model(folder):
    config, auto = transformers.AutoConfig.from_pretrained(folder), transformers.AutoModelForImageTextToText
    how = {"dtype": torch.float32, "attn_implementation": "eager"}
    if config.model_type not in _WHOLE:
        return auto.from_pretrained(folder, **how)
    text, (kind, tower) = transformers.AutoModelForCausalLM.from_pretrained(folder, **how), _WHOLE[config.model_type]
    model = auto.from_config(transformers.AutoConfig.for_model(kind, text_config=config, vision_config=tower), **how)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    return model.eval()


def logits(job):
    model, tokens = whole_model(job["folder"]), torch.tensor([job["tokens"]])
    config = model.config
    config.image_token_id = job["image_token"]
    is_image = (tokens == job["image_token"]).int()
    main, *deepstack = torch.tensor(job["embeddings"]).split(config.text_config.hidden_size, dim=1)
    image = BaseModelOutputWithDeepstackFeatures(
        pooler_output=[main], deepstack_features=[[each] for each in deepstack]
    )
    inputs = {"mm_token_type_ids": is_image}
    if config.model_type == "gemma3":
        inputs, image.pooler_output = {"token_type_ids": is_image}, main[None]
    elif config.model_type == "gemma4_unified":  # only the masks of `generate` leave full layers causal
        empty = torch.zeros(*tokens.shape, 1)
        inputs["attention_mask"] = model.create_masks_for_generate(config, empty, None, None, None, is_image)
    elif config.model_type.startswith("qwen"):
        merge = config.vision_config.spatial_merge_size
        inputs["image_grid_thw"] = torch.tensor([[1, *(merge * side for side in job["grid"])]])
    with torch.no_grad():
        return model(input_ids=tokens, mm_encoder_outputs={"image": image}, **inputs).logits[0].numpy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        np.save(Path(sys.argv[2]) / f"{name}.npy", logits(job))
