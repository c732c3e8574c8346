"""TRL's GRPOTrainer. Its sizes count sequences, and the number of devices is not in its config."""

from steadyrl.audit.frameworks import common
from steadyrl.audit.frameworks.sheet import DEVICES, Sheet
from steadyrl.audit.frameworks.terms import Term, spelled
from steadyrl.audit.frameworks.trl_keys import KEYS

BATCH, ACCUMULATION, GROUP = "per_device_train_batch_size", "gradient_accumulation_steps", "num_generations"
GENERATION_BATCH, PARTS = "generation_batch_size", "steps_per_generation"
_REFUSED = "GRPOConfig raises a ValueError"
_AVERAGING = {
    **dict.fromkeys(("dapo", "cispo", "vespo"), "over all tokens"),
    **dict.fromkeys(("grpo", "sapo"), "over each sequence, then over sequences"),
    "dr_grpo": "by a constant: sequences x max_completion_length",
    "bnpo": "over the tokens of each micro-batch",
    "luspo": "summed over each sequence, then over sequences",
}


def explain(sheet: Sheet) -> None:
    devices = Term(1, "1 (use_cpu)") if DEVICES not in sheet.facts and sheet.flag("use_cpu") else sheet.size(DEVICES)
    at_once, accumulation, group = sheet.size(BATCH) * devices, sheet.size(ACCUMULATION), sheet.size(GROUP, least=0)
    parts, rollouts, adjust = _generation(sheet, at_once, accumulation, group)
    _refusals(sheet, rollouts, group, devices, adjust)
    prompts = sheet.figure("prompts_per_step", sheet.figure("rollouts_per_step", rollouts) / group)

    iterations = sheet.size("num_iterations") if sheet.version >= (0, 16) else Term(1, "1")
    follows_accumulation = parts is accumulation
    updates = sheet.figure(
        "updates_per_step", iterations if follows_accumulation else parts * iterations / accumulation
    )
    sheet.figure("accumulation", accumulation)
    _odd_updates(sheet, updates, (at_once * accumulation).named("rollouts in an update"), group, parts)

    if (rollouts % group).value == 0 or rollouts.value is None:
        quiet = (sheet.real("max_steps").value or 0) > 0
        outcome = "train() returns at step 0, with only a warning" if quiet else "train() fails, and blames max_steps"
        common.epoch(sheet, prompts, outcome, *adjust)
    if (sheet.real("max_steps").value or 0) <= 0:
        common.needs_a_length(sheet, "num_train_epochs")
    _loss(sheet, is_idle=updates.value is not None and (Term(1, "") % updates).value == 0 and iterations.value == 1)


def _generation(sheet: Sheet, at_once: Term, accumulation: Term, group: Term) -> tuple[Term, Term, tuple[str, ...]]:
    """The micro-batches and the rollouts in one generation, and the keys that size it."""
    if sheet.version < (0, 17):  # it generated anew for every micro-batch, which at first counted prompts
        return Term(1, "1"), at_once * group if sheet.version < (0, 15) else at_once, (BATCH, GROUP)
    by_batch, by_parts = sheet.is_set(GENERATION_BATCH), sheet.is_set(PARTS)
    if by_batch and by_parts:
        sheet.error(
            "conflict", f"{GENERATION_BATCH} and {PARTS} are both set, so {_REFUSED}.", PARTS, f"Remove {PARTS}."
        )
    if by_batch is not False:
        rollouts = sheet.size(GENERATION_BATCH)
        sheet.must_divide(rollouts, at_once, _REFUSED, GENERATION_BATCH, BATCH)
        return (rollouts / at_once).named("micro-batches"), rollouts, (GENERATION_BATCH, GROUP)
    parts = accumulation if by_parts is False else sheet.size(PARTS)
    return parts, at_once * parts, (BATCH, ACCUMULATION if by_parts is False else PARTS, GROUP)


def _refusals(sheet: Sheet, rollouts: Term, group: Term, devices: Term, adjust: tuple[str, ...]) -> None:
    if sheet.flag("auto_find_batch_size") and sheet.version >= (1, 20):
        sheet.error("conflict", f"auto_find_batch_size is on, so {_REFUSED}.", "auto_find_batch_size", "Remove it.")
    # transformers turns do_eval on for any strategy but "no", which YAML reads as false.
    if sheet.value("eval_strategy") not in ("no", False, None) and sheet.version >= (0, 15):
        eval_group = sheet.size("num_generations_eval") if sheet.is_set("num_generations_eval") else group
        eval_batch = sheet.size("per_device_eval_batch_size") * devices
        sheet.must_divide(eval_batch, eval_group, _REFUSED, "per_device_eval_batch_size")
    sheet.must_divide(rollouts, group, _REFUSED, *adjust)
    if group.below(2):
        message = f"{GROUP} is {group.value}, and an advantage needs 2 rollouts to compare, so {_REFUSED}."
        sheet.error("group-too-small", message, GROUP, None, (GROUP,))


