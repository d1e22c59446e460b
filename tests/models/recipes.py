"""Describes a converted tensor by where its values lie in the folder, so that it can be rebuilt without the converter.

A recipe is found by matching values, and knows nothing of any family. It has a `shape`, and then either the `values`
themselves, or the tensors that they come `from`, a number to add (`plus`), and their `order` if that has changed.
"""

import base64
import zlib

import numpy as np

_MOST_LISTED_VALUES = 256


def rebuild(recipe, sources):
    if "values" in recipe:
        return np.array(recipe["values"], np.float32).reshape(recipe["shape"])
    values = _joined(sources, recipe["from"]) + np.float32(recipe.get("plus", 0))
    if "order" in recipe:
        values = values[np.frombuffer(zlib.decompress(base64.b64decode(recipe["order"])), "<i4").cumsum()]
    return values.reshape(recipe["shape"])


def find_recipes(converted, sources):
    sources = {name: values for name, values in sources.items() if values.dtype == np.float32}
    vectors = {name: values for name, values in sources.items() if values.ndim == 1}
    pools = _Pool(sources, 0), _Pool(vectors, 1)
    recipes = {}
    for name, values in converted.items():
        recipe = next(filter(None, (pool.recipe(values.ravel()) for pool in pools)), None)
        if not recipe:
            assert values.size <= _MOST_LISTED_VALUES, f"the converter computes {name}; teach recipes.py how"
            recipe = {"values": [float(f"{each:.9g}") for each in values.ravel()]}
        recipes[name] = {"shape": list(values.shape)} | recipe
    return recipes


def _joined(sources, names):
    return np.concatenate([sources[name].ravel() for name in names])


class _Pool:
    """Holds the values of some tensors in order, with a number added to each."""

    def __init__(self, sources, plus):
        self.sources, self.plus = sources, plus
        values = _joined(sources, sources) + np.float32(plus)
        self.places = np.argsort(values, kind="stable")
        self.values = values[self.places]
        self.owners = np.repeat(np.arange(len(sources)), [each.size for each in sources.values()])

    def find(self, wanted):
        """Gives a place for each value, or None if one is missing."""
        first, end = (np.searchsorted(self.values, wanted, side) for side in ("left", "right"))
        if (first == end).any():
            return None
        # Some values occur twice by chance. The one in the tensor that gives the most values makes a shorter recipe.
        votes = np.bincount(self.owners[self.places[first[end - first == 1]]], minlength=len(self.sources))
        places = self.places[first]
        for at in np.flatnonzero(end - first > 1):
            choices = self.places[first[at] : end[at]]
            places[at] = max(choices, key=lambda place: (votes[self.owners[place]], -abs(place - places[at - 1])))
        return places

    def recipe(self, wanted):
        if (places := self.find(wanted)) is None:
            return None
        used = list(dict.fromkeys(self.owners[places].tolist()))
        names = [list(self.sources)[number] for number in used]
        recipe = {"from": names} | ({"plus": self.plus} if self.plus else {})
        if np.array_equal(_joined(self.sources, names) + np.float32(self.plus), wanted):
            return recipe
        kept = np.concatenate([np.flatnonzero(self.owners == number) for number in used])
        renumbered = np.zeros(len(self.owners), np.int64)
        renumbered[kept] = np.arange(len(kept))
        steps = np.diff(renumbered[places], prepend=0).astype("<i4")
        return recipe | {"order": base64.b64encode(zlib.compress(steps.tobytes(), 9)).decode()}
