"""Models' names as Ollama spells them, in which a name without a tag has the tag `latest`."""

from llmsrv.http.current_model import named_entry, registry

_USUAL_TAG = ":latest"


def with_tag(name: str) -> str:
    return name if ":" in name else name + _USUAL_TAG


def without_tag(name: str) -> str:
    return name.removesuffix(_USUAL_TAG)


def name_in_reply(asked: str) -> str:
    """Repeats the name that was asked for if it is one of the model's, since apps compare the two."""
    is_own = registry().knows(asked) or registry().knows(without_tag(asked))
    return asked if is_own else with_tag(named_entry().name)