def _odd_updates(sheet: Sheet, updates: Term, per_update: Term, group: Term, parts: Term) -> None:
    if parts.value is None or parts.value % 1 or updates.value is None:
        return
    fix = f"For one update on each pass over a step's rollouts, set {ACCUMULATION} to {parts.value}."
    if updates.value % 1 and sheet.version >= (0, 17):
        message = (
            f"A step makes {spelled(updates.value)} updates, so an update mixes the rollouts of several generations."
        )
        sheet.warn("fractional-updates", message, ACCUMULATION, fix)
    elif per_update.below(group) and updates.value > 1 and sheet.version >= (0, 15):
        message = (
            f"A step makes {updates.value} updates of {per_update.value} rollouts each, which is less than a group."
        )
        sheet.warn("surprising-updates", message, per_update, fix)


def loss_type(sheet: Sheet) -> str | None:
    if sheet.version < (0, 17):
        return "grpo" if sheet.version < (0, 16) else "bnpo"
    return None if (name := sheet.value("loss_type")) is None else str(name)


def _loss(sheet: Sheet, is_idle: bool) -> None:
    name = loss_type(sheet)
    high_is_set = sheet.is_set("epsilon_high") is not False
    if name in ("sapo", "vespo") or sheet.version < (0, 16):
        common.no_clip_range(sheet, "loss_type", "epsilon", "epsilon_high")
    elif name == "cispo":  # epsilon_high is the cap itself
        cap = sheet.real("epsilon_high") if high_is_set else Term(5.0, "5 (the default for cispo)")
        common.clip_range(sheet, Term(1.0, "cispo has no lower bound"), cap - 1, is_idle, is_ppo=False)
        if cap.below(1):
            message = f"Under cispo, epsilon_high is the cap on the ratio itself, so {cap.value} caps every token."
            sheet.warn("cispo-cap-below-one", message, cap, f"Set it to {1 + (cap.value or 0):g}, or to the usual 5.")
    else:
        common.clip_range(
            sheet, sheet.real("epsilon"), sheet.real("epsilon_high" if high_is_set else "epsilon"), is_idle
        )
    common.kl_term(sheet, sheet.real("beta"), "k3, in the loss")
    sheet.statement("averaging", _AVERAGING.get(name or ""), "loss_type")
    if name is not None and name not in _AVERAGING:
        sheet.warn(
            "unknown-choice",
            f"loss_type is {name}, which TRL does not have.",
            "loss_type",
            f"Choose from: {', '.join(_AVERAGING)}.",
        )

    if name == "bnpo":
        fix = (
            "Set loss_type to dapo."
            if sheet.version >= (0, 22)
            else "Set loss_type to dr_grpo, or upgrade TRL and use dapo."
        )
        common.depends_on_micro_batch(sheet, "bnpo averages the tokens of each micro-batch", "loss_type", fix)
    if sheet.real("top_entropy_quantile").below(1):
        why = "top_entropy_quantile finds its threshold in each micro-batch"
        common.depends_on_micro_batch(sheet, why, "top_entropy_quantile", f"Keep {BATCH} the same between runs.")
    if sheet.real("entropy_coef").value:
        why = "the entropy bonus is averaged over each micro-batch"
        common.depends_on_micro_batch(sheet, why, "entropy_coef", f"Keep {BATCH} the same between runs.")


FRAMEWORK = common.Framework(
    name="trl",
    title="TRL",
    distribution="trl",
    oldest=(0, 14),
    newest="1.20.0",
    keys=KEYS,
    explain=explain,
    data=common.DataKeys("dataset_name", "dataset_prompt_column"),
    interpolates=False,
    dated=(
        *(("2025-01-29", (0, 14)), ("2025-02-13", (0, 15)), ("2025-03-22", (0, 16)), ("2025-04-24", (0, 17))),
        *(("2025-05-28", (0, 18)), ("2025-06-20", (0, 19)), ("2025-07-29", (0, 20)), ("2025-08-29", (0, 22))),
        *(("2025-12-09", (0, 26)), ("2026-01-16", (0, 27)), ("2026-02-10", (0, 28)), ("2026-07-09", (1, 8))),
        ("2026-12-09", (1, 20)),
    ),
    micro_batch_keys=(BATCH, ACCUMULATION, GENERATION_BATCH, PARTS, "num_processes"),
    on_unknown_key="GRPOConfig refuses it, and a script may ignore it",
)
