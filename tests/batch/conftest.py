import pytest

from tests.batch.harness import Bench


@pytest.fixture
def bench(tagged_folder, tmp_path):
    return Bench(tagged_folder, tmp_path)


@pytest.fixture
def ids_bench(tiny_folder, tmp_path):
    """Quicker, for prompts that are token ids."""
    return Bench(tiny_folder, tmp_path)
