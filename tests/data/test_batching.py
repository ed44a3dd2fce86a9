import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowjax.data.packing import LanePlan, packed_batches

SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=40), max_size=20).map(
    lambda rows: [np.array(row, np.int32) for row in rows]
)


def assert_faithful(batches, sequences, lanes, max_rows):
    """Each sequence is placed once, and each of its tokens sees exactly its own prefix."""
    assert sorted(p.sequence for batch in batches for p in batch.placements) == list(
        range(len(sequences))
    )
    for batch in batches:
        assert len(batch.ids) % lanes == 0 and len(batch.placements) <= (max_rows or len(sequences))
        for index, lane, slots in batch.placements:
            assert batch.ids[lane, slots].tolist() == sequences[index].tolist()
            assert batch.positions[lane, slots].tolist() == list(range(len(slots)))
            assert (slots % 2 == np.arange(len(slots)) % 2).all()
            for count, slot in enumerate(slots, 1):
                assert (
                    np.flatnonzero(batch.reach[lane, : slot + 1] > slot).tolist()
                    == slots[:count].tolist()
                )


@given(
    SEQUENCES,
    st.integers(1, 3),
    st.none() | st.integers(1, 5),
    st.none() | st.integers(1, 40),
    st.sampled_from([LanePlan((64,)), LanePlan((64, 128), 256)]),
)
def test_packed_batches(sequences, lanes, max_rows, switch, plan):
    batches = list(packed_batches(sequences, lanes, max_rows, switch, plan))
    assert_faithful(batches, sequences, lanes, max_rows)
    for batch in batches if switch else []:
        assert all(
            (len(p.slots) > switch) == (batch.lengths[p.lane] > switch) for p in batch.placements
        )


def test_a_shared_context_is_laid_out_once_and_little_is_padding():
    random = np.random.default_rng(0)

    def text(low, high):
        return random.integers(1, 50_000, random.integers(low, high), dtype=np.int32)

    contexts = [text(200, 900) for _ in range(100)]
    answers = [[text(20, 300) for _ in contexts] for _ in range(6)]
    sequences = [
        np.concatenate(pair) for row in answers for pair in zip(contexts, row, strict=True)
    ]
    needed = sum(map(len, contexts)) + sum(len(answer) for row in answers for answer in row)
    batches = list(packed_batches(sequences, 1, None, None))
    used = sum(max(p.slots[-1] + 1 for p in batch.placements) for batch in batches)
    assert used <= needed + 2 * len(sequences)  # rounded to even at both ends
    assert sum(batch.ids.size for batch in batches) < 1.15 * needed
    assert len({batch.ids.shape for batch in batches}) <= 3


@pytest.mark.parametrize(("tokens", "width"), [(125, 512), (512, 512), (330, 1024), (800, 4096)])
def test_stacked_lanes_are_as_narrow_as_their_rows_pack_well(tokens, width):
    sequences = list(np.random.default_rng(0).integers(50_000, size=(960, tokens), dtype=np.int32))
    plan = LanePlan((512, 1024, 4096), 8192, doubling=12_000)
    shapes = {batch.ids.shape for batch in packed_batches(sequences, 1, None, None, plan)}
    assert shapes == {(8192 // width, width)}
