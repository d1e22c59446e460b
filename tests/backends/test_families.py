"""Every model family on every backend but the CPU's, whose turn is in tests/models."""

import pytest

from tests.models.family_cases import CONFIGS
from tests.models.test_families import check_family


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_what_both_oracles_gave(float32_gpu, tmp_path, name):
    check_family(name, float32_gpu, tmp_path)
