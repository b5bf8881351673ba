import itertools

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from horizon.data import prepare
from horizon.data.batching import Batching
from horizon.data.packing import best_fit, padded_groups
from horizon.errors import UsageError
from tests.data.samples import arguments, tokenizer
from tests.helpers import random_rows, tiny_config, tiny_model

seeded = settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def batches(rows, size=3, collator=None, regroup=True, keep_mask=False, **options):
    data = prepare(arguments(max_length=None), None, tiny_config("llama"), rows, data_collator=collator)
    rows = list(data.train)
    batching = Batching(data, "dissolve" if regroup and not collator else "keep", needs_mask=keep_mask, **options)
    return batching.batches(batching.groups([rows[start : start + size] for start in range(0, len(rows), size)]), 64)


@seeded
@given(st.lists(st.integers(1, 50), max_size=60))
def test_best_fit_keeps_documents_whole_and_leaves_no_two_sequences_that_fit_in_one(lengths):
    sequences = best_fit(lengths, 50)
    assert sorted(itertools.chain(*sequences)) == list(range(len(lengths)))
    totals = [sum(lengths[index] for index in sequence) for sequence in sequences]
    assert all(total <= 50 for total in totals) and all(a + b > 50 for a, b in itertools.combinations(totals, 2))


@seeded
@given(st.lists(st.integers(2, 80), min_size=1, max_size=30), st.booleans(), st.booleans())
def test_batches_hold_every_document_once_within_the_budget(lengths, regroup, flat):
    rows = [{"input_ids": [index + 1] * length, "name": index} for index, length in enumerate(lengths)]
    found = batches(rows, regroup=regroup, flat=flat)
    order = [columns["name"] for batch in found for columns in batch.columns]
    assert (sorted(order) if regroup else order) == list(range(len(lengths)))
    assert regroup or len(found) == -(-len(lengths) // 3)
    for batch in found:
        assert batch.flat == flat and "attention_mask" not in batch.inputs
        assert not regroup or batch.padded_tokens <= 64 or len(batch.lengths) == 1
        assert batch.targets == batch.tokens - len(batch.lengths)
        documents = batch.labels[0].split(batch.lengths) if flat else batch.labels
        for labels, name, length in zip(documents, [c["name"] for c in batch.columns], batch.lengths, strict=True):
            assert labels[:length].tolist() == [-100] + [name + 1] * (lengths[name] - 1)


@pytest.mark.parametrize("flat", [False, True])
def test_equal_rows_give_equal_batches(flat):
    assert [batch.tokens for batch in batches([{"input_ids": [5] * 16}] * 9, flat=flat)] == [48] * 3


def test_rows_are_split_only_where_padding_costs_more_than_a_batch():
    assert padded_groups([100, 4000, 90, 110], 16384) == [[1], [3, 0, 2]]
    assert padded_groups([100, 120, 90, 110], 16384) == [[1, 3, 0, 2]]


@pytest.mark.parametrize("options", [{}, {"keep_mask": True}, {"flat": True}])
@torch.no_grad()
def test_the_loss_is_that_of_each_row_alone(options):
    model, rows = tiny_model("llama"), random_rows(7)

    def loss(labels, **inputs):
        return model(**inputs, labels=labels, use_cache=False, num_items_in_batch=1).loss.item()

    alone = sum(loss(**{name: torch.tensor([values]) for name, values in row.items()}) for row in rows)
    found = batches(rows, **options)
    assert sum(loss(batch.labels, **batch.inputs) for batch in found) == pytest.approx(alone, rel=1e-6)
    assert ("attention_mask" in found[0].inputs) == ("keep_mask" in options)


def test_a_users_collator_gets_the_raw_rows_and_keeps_its_mask():
    def collator(raw):
        padded = tok([row["words"] for row in raw], return_tensors="pt", padding=True)
        return {**padded, "input_ids": torch.full_like(padded["input_ids"], 7), "raw": raw}

    tok = tokenizer(pad_token="</s>", padding_side="left")
    rows = [{"words": "a" * length} for length in (2, 5, 3, 4)]
    first, second = batches(rows, collator=collator, flat=True)
    assert first.columns == [{"raw": row} for row in rows[:3]] and first.lengths == [2, 5, 3] and not first.flat
    assert first.inputs["attention_mask"][0].tolist() == [0, 0, 0, 1, 1] and second.lengths == [4]
    assert first.labels[0].tolist() == [-100, -100, -100, 7, 7]


def test_a_collator_that_packs_gives_a_packed_batch():
    rows = random_rows(3)
    (theirs,) = batches(rows, collator=transformers.DataCollatorWithFlattening())
    (ours,) = batches(rows, regroup=False, flat=True)
    assert theirs.flat and theirs.lengths == ours.lengths and torch.equal(theirs.labels, ours.labels)
    assert all(torch.equal(theirs.inputs[name], value) for name, value in ours.inputs.items())


@pytest.mark.parametrize(
    ("output", "cause"), [({}, "no input_ids"), ({"input_ids": torch.tensor([[999]])}, "holds 999")]
)
def test_a_collators_bad_output_is_refused(output, cause):
    with pytest.raises(UsageError, match=cause):
        batches(random_rows(1), collator=lambda _: output)
