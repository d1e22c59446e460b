"""Model files and where they come from: GGUF, safetensors, tokenizers and hub downloads."""
