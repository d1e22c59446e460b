"""Llama 2 and 3, Mistral, Mixtral and SmolLM2."""

from llmsrv.graph import Graph, Ops
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope

MISTRAL_WINDOW = 4096  # what transformers assumes when config.json does not say


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    rope = read_rope(file, model.heads.size)
    window = (
        None
        if file.family == "llama" and not file.is_gguf
        else model.window(MISTRAL_WINDOW if file.family == "mistral" else None)
    )
    sliding = model.kinds(lambda _: True, "attention.sliding_window_pattern", "sliding_attention")

    def feed_forward(index: int) -> Ops:
        if not experts.expert_count(model):
            return model.feed_forward(index)
        module = "mlp" if file.has(model.names(index, "", "mlp.gate")) else "block_sparse_moe"
        scores = experts.router(model, index, f"{module}.gate")
        size = file.count("feed_forward_length", "intermediate_size")
        return scores, *experts.mixture(model, experts.read_experts(model, index, f"{module}.experts", size))

    def layer(index: int) -> Ops:
        attention = model.attend(index, rope, window if sliding[index] else None)
        attention_ops = *model.permuted_qkv(index, rope), *attention, model.project_out(index)
        return model.residuals(index, attention_ops, feed_forward(index))

    return model.graph(layer)


def build_multimodal(file: Checkpoint) -> Graph:
    """Builds the text model of Idefics 3 or SmolVLM, which could be of any family."""
    file.expect("model_type", "llama")
    return build(file)
