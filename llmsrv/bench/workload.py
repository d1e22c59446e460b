"""Makes request bodies. Each depends only on the seed and its place in the plan, so all servers get the same."""

from random import Random
from typing import Any

import msgspec

from llmsrv.bench.data import Sample
from llmsrv.bench.plan import Plan

DEFAULT_TOKENS = 128
_TAG_WORDS = 6
# Common enough to be one token each in the usual vocabularies, so that a length needs no tokenizer.
_TEXT = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city community name team minute idea body information back parent face level office
door health person art war history party result change morning reason research girl moment air teacher force good new
first last long great little own other old big high different small large next early young important few public bad
same able have make know take see come think look want give use find tell ask seem feel try leave call keep begin help
talk turn start show hear play run move live believe hold bring write provide sit stand lose pay meet include continue
set learn lead watch follow stop create speak read allow add spend grow open walk win offer remember love consider
"""
_WORDS = _TEXT.split()


def _words(random: Random, count: int) -> str:
    return " ".join(random.choices(_WORDS, k=count))


class Workload:
    def __init__(self, plan: Plan, samples: list[Sample]) -> None:
        self.route = "/chat/completions" if plan.api == "chat" else "/completions"
        self._plan = plan
        self._samples = Random(plan.seed).sample(samples, len(samples))

    def body(self, model: str | None, run: str, index: int) -> bytes:
        """Makes the body of a run's request. `run` names the round and the load."""
        plan, random = self._plan, Random(f"{self._plan.seed} {run} {index}")
        if plan.prompt_tokens:
            sample = Sample([("user", _words(random, random.randint(*plan.prompt_tokens)))])
            lead = ""
        else:
            # Each run takes the same records, so that rounds can be compared. The tag keeps them out of any cache.
            sample = self._samples[index % len(self._samples)]
            lead = _words(random, _TAG_WORDS) + "\n"
        if plan.shared_prefix:
            lead = f"{_words(Random(f'{plan.seed} {run} shared'), plan.shared_prefix)} {lead}"
        (role, text), *others = sample.messages
        messages = [(role, lead + text), *others]
        fields: dict[str, Any] = {
            "model": model,
            "max_tokens": random.randint(*plan.max_tokens) if plan.max_tokens else sample.max_tokens or DEFAULT_TOKENS,
            "ignore_eos": True,
            "temperature": 1,  # servers' defaults differ, and greedy replies loop, which flatters speculation
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if plan.api == "chat":
            fields["messages"] = [{"role": role, "content": text} for role, text in messages]
        else:
            fields["prompt"] = "\n\n".join(text for _, text in messages)
        return msgspec.json.encode(
            {name: value for name, value in (fields | plan.extra_body).items() if value is not None}
        )
