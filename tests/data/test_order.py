from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from xbench.data.order import Order, permute
from xbench.data.stand_ins import stand_ins

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(1, 5000), st.integers(0, 2**40), st.integers(0, 1000))
def test_an_epoch_is_a_permutation(count, seed, epoch):
    assert sorted(permute(np.arange(count), count, seed, epoch)) == list(range(count))


def test_any_pair_of_images_is_equally_likely_to_open_an_epoch():
    pairs = Counter(tuple(permute(np.arange(2), 13, 0, epoch)) for epoch in range(2500))
    assert len(pairs) == 13 * 12
    assert stats.chisquare(list(pairs.values())).pvalue > 1e-3


def test_seed_and_epoch_change_the_order():
    orders = [Order(seed, 100, 50, 3).indices(step, np.arange(50)).tolist() for seed in (0, 1) for step in (0, 2)]
    assert len({tuple(order) for order in orders}) == 4


def test_deits_epoch_on_imagenet():
    order = Order(0, 1_281_167, 1024, 3)
    epoch = np.concatenate([order.indices(step, np.arange(1024)) for step in range(1251)])
    assert order.locate(1250)[0] == 0
    assert order.locate(1251) == (1, 0)
    assert Counter(np.unique(epoch, return_counts=True)[1].tolist()) == {3: 427_008}


def test_classes_of_a_sorted_imagenet_mix_as_under_a_true_shuffle():
    order, labels = Order(0, 1_281_000, 1024, 1), np.arange(1_281_000) // 1281
    ours = [len(set(labels[order.indices(step, np.arange(1024))])) for step in range(1250)]
    shuffled = np.random.default_rng(0).permutation(labels)[: 1250 * 1024].reshape(1250, 1024)
    assert stats.ks_2samp(ours, [len(set(batch)) for batch in shuffled]).pvalue > 1e-3


@quick
@given(st.integers(2, 300), st.integers(2, 70), st.integers(1, 5), st.integers(0, 50))
def test_a_partner_is_another_image(images, batch, repeats, step):
    order, slots = Order(0, images, batch, repeats), np.arange(batch)
    indices = order.indices(step, slots)
    assert (indices != indices[order.partners(slots)]).all()


@quick
@given(st.integers(1, 4), st.integers(0, 8), st.integers(0, 30), st.integers(31, 51), st.integers(1, 3))
def test_pieces_cover_the_slice_and_share_no_image(repeats, step, start, stop, blocks):
    order = Order(0, 1000, 51, repeats)
    pieces = order.cut(step, range(start, stop), blocks * order.block)
    assert [slot for piece in pieces for slot in piece] == list(range(start, stop))
    images = [set(order.indices(step, np.array(piece)).tolist()) for piece in pieces]
    assert sum(map(len, images)) == len(set().union(*images))


@pytest.mark.parametrize("count", [1, 2, 9])
def test_stand_ins_reach_every_other_image(count):
    for index in range(count):
        assert sorted(stand_ins(0, index, count, 32)) == [other for other in range(count) if other != index]
