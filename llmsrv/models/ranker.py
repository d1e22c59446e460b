"""A reranker's last step: from a pooled last hidden state to how well a document answers a query."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from llmsrv.backend.reference.functions import activate
from llmsrv.formats.files import BadFileError
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.graph import Floats, Graph, Norm, Rows
from llmsrv.models.checkpoint import Checkpoint, Names

_NORM = ("cls.norm", "head.norm")
_GGUF_POOLINGS = {1: "mean", 2: "cls"}

_Pooling = Literal["cls", "mean", "last"]
_Affine = tuple[Floats, Floats]


@dataclass(frozen=True, eq=False)
class Ranker:
    pooling: _Pooling
    tokenizer: Tokenizer
    template: str | None  # with {query} and {document}
    tells_texts_apart: bool
    pooler: _Affine | None
    classifier: _Affine
    norm: Norm | None = None  # ModernBERT's pooler ends in GELU and this layer norm, where others end in tanh

    def prompt(self, query: str, document: str) -> tuple[list[int], int | None]:
        """Gives the tokens, and where the document starts if the model has token types."""
        encode = self.tokenizer.encode
        if self.template:
            texts = {"{query}": query, "{document}": document}
            text, markers = "", dict[int, int]()  # only the template's own become tokens
            for part in re.split(r"(\{query\}|\{document\})", self.template):
                if part not in texts:
                    markers |= {len(text) + start: len(text) + end for start, end in self.tokenizer.markers.find(part)}
                text += texts.get(part, part)
            return encode(text, add_special=False, parse_special=False, markers=markers), None
        first = encode(query, add_special=True, parse_special=False)
        second = encode(document, add_special=True, parse_special=False)
        if self.tokenizer.adds_bos:
            second = second[1:]
        if self.tokenizer.separator_id is not None:
            first.append(self.tokenizer.separator_id)
        return first + second, len(first) if self.tells_texts_apart else None

    def score(self, last_hidden: Floats) -> float:
        """Gives an encoder's first logit, or the chance of yes from a decoder's two logits, which are yes and no."""
        if self.pooler:
            pooled = _apply(self.pooler, last_hidden)
            last_hidden = _layer_norm(self.norm, activate("gelu", pooled, None)) if self.norm else np.tanh(pooled)
        logits = _apply(self.classifier, last_hidden)
        return float(np.exp(logits[0] - np.logaddexp.reduce(logits)) if self.pooling == "last" else logits[0])

    def chance(self, score: float) -> float:
        """Maps a score into 0 to 1."""
        return score if self.pooling == "last" else float(np.exp(-np.logaddexp(0, -score)))


def _apply(affine: _Affine, x: Floats) -> Floats:
    """Applies a matrix and a bias without a matmul, whose order of summing depends on the library's threads."""
    y: Floats = (affine[0] * x).sum(axis=1) + affine[1]
    return y


def _layer_norm(norm: Norm, x: Floats) -> Floats:
    y: Floats = (x - x.mean()) / np.sqrt(x.var() + norm.epsilon) * norm.weight.to_floats()
    return y + norm.bias.to_floats() if norm.bias else y


def _head_names(file: Checkpoint) -> tuple[Names, Names]:
    """Gives the names of the pooler and the classifier, which RoBERTa, ModernBERT and BERT each spell their own way."""
    if file.has(classifier := ("cls.output", "classifier.out_proj")):
        return ("cls", "classifier.dense"), classifier
    return ("cls", "head.dense" if file.has(_NORM) else "pooler.dense"), ("cls.output", "classifier")


def _read_pooling(file: Checkpoint, graph: Graph) -> _Pooling:
    if not graph.longest_input:
        return "last"
    if not file.has(_NORM):
        return "cls"
    # Where ModernBERT's files do not say, llama.cpp takes the mean, and transformers the first token.
    key = file.key("classifier.pooling_type", "classifier_pooling")
    name = _GGUF_POOLINGS.get(file.settings.get(key, int, 1)) if file.is_gguf else file.settings.get(key, str, "cls")
    if name not in _GGUF_POOLINGS.values():
        raise file.settings.wrong(key, file.pick("1 or 2", "mean or cls"))
    return "mean" if name == "mean" else "cls"


def _read_norm(file: Checkpoint, width: int) -> Norm | None:
    if not file.has(_NORM):
        return None
    file.expect("classifier_activation", "gelu")
    epsilon = file.positive("attention.layer_norm_epsilon", "norm_eps")
    return Norm("normed", "pooled", file.vector(_NORM, width), epsilon, centred=True, bias=file.bias(_NORM, width))


def read_ranker(file: Checkpoint, graph: Graph, tokenizer: Tokenizer) -> Ranker | None:
    def affine(names: Names, outputs: int | None) -> _Affine:
        # GGUF may drop a dimension of 1.
        shape = (graph.last_hidden_width,) if file.is_vector(names) else (outputs, graph.last_hidden_width)
        weight = file.unpacked(names, *shape).to_floats().reshape(-1, graph.last_hidden_width)
        bias = file.bias(names, len(weight))
        return weight, bias.to_floats() if bias else np.zeros(len(weight), np.float32)

    pooler, classifier = _head_names(file)
    file.ignore(r"pooler\.dense\..*")  # only BERT's classifier reads it; embeddings are taken before it
    if not file.has(classifier):
        if file.has(_NORM):
            file.ignore(r"(cls|cls\.norm|head\.dense|head\.norm)\.(weight|bias)")  # which fill in masked words
        return None
    if graph.longest_input and not file.has(pooler):
        hint = file.pick(
            "llama.cpp's converter leaves out BERT's, so serve the model's safetensors, with -hf or as a folder",
            "use a model that classifies whole texts, such as a cross-encoder",
        )
        raise BadFileError(file.path, "its classifier has no pooler, without which its scores would be wrong", hint)
    return Ranker(
        pooling=_read_pooling(file, graph),
        tokenizer=tokenizer,
        template=file.settings.optional("tokenizer.chat_template.rerank", str),
        tells_texts_apart=any(
            isinstance(op, Rows) and op.by == "token_type" and op.table.rows > 1 for op in graph.embed
        ),
        pooler=affine(pooler, graph.last_hidden_width) if file.has(pooler) else None,
        classifier=affine(classifier, None),
        norm=_read_norm(file, graph.last_hidden_width),
    )
