"""Writes the trained model, then loads it as a stranger would and compares the two."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from steadyrl.core.errors import RunError, first_line
from steadyrl.core.recipe import Model
from steadyrl.model.chat import Chat
from steadyrl.model.info import ModelInfo, loading
from steadyrl.model.loading import load_base
from steadyrl.model.parts import auto_class
from steadyrl.model.policy import Policy
from steadyrl.model.quantization import is_four_bit
from steadyrl.model.weights import save_weights

_TRIAL_TEXT = "Some text to try: 12 + 30 = 42, and so on. It ends here"
_TRIAL_TOKENS = 16
_TOLERANCES = {2: 0.1, 4: 5e-4, 8: 5e-4}  # on the logits' relative error, by the bytes of the narrowest weight


@dataclass(frozen=True)
class ModelDifference:
    error: float  # of the logits, relative to their spread
    tolerance: float
    fault: str | None = None  # any other difference
    error_unquantized: float | None = None  # of an adapter on the base as it is saved, if that was trained in 4 bits

    @property
    def problem(self) -> str | None:
        return self.fault or (None if self.error <= self.tolerance else f"its logits differ by {self.error:.1e}")


def export(policy: Policy, spec: Model, info: ModelInfo, chat: Chat, folder: Path) -> ModelDifference:
    """The policy moves to the host and may be merged, so it is of no further use."""
    model, dtype = policy.network.model.to("cpu"), _export_dtype(policy, spec, info)
    merges = policy.adapter is not None and spec.export == "merged"
    if merges and dtype.itemsize >= 4 and not info.is_quantized:
        model.to(dtype)  # now, for the sharpest comparison
    with policy.as_stock():
        expected = trial_logits(model, info)
    narrowest = min(dtype.itemsize, _narrowest_dtype(model).itemsize)
    if merges:
        from steadyrl.model.adapters import merge

        assert policy.adapter is not None
        try:
            merge(model, policy.adapter.peft_model, dtype)
        except (RuntimeError, ValueError, TypeError) as error:
            fix = "Add --resume and model.export=adapter, or a 16-bit model.export_dtype if memory ran out."
            raise RunError(f"The adapter cannot be merged: {first_line(error)}\n{fix}") from error
        policy = replace(policy, adapter=None)
    _cast(model, dtype, only_trained=policy.adapter is not None)
    save_weights(policy, folder, chat.stop_ids)
    chat.save(folder)

    with loading(f"{folder}, which was just written"):
        reloaded = _reload(policy, spec, info, folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        errors = relative_errors(trial_logits(reloaded, info), expected)
    fault = None if policy.adapter else _other_weight(model, reloaded)
    if _lines(tokenizer) != _lines(chat.tokenizer) or _trial_ids(tokenizer) != _trial_ids(chat.tokenizer):
        fault = "its tokenizer or chat template differs"
    del reloaded
    error_unquantized = None
    if policy.adapter and info.is_quantized and not getattr(info.config, "quantization_config", None):
        error_unquantized = _error_on_unquantized_base(spec, info, folder, expected)
    return ModelDifference(float(errors.mean()), _TOLERANCES[narrowest], fault, error_unquantized)


def _error_on_unquantized_base(spec: Model, info: ModelInfo, folder: Path, expected: Tensor) -> float:
    """In the base's own type, so that its file is mapped into memory and not copied."""
    from steadyrl.model.adapters import attach_saved

    dtype = _source_dtype(info)
    base, _ = load_base(spec, replace(info, is_quantized=False), dtype, notify=lambda finding: None)
    attach_saved(base, str(folder))
    return float(relative_errors(trial_logits(base.eval(), info), expected).mean())


def compare_with_start(policy: Policy, spec: Model, info: ModelInfo) -> ModelDifference:
    """An untrained policy against the model as transformers and peft load it for anyone else."""
    import peft

    from steadyrl.model.adapters import holder_for

    model = policy.network.model
    frozen_dtype = _narrowest_dtype(model)
    start, _ = load_base(spec, info, frozen_dtype, notify=lambda finding: None)
    if spec.adapter and Path(spec.adapter).is_dir():
        for weight in (*start.get_input_embeddings().parameters(), *start.get_output_embeddings().parameters()):
            weight.data = weight.data.clone()  # a passed model's own must not be overwritten
        start.resize_token_embeddings(policy.network.config.vocab_size, mean_resizing=False)
        holder = holder_for(start, peft.load_peft_weights(spec.adapter, device="cpu"))
        peft.PeftModel.from_pretrained(holder, spec.adapter, torch_device="cpu")
        start.set_output_embeddings(holder.get_output_embeddings())
    with policy.as_stock():
        errors = relative_errors(trial_logits(model, info), trial_logits(start.eval(), info))
    return ModelDifference(float(errors.mean()), _TOLERANCES[frozen_dtype.itemsize])


