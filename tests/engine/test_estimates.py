"""What a slot's layout learns from the tasks' results."""

from dataserver.engine.estimates import CostEstimate, SlotLayout

RAGGED = ("<i4", (-1,))


def fixed(length):
    return "<i4", (length,)


def after(specs, ragged=True):
    layout = SlotLayout(None, False, ragged)
    for spec in specs:
        layout.note_task({"x": spec}, 1, 0)
    return layout.specs.get("x")


def test_an_odd_first_record_is_outvoted():
    assert after([fixed(9), fixed(4), fixed(4)]) == fixed(9)
    assert after([fixed(9), fixed(4), fixed(4), fixed(4)]) == fixed(4)


def test_a_column_whose_rows_differ_becomes_ragged():
    assert after([fixed(9), RAGGED]) == RAGGED
    assert after([fixed(9), fixed(4), fixed(5)]) == RAGGED


def test_a_ragged_column_becomes_fixed_only_after_many_alike():
    assert after([RAGGED, *[fixed(4)] * 63]) == RAGGED
    assert after([RAGGED, *[fixed(4)] * 64]) == fixed(4)


def test_a_released_client_gets_no_ragged_block_and_no_heap():
    assert after([RAGGED], ragged=False) is None
    assert after([fixed(9), fixed(4), fixed(5)], ragged=False) == fixed(9)
    layout = SlotLayout({}, False, ragged=False)
    layout.note_task({"x": RAGGED}, 4, 1 << 20)
    assert layout.heap_bytes(4) == 0


def test_the_heap_covers_the_largest_batch_so_far_in_few_sizes():
    layout, sizes = SlotLayout({"x": RAGGED}, False, True), set()
    for needed in range(1_000_000, 2_000_000, 10_000):
        layout.note_task(None, 64, needed)
        layout.note_batch(64, needed)
        assert needed < layout.heap_bytes(64) < 1.6 * needed
        sizes.add(layout.heap_bytes(64))
    assert len(sizes) <= 6


def test_a_short_batch_with_a_large_row_does_not_inflate_full_ones():
    layout = SlotLayout({"x": RAGGED}, False, True)
    for rows, needed in [(256, 256_000)] * 20 + [(1, 1_000_000)]:
        layout.note_task(None, rows, needed)
        layout.note_batch(rows, needed)
    assert 1_000_000 < layout.heap_bytes(256) < 1_500_000


def test_only_batches_that_are_both_quick_and_small_are_prefetched_more_deeply():
    def advice(row_s, size):
        cost = CostEstimate(1000, slow=False)
        cost.note(1, row_s)
        return cost.batches_to_group(256, size, workers=2)

    assert [advice(2e-6, 200_000), advice(2e-6, 50 << 20), advice(1e-3, 200_000)] == [32, 0, 1]
