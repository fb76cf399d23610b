"""What the ranks of a ring compute and send, found without starting them."""

import pytest
import torch

from AttentionGrid.distributed.schedule import Schedule, Visibility
from AttentionGrid.distributed.split import Split

LENGTH = 2**16


def schedules(ranks, layout="zigzag", left=LENGTH, right=0, ids=None, key_mask=None):
    split, visibility = Split(LENGTH, ranks, layout), Visibility(left, right, ids, key_mask)
    return [Schedule(split, rank, visibility) for rank in range(ranks)]


def keys_received(schedule):
    return sum(len(message.keys) for step in schedule.steps for message in step.incoming)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_zigzag_gives_every_rank_the_same_causal_work_at_every_step(ranks):
    def pairs(blocks):
        return sum(len(queries) * len(keys) for queries, keys in blocks)

    work = {
        (
            pairs(x.diagonal + x.crossing),
            *(sum(pairs(p.blocks) for p in step.incoming) for step in x.steps),
        )
        for x in schedules(ranks)
    }
    assert len(work) == 1


def test_only_the_keys_in_a_window_travel():
    assert [keys_received(x) for x in schedules(4, "contiguous", left=100)] == [0, 100, 100, 100]
    assert [keys_received(x) for x in schedules(4, left=100)] == [100, 200, 200, 100]
    assert [keys_received(x) for x in schedules(3, "contiguous", left=0, right=7)] == [7, 7, 0]


def test_only_the_keys_of_a_shared_document_travel():
    ids = (torch.arange(LENGTH)[None] + 30) // 4096
    assert [keys_received(x) for x in schedules(4, "contiguous", ids=ids)] == [0, 30, 30, 30]


def test_padding_does_not_travel():
    key_mask = torch.arange(LENGTH) < torch.tensor([[10], [50]])
    found = schedules(3, right=LENGTH, key_mask=key_mask)
    assert [keys_received(x) for x in found] == [0, 50, 50]
