"""Which checks a model must pass: before a run loads its weights, or for `horizon verify`."""

import functools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedConfig

from horizon import data
from horizon.checkpoint.repository import Repository
from horizon.checkpoint.vocabulary import Vocabulary
from horizon.config import TrainingArguments
from horizon.data.row import digest
from horizon.errors import HorizonError, UsageError, first_paragraph
from horizon.model.attention import kernels_run
from horizon.model.device import choose_device, uses_bf16
from horizon.model.kernel_checks import checks_for
from horizon.model.skeleton import build_skeleton, is_vision_language
from horizon.store.machine import remembered
from horizon.verify.compare import verify

logger = logging.getLogger(__name__)

TESTED_MODEL_TYPES = frozenset(
    """
    bloom cohere deepseek_v3 falcon falcon_h1 gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4_text glm4 glm4_moe
    glm_moe_dsa gpt2 gpt_neox gpt_oss granite jamba lfm2 llama llama4_text llava mamba2 mistral mixtral nemotron_h olmo2
    opt phi3 qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl
    smollm3 zamba2
    """.split()  # noqa: SIM905
)


def check_before_training(
    config: PreTrainedConfig, args: TrainingArguments, *, images: bool, frozen: Collection[str] = ()
) -> None:
    """Refuse a model that would not train as it does in plain transformers."""
    name = config.model_type
    if not is_tested(config, args):
        logger.info("Horizon's tests do not cover this '%s' model, so it is checked against plain transformers.", name)
        report = verify(config, args, flat=False, images=images, frozen=frozen)
        if not report.ok:
            raise UsageError(
                f"Horizon cannot train '{name}' exactly: {report}. Choose a model type from docs/models.md."
            )
        logger.info("It matches: %s.", report)


def verify_recipe(args: TrainingArguments) -> str:
    """Say how closely the model matches, or raise HorizonError. No weights are needed."""
    assert args.model_name_or_path is not None
    files = Repository(args.model_name_or_path, args.model_revision, args.trust_remote_code)
    vocabulary = Vocabulary.of(files, args)
    config = vocabulary.config
    images = hasattr(config, "vision_config")
    if is_vision_language(config) and args.datasets:
        images = data.prepare(args, vocabulary.processor, config).has_images
    report = verify(config, args, flat=False, images=images)
    if flat := report.ok and may_run_flat(config, args, images=images):
        report = verify(config, args, flat=True, images=images)
    subject = f"'{config.model_type}', on {'flat' if flat else 'padded'} rows{' and images' if images else ''},"
    if not report.ok:
        raise HorizonError(f"{subject} does not match plain transformers: {report}.")
    return "\n".join([f"{subject} matches plain transformers: {report}.", *_verify_kernels(config, args)])


def _verify_kernels(config: PreTrainedConfig, args: TrainingArguments) -> Iterator[str]:
    """Those that the model would run on this GPU, whatever an earlier run remembered of them."""
    device = choose_device(args)
    dtype = torch.bfloat16 if uses_bf16(device, args.bf16) else torch.float32
    if kernels_run(device, dtype):
        for check in checks_for(build_skeleton(config, dtype, trust_remote_code=args.trust_remote_code), device):
            verdict = (
                f"is left out of training, because {fault}" if (fault := check.fault()) else "matches plain PyTorch"
            )
            yield f"On this GPU, the kernel for {check.kind} {verdict}."


def may_run_flat(config: PreTrainedConfig, args: TrainingArguments, *, images: bool) -> bool:
    """Whether the model keeps the documents of a flat batch apart. If not, this says so."""
    try:
        if _keeps_documents_apart(config, args, images=images):
            return True
        reason = "would not keep the documents of a flat batch apart"
    except UsageError as error:
        reason = f"cannot take flat batches ({first_paragraph(error.__cause__ or error)[:200]})"
    level = logging.WARNING if args.packing else logging.INFO
    logger.log(level, "'%s' %s, so rows are padded instead.", config.model_type, reason)
    return False


def _keeps_documents_apart(config: PreTrainedConfig, args: TrainingArguments, *, images: bool) -> bool:
    """The answer is remembered for this config and this code. A model's own code could change unseen."""

    def check() -> bool:
        logger.info("Checking that '%s' keeps the documents of a flat batch apart.", config.model_type)
        return verify(config, args, flat=True, images=images).ok

    key = [config.to_json_string(use_diff=False), images, _code_digest()]
    return check() if _has_own_code(config, args) else remembered("flat", key, check) is True


@functools.cache
def _code_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{digest(transformers.__version__, torch.__version__, [file.read_bytes() for file in files]):016x}"


def check_packing_collator(config: PreTrainedConfig, args: TrainingArguments) -> None:
    """Rows that the user's collator has joined cannot be padded instead."""
    if not _keeps_documents_apart(config, args, images=False):
        raise UsageError(
            f"data_collator packs rows, and '{config.model_type}' would not keep them apart: use a collator that pads"
        )


def _has_own_code(config: PreTrainedConfig, args: TrainingArguments) -> bool:
    foreign = not type(config).__module__.startswith("transformers.")
    return foreign or bool(args.trust_remote_code and getattr(config, "auto_map", None))


def is_tested(config: PreTrainedConfig, args: TrainingArguments) -> bool:
    text = config.get_text_config()
    # A type such as llava takes any language model. The others have one of their own, named after them.
    known_text = text.model_type in TESTED_MODEL_TYPES or text.model_type == f"{config.model_type}_text"
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    causal = getattr(text, "is_causal", True) and not both_ways
    return config.model_type in TESTED_MODEL_TYPES and known_text and causal and not _has_own_code(config, args)
