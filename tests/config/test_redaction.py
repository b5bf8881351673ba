import pytest

from horizon.config.redaction import redacted


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("https://me:hush@example.org/a.jsonl", "https://REDACTED@example.org/a.jsonl"),
        ("https://hush@example.org/a.jsonl", "https://REDACTED@example.org/a.jsonl"),
        ("s3://key:1/h@u#s?h@bucket/a", "s3://REDACTED@bucket/a"),
        ("https://example.org/a?X-Amz-Signature=hush&b=1", "https://example.org/a?REDACTED"),
        ("HTTPS://example.org/a#hush", "HTTPS://example.org/a#REDACTED"),
        ("az://box/a.parquet?sv=1&sig=hush", "az://box/a.parquet?REDACTED"),
        ("zip://a.csv::https://me:hush@example.org/b.zip", "zip://REDACTED@example.org/b.zip"),
        ("runs/hf_" + "x" * 34, "runs/REDACTED"),
        ("db;Password=hush;a access_token=hush", "db;Password=REDACTED;a access_token=REDACTED"),
        ("named-after-my-own-key", "named-after-REDACTED"),
    ],
)
def test_a_secret_is_taken_out(given, expected, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "my-own-key")
    assert redacted({"datasets": [{"path": given}]}) == {"datasets": [{"path": expected}]}


def test_what_is_no_secret_stays():
    values = [
        *("hf://datasets/owner/name@main/part-??.jsonl", "http://localhost:8000/a.jsonl", "data/a?.csv", "<|eot_id|>"),
        *("runs/task-abcdefghijklmnopqrstuvwxyz", r".*\.(q|v)_proj?", "{{ f(eos_token=1) }}", 3, None, True),
    ]
    assert redacted(values) == values
