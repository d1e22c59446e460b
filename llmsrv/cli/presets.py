"""llama-server's flags that stand for a model and its settings. The pool and the steps keep llmsrv's own sizes."""


def _coder(size: str) -> str:
    return f"ggml-org/Qwen2.5-Coder-{size}-Q8_0-GGUF:Q8_0"


_GPT_OSS = "--port 8013 --temp 1 --top-p 1 --top-k 0 --min-p 0.01"

PRESETS = {
    "--embd-gemma-default": "-hf ggml-org/embeddinggemma-300M-qat-q4_0-GGUF:Q4_0 --port 8011",
    "--fim-qwen-1.5b-default": f"-hf {_coder('1.5B')} --port 8012",
    "--fim-qwen-3b-default": f"-hf {_coder('3B')} --port 8012",
    "--fim-qwen-7b-default": f"-hf {_coder('7B')} --port 8012",
    "--fim-qwen-7b-spec": f"-hf {_coder('7B')} -hfd {_coder('0.5B')} --port 8012",
    "--fim-qwen-14b-spec": f"-hf {_coder('14B')} -hfd {_coder('0.5B')} --port 8012",
    "--fim-qwen-30b-default": "-hf ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF:Q8_0 --port 8012",
    "--gpt-oss-20b-default": f"-hf ggml-org/gpt-oss-20b-GGUF:MXFP4 {_GPT_OSS}",
    "--gpt-oss-120b-default": f"-hf ggml-org/gpt-oss-120b-GGUF {_GPT_OSS}",
    "--vision-gemma-4b-default": "-hf ggml-org/gemma-3-4b-it-qat-GGUF --port 8014",
    "--vision-gemma-12b-default": "-hf ggml-org/gemma-3-12b-it-qat-GGUF --port 8014",
}
