"""A reranker's last step: from the last hidden state of one token to how well a document answers a query."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.graph import Floats, Graph, Rows
from llmsrv.models.checkpoint import Checkpoint, Names

_POOLER = ("cls", "pooler.dense")
_CLASSIFIER = ("cls.output", "classifier")

_Affine = tuple[Floats, Floats]


@dataclass(frozen=True, eq=False)
class Ranker:
    pooling: Literal["cls", "last"]
    tokenizer: Tokenizer
    template: str | None  # with {query} and {document}
    tells_texts_apart: bool
    pooler: _Affine | None
    classifier: _Affine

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
            last_hidden = np.tanh(_apply(self.pooler, last_hidden))
        logits = _apply(self.classifier, last_hidden)
        return float(logits[0] if self.pooling == "cls" else np.exp(logits[0] - np.logaddexp.reduce(logits)))


def _apply(affine: _Affine, x: Floats) -> Floats:
    """Applies a matrix and a bias without a matmul, whose order of summing depends on the library's threads."""
    y: Floats = (affine[0] * x).sum(axis=1) + affine[1]
    return y


def read_ranker(file: Checkpoint, graph: Graph, tokenizer: Tokenizer) -> Ranker | None:
    def affine(names: Names, outputs: int | None) -> _Affine:
        # GGUF may drop a dimension of 1.
        shape = (graph.last_hidden_width,) if file.is_vector(names) else (outputs, graph.last_hidden_width)
        weight = file.unpacked(names, *shape).to_floats().reshape(-1, graph.last_hidden_width)
        bias = file.bias(names, len(weight))
        return weight, bias.to_floats() if bias else np.zeros(len(weight), np.float32)

    if not file.has(_CLASSIFIER):
        file.ignore(r"pooler\.dense\..*")  # embeddings are taken before it
        return None
    return Ranker(
        pooling="cls" if graph.longest_input else "last",
        tokenizer=tokenizer,
        template=file.settings.optional("tokenizer.chat_template.rerank", str),
        tells_texts_apart=any(
            isinstance(op, Rows) and op.by == "token_type" and op.table.rows > 1 for op in graph.embed
        ),
        pooler=affine(_POOLER, graph.last_hidden_width) if file.has(_POOLER) else None,
        classifier=affine(_CLASSIFIER, None),
    )