@torch.no_grad()
def trial_logits(model: PreTrainedModel, info: ModelInfo) -> Tensor:
    ids = torch.tensor([_trial_ids(info.tokenizer)], device=model.device)
    narrow = {weight.dtype for weight in model.parameters() if weight.itemsize == 2 and not is_four_bit(weight)}
    with torch.autocast(model.device.type, next(iter(narrow), None), enabled=bool(narrow)):
        # The class's own method, since TRL leaves one on the object that computes in bfloat16.
        logits: Tensor = (
            type(model).forward(model, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        )
    return logits[0].float().cpu()


def relative_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """For each row, the distance between the two sets of log-probs, over the spread of those expected."""
    expected = expected.log_softmax(dim=-1)
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1).clamp(min=1e-6)
    errors: Tensor = (logits.log_softmax(dim=-1) - expected).norm(dim=-1) / spread
    return errors


def _narrowest_dtype(model: PreTrainedModel) -> torch.dtype:
    dtypes = (weight.dtype for weight in model.parameters() if not is_four_bit(weight))
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _lines(tokenizer: Any) -> object:
    """Of its chat template. Jinja reads all line endings alike, and a file does not keep them."""
    template = tokenizer.chat_template
    return template.splitlines() if isinstance(template, str) else template and sorted(template)


def _trial_ids(tokenizer: Any) -> list[int]:
    return list(tokenizer.encode(_TRIAL_TEXT)[:_TRIAL_TOKENS])


def _export_dtype(policy: Policy, spec: Model, info: ModelInfo) -> torch.dtype:
    if spec.export_dtype is None:
        return torch.promote_types(policy.network.compute_dtype, torch.float32)
    dtype: torch.dtype = _source_dtype(info) if spec.export_dtype == "source" else getattr(torch, spec.export_dtype)
    return dtype


def _source_dtype(info: ModelInfo) -> torch.dtype:
    source = info.config.dtype or info.config.get_text_config().dtype if info.loaded is None else info.loaded.dtype
    dtype: torch.dtype = getattr(torch, source) if isinstance(source, str) else source or torch.float32
    return dtype


def _cast(model: PreTrainedModel, dtype: torch.dtype, only_trained: bool) -> None:
    """Buffers stay as they are, and so do the weights that this family keeps in float32."""
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in model.named_parameters():
        if (weight.requires_grad or not only_trained) and not any(part in name for part in kept):
            weight.data = weight.data.to(dtype)
    if not only_trained:
        for config in filter(None, (getattr(model.config, name) for name in model.config.sub_configs)):
            config.dtype = dtype


def _reload(policy: Policy, spec: Model, info: ModelInfo, folder: Path) -> PreTrainedModel:
    if policy.adapter is None:
        remote = {"trust_remote_code": spec.trust_remote_code}
        eager = "eager" if policy.stock_attention == "eager" else None
        kind = auto_class(AutoConfig.from_pretrained(folder, **remote))
        model: PreTrainedModel = kind.from_pretrained(folder, attn_implementation=eager, **remote)
        return model
    from steadyrl.model.adapters import attach_saved

    model, own_adapter = load_base(spec, info, policy.network.compute_dtype, notify=lambda finding: None)
    if own_adapter is None:
        attach_saved(model, str(folder))
    else:
        for weight in own_adapter.parameters():  # the user's own, which loading would write into
            weight.data = weight.data.to("cpu", copy=True)
        own_adapter.load_adapter(str(folder), own_adapter.active_adapter, torch_device="cpu")
    model.cpu().eval()
    return model


def _other_weight(model: PreTrainedModel, reloaded: PreTrainedModel) -> str | None:
    saved = dict(reloaded.named_parameters(remove_duplicate=False))
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name not in saved or not torch.equal(saved[name].to(weight.dtype), weight):
            return f"its {name} differs"
    return None
