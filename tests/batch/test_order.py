"""The order in which rows reach the replicas."""

from unittest import mock

from tests.tiny import random_tokens


def test_rows_that_share_a_prefix_run_together(ids_bench):
    documents = [random_tokens(128, seed) for seed in range(12)]
    ids_bench.write({"prompt": [*text, 3 + turn]} for turn in range(8) for text in documents)
    # The cache holds four documents, so in the file's order no row would find its own.
    work = ids_bench.run(kv_cache_tokens=512, max_num_seqs=4, max_tokens=1).work
    assert work.cached_tokens == 12 * 7 * 128
    assert [row["prompt"][-1] for row in ids_bench.read()] == sorted(list(range(3, 11)) * 12)


def test_the_batch_stays_full_across_windows(ids_bench):
    ids_bench.write({"prompt": [5 + n], "max_tokens": 40 + n % 17} for n in range(100))
    held = []
    ids_bench.before_step = lambda engine: held.append((len(ids_bench.sent), engine.stats()))
    with mock.patch("shoal.batch.source._WINDOW_ROWS", 7):
        ids_bench.run(max_num_seqs=8, ignore_eos=True)
    # Once it has filled, and while rows are left. A busy machine may be late with some.
    middle = [stats.running + stats.waiting for sent, stats in held if stats.served and sent < 100]
    assert sum(count >= 8 for count in middle) > 0.8 * len(middle) > 100
