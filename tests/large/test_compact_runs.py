import pytest

from horizon import UsageError
from tests.large.runs import assert_resumes_exactly, new_trainer, trained

EIGHT_BIT, NO_MASTER = {"optim": "adamw_8bit"}, {"offload": {"master_weights": False}}


@pytest.mark.parametrize("settings", [EIGHT_BIT, EIGHT_BIT | {"bf16": False}, NO_MASTER, EIGHT_BIT | NO_MASTER])
def test_resuming_is_exact_and_the_loss_follows_exact_adamw(model_folder, tmp_path, settings):
    compact = assert_resumes_exactly(model_folder, tmp_path, **settings)
    exact = trained(model_folder, tmp_path / "exact", bf16=settings.get("bf16", True), save_strategy="no")
    assert compact._load().store.layout.state_bytes < exact._load().store.layout.state_bytes
    ours, theirs = ([row["loss"] for row in each.state.log_history[:4]] for each in (compact, exact))
    assert ours == pytest.approx(theirs, rel=2e-3)
    with pytest.raises(UsageError, match="another optimizer"):
        trained(model_folder, tmp_path / "unbroken", True, bf16=settings.get("bf16", True))


def test_fp32_weights_cannot_do_without_masters(model_folder, tmp_path):
    with pytest.raises(UsageError, match="set bf16: true"):
        new_trainer(model_folder, tmp_path, bf16=False, **NO_MASTER)
