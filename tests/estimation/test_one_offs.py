import pytest

from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.one_offs import OneOffs


@pytest.mark.parametrize(("preempted_s", "is_in_doubt"), [(0, True), (0.06, False)])
def test_a_slow_chunk_casts_doubt_unless_another_program_had_the_core(preempted_s, is_in_doubt):
    chunks = [Chunk(0, 0.04, 10), Chunk(0.04, 0.14, 10, preempted_s=preempted_s), Chunk(0.14, 0.18, 10)]
    assert (OneOffs().uncertainty_share(chunks) > 0.01) == is_in_doubt
