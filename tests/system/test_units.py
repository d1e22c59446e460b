import numpy as np

from llmsrv.graph import Weight
from llmsrv.graph.weights import types_text


def test_weight_types_are_named_by_their_share_of_the_bytes():
    norm, matrix = Weight.from_floats("norm", np.ones(32)), Weight.from_floats("matrix", np.ones((1024, 32)))
    assert types_text([norm, matrix.converted("Q8_0")]) == "Q8_0"
    assert types_text([norm, matrix.converted("Q4_0"), matrix.converted("F16")]) == "78% F16, 22% Q4_0"
