import pytest

from tests.data.samples import tokenizer
from tests.train.runs import small_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The folder of a tiny chat model."""
    folder = tmp_path_factory.mktemp("source")
    small_model(vocab_size=272).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
