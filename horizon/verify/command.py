"""`horizon verify`: the check of a recipe's model, in the input mode that its training will use."""

from horizon import data
from horizon.checkpoint.repository import Repository
from horizon.config import TrainingArguments
from horizon.errors import HorizonError
from horizon.model.skeleton import is_vision_language
from horizon.verify.compare import verify
from horizon.verify.gate import may_run_flat


def verify_recipe(args: TrainingArguments) -> str:
    """Say how closely the model matches, or raise HorizonError. No weights are needed."""
    assert args.model_name_or_path is not None
    files = Repository(args.model_name_or_path, args.model_revision, args.trust_remote_code)
    config = files.read_config()
    images = hasattr(config, "vision_config")
    if is_vision_language(config) and args.datasets:
        images = data.prepare(args, files.read_processor(with_images=True), config).has_images
    report = verify(config, args, flat=False, images=images)
    if flat := report.ok and may_run_flat(config, args, images=images):
        report = verify(config, args, flat=True, images=images)
    subject = f"'{config.model_type}', on {'flat' if flat else 'padded'} rows{' and images' if images else ''},"
    if not report.ok:
        raise HorizonError(f"{subject} does not match plain transformers: {report}.")
    return f"{subject} matches plain transformers: {report}."
