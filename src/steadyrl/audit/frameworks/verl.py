"""verl's PPO trainer. Its batch and mini-batch count prompts, and are multiplied by rollout.n."""

from typing import Literal

from steadyrl.audit.frameworks import common
from steadyrl.audit.frameworks.sheet import Sheet
from steadyrl.audit.frameworks.terms import Term
from steadyrl.audit.frameworks.verl_keys import ACTOR, KEYS, MODEL, REF, ROLLOUT

TRAIN, MINI, GROUP = "data.train_batch_size", ACTOR + "ppo_mini_batch_size", ROLLOUT + "n"
MICRO, OLD_MICRO = ACTOR + "ppo_micro_batch_size_per_gpu", ACTOR + "ppo_micro_batch_size"
ULYSSES, ESTIMATOR = ACTOR + "ulysses_sequence_parallel_size", "algorithm.adv_estimator"
LOSS, AVERAGING, WORKERS = ACTOR + "policy_loss.loss_mode", ACTOR + "loss_agg_mode", "trainer.use_legacy_worker_impl"
FILTERS, TOKEN_BUDGET = "algorithm.filter_groups.enable", ACTOR + "ppo_max_token_len_per_gpu"
_AT_START, _AT_UPDATE = "verl refuses to start", "an assertion fails in the first step"
_AVERAGING = {
    "token-mean": "over all tokens",
    "seq-mean-token-mean": "over each sequence, then over sequences",
    "seq-mean-token-sum": "summed over each sequence, then over sequences",
    "seq-mean-token-sum-norm": "by a constant: the longest response",
}
_GROUP_ESTIMATORS = ("grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg")

# The workers that make the updates: the first, those that replaced them, and those under a trainer that pads.
Workers = Literal["legacy", "engine", "padding"]


def explain(sheet: Sheet) -> None:
    devices = common.cluster_devices(sheet, "trainer.n_gpus_per_node", "trainer.nnodes")
    workers, megatron = _workers(sheet), sheet.value(ACTOR + "strategy") == "megatron"
    ranks = _data_parallel_ranks(sheet, devices, megatron)
    train, mini, group = sheet.size(TRAIN), sheet.size(MINI), sheet.size(GROUP, "rollout.n")
    batch = _prompts(sheet, workers)
    prompts = sheet.figure(
        "prompts_per_step", batch, "it generates until that many groups are mixed" * _filters(sheet, workers)
    )
    rollouts = sheet.figure("rollouts_per_step", prompts * group)
    per_rank = (mini * group // ranks).named("sequences of an update on each rank")

    dynamic = sheet.flag(ACTOR + "use_dynamic_bsz")
    micro = _micro_batch(sheet, ranks)
    if dynamic is False:
        _start_up_checks(sheet, train, mini, group, devices, ranks * micro if megatron else devices)
    _update_checks(sheet, workers, megatron, dynamic, batch, mini, group, ranks, per_rank, micro)
    _rollout_checks(sheet, workers, devices, batch * group, ranks)

    short_last = workers == "legacy" and not megatron
    passes = rollouts / ranks / per_rank if short_last and (mini * group % ranks).value else prompts / mini
    passes = passes.rounded_up() if (passes % 1).value else passes
    updates = sheet.figure("updates_per_step", sheet.size(ACTOR + "ppo_epochs") * passes)
    sheet.ignored |= {MICRO, OLD_MICRO} if dynamic else {TOKEN_BUDGET} if dynamic is False else set()
    if dynamic:
        sheet.statement("accumulation", "by a token budget", ACTOR + "use_dynamic_bsz")
    else:
        sheet.figure("accumulation", mini * group // ranks / micro)
    common.epoch(sheet, prompts, "verl fails before its first step", TRAIN)
    common.needs_a_length(sheet, "trainer.total_epochs")
    _loss(sheet, workers, is_idle=updates.value == 1 and not sheet.flag("algorithm.rollout_correction.bypass_mode"))
    _estimator(sheet, group)


def _workers(sheet: Sheet) -> Workers:
    if sheet.version >= (0, 9):
        return "padding" if sheet.flag("trainer.use_v1") is not False else "engine"
    if sheet.version[:2] == (0, 8) and not sheet.is_written(WORKERS):
        message = (
            "Checkouts that call themselves 0.8.0.dev have the legacy workers assumed here. The 0.8.0 wheel has not."
        )
        sheet.note("ambiguous-version", message, WORKERS, f"For the wheel, add the override {WORKERS}=disable.")
    return "engine" if sheet.value(WORKERS) == "disable" and sheet.version >= (0, 7) else "legacy"


def _filters(sheet: Sheet, workers: Workers) -> bool:
    stock_entry = "main_ppo" in (sheet.config.entry or "")
    return bool(sheet.flag(FILTERS)) and (workers == "padding" or not stock_entry)


def _prompts(sheet: Sheet, workers: Workers) -> Term:
    if sheet.flag(FILTERS) and not _filters(sheet, workers):
        message = f"{FILTERS} has no effect: this version's main_ppo does not filter groups."
        sheet.warn("ignored-key", message, FILTERS, "Launch the DAPO recipe's main_dapo, or use verl 0.9.")
    replaced = workers != "padding" and sheet.is_set("data.gen_batch_size") and not _filters(sheet, workers)
    return sheet.size("data.gen_batch_size" if replaced and "dapo" not in (sheet.config.entry or "") else TRAIN)


def _data_parallel_ranks(sheet: Sheet, devices: Term, megatron: bool) -> Term:
    kinds = ("tensor_model", "pipeline_model", "context")
    keys = [f"{ACTOR}megatron.{kind}_parallel_size" for kind in kinds] if megatron else [ULYSSES]
    together = sheet.size(keys[0])
    for key in keys[1:]:
        together *= sheet.size(key)
    sheet.must_divide(devices, together, _AT_START, *keys[:2])
    if not megatron and Term(1, "").below(together) and sheet.flag(MODEL + "use_remove_padding") is False:
        fix = f"Set {MODEL}use_remove_padding to true."
        sheet.error("conflict", f"Sequence parallelism needs use_remove_padding, so {_AT_START}.", ULYSSES, fix)
    ranks = Term(None, "? (data-parallel ranks)") if (devices % together).value else devices / together
    return sheet.figure("data_parallel_ranks", ranks)


def _micro_batch(sheet: Sheet, ranks: Term) -> Term:
    if sheet.is_set(OLD_MICRO) and not sheet.is_set(MICRO):
        fix = f"Set {MICRO} in its place."
        sheet.warn("renamed-key", f"{OLD_MICRO} is deprecated, and counts the sequences of all GPUs.", OLD_MICRO, fix)
        return sheet.size(OLD_MICRO) // ranks
    return sheet.size(MICRO, optional=True)


def _start_up_checks(sheet: Sheet, train: Term, mini: Term, group: Term, devices: Term, least_batch: Term) -> None:
    """verl makes these only without dynamic batching."""
    sheet.must_divide(train * group, least_batch, _AT_START, TRAIN, GROUP)
    if train.below(mini):
        sheet.error("conflict", f"{mini} is above {train}, so {_AT_START}.", MINI, None, (MINI, TRAIN))
    has_reference = sheet.flag(ACTOR + "use_kl_loss") or sheet.flag("algorithm.use_kl_in_reward")
    for old in (OLD_MICRO, *(f"{part}log_prob_micro_batch_size" for part in (ROLLOUT, REF)[: 1 + bool(has_reference)])):
        given = sheet.is_set(old), sheet.is_set(new := f"{old}_per_gpu")
        if all(given):
            sheet.error("conflict", f"{old} and {new} are both set, so {_AT_START}.", old, f"Remove {old}.")
        elif given == (False, False):
            fix = f"Set it to 1, or set {ACTOR}use_dynamic_bsz to true."
            sheet.error("missing-key", f"{new} is not set, so {_AT_START}.", new, fix)
    if sheet.is_set(OLD_MICRO) and not sheet.is_set(MICRO):
        sheet.must_divide(mini, old_micro := sheet.size(OLD_MICRO), _AT_START, OLD_MICRO)
        if (old_micro * sheet.size(ULYSSES)).below(devices):
            message = f"{old_micro} leaves some of {devices} without a sequence, so {_AT_START}."
            sheet.error("conflict", message, OLD_MICRO, None, (OLD_MICRO,))


def _update_checks(
    sheet: Sheet,
    workers: Workers,
    megatron: bool,
    dynamic: bool | None,
    batch: Term,
    mini: Term,
    group: Term,
    ranks: Term,
    per_rank: Term,
    micro: Term,
) -> None:
    legacy_fsdp = workers == "legacy" and not megatron
    if per_rank.value == 0 or (workers != "legacy" and (mini * group % ranks).value):
        sheet.must_divide(mini * group, ranks, _AT_START if legacy_fsdp else _AT_UPDATE, MINI, GROUP)
    elif legacy_fsdp or (dynamic is False and workers != "legacy"):
        micro_key = MICRO if sheet.is_set(MICRO) else OLD_MICRO
        sheet.must_divide(mini * group // ranks, micro, _AT_START if legacy_fsdp else _AT_UPDATE, micro_key, MINI)
    if per_rank.value and workers == "legacy" and (mini * group % ranks).value:
        message = f"{mini * group} does not divide among {ranks}, so each update takes fewer rollouts than asked."
        sheet.warn("surprising-updates", message, mini, None, (MINI,))

    if (batch % mini).value and not (dynamic is False and batch.below(mini)):
        if legacy_fsdp or workers == "padding":
            last = "short, and weighs less" if legacy_fsdp else "filled up with masked rows"
            message = f"{batch} is not a multiple of {mini}, so a step's last update is {last}."
            sheet.warn("surprising-updates", message, mini, None, (MINI, TRAIN))
        else:
            sheet.must_divide(batch, mini, _AT_UPDATE, MINI, TRAIN)


def _rollout_checks(sheet: Sheet, workers: Workers, devices: Term, rollouts: Term, ranks: Term) -> None:
    if workers != "padding" and not any(problem.finding.rule == "indivisible" for problem in sheet.problems):
        sheet.must_divide(rollouts, ranks, _AT_UPDATE, TRAIN, GROUP)
    if workers != "padding" and sheet.value(ROLLOUT + "mode") == "async" and sheet.version >= (0, 5):
        agents = ROLLOUT + "agent.num_workers"
        sheet.must_divide(rollouts, sheet.size(agents, "agent.num_workers"), _AT_UPDATE, agents, TRAIN)
    key = ROLLOUT + "tensor_model_parallel_size"
    if (devices % (parallel := sheet.size(key, "rollout.tensor_model_parallel_size"))).value:
        message = f"{devices} is not a multiple of {parallel}, so the rollout engine is likely not to start."
        sheet.warn("rollout-parallelism", message, key, None, (key,))


def _loss(sheet: Sheet, workers: Workers, is_idle: bool) -> None:
    mode, both, *sides = sheet.value(LOSS), *(f"{ACTOR}clip_ratio{side}" for side in ("", "_low", "_high"))
    if mode in ("sapo", "gpg", "kl_cov"):
        common.no_clip_range(sheet, LOSS, both, *sides)
    else:
        low, high = (sheet.real(both if sheet.is_set(side) is False else side) for side in sides)
        common.clip_range(sheet, low, high, is_idle, is_ppo=mode != "cispo")
        sheet.ignored |= {both} if all(sheet.is_set(side) for side in sides) else set()
        if both in sheet.ignored and sheet.is_changed(both) and not all(map(sheet.is_written, sides)):
            fix = f"Set {sides[0]} and {sides[1]} to {sheet.value(both)}."
            message = f"{both} has no effect: it is read only where clip_ratio_low or clip_ratio_high is null."
            sheet.warn("ignored-key", message, both, fix)

    in_loss, in_reward, coefficient = ACTOR + "use_kl_loss", "algorithm.use_kl_in_reward", ACTOR + "kl_loss_coef"
    if sheet.flag(in_loss) is not False:
        also = ", and also in the reward" * bool(sheet.flag(in_reward))
        term = sheet.real(coefficient) if sheet.flag(in_loss) else Term(None, "?")
        common.kl_term(sheet, term, f"{sheet.value(ACTOR + 'kl_loss_type')}, in the loss{also}", in_loss)
    elif sheet.flag(in_reward):
        form = f"{sheet.value('algorithm.kl_penalty')}, in the reward"
        common.kl_term(sheet, sheet.real("algorithm.kl_ctrl.kl_coef"), form, in_reward)
    else:
        common.kl_term(sheet, Term(0.0, "off"), "", in_loss, in_reward)
    sheet.ignored |= {coefficient, ACTOR + "kl_loss_type"} if sheet.flag(in_loss) is False else set()
    if coefficient in sheet.ignored and sheet.is_changed(coefficient) and sheet.real(coefficient).value:
        sheet.warn(
            "ignored-key",
            f"{coefficient} has no effect, since use_kl_loss is off.",
            coefficient,
            f"Set {in_loss} to true.",
        )

    averaging = str(sheet.value(AVERAGING))
    sheet.statement("averaging", _AVERAGING.get(averaging), AVERAGING)
    if workers == "legacy" and averaging in ("token-mean", "seq-mean-token-sum-norm") and mode != "gspo":
        why = f"the legacy workers compute {averaging} in each micro-batch"
        fix = f"Set {WORKERS} to disable, or use verl 0.9." if sheet.version >= (0, 7) else "Use verl 0.9."
        common.depends_on_micro_batch(sheet, why, AVERAGING, fix)


def _estimator(sheet: Sheet, group: Term) -> None:
    estimator = sheet.value(ESTIMATOR)
    if estimator == "gae":
        message = f"{ESTIMATOR} is gae, so this is PPO with a critic, whose own sizes are not checked."
        (sheet.note if sheet.is_written(ESTIMATOR) else sheet.warn)(
            "not-grpo", message, ESTIMATOR, "For GRPO, set it to grpo."
        )
    elif estimator in _GROUP_ESTIMATORS and group.value == 1:
        common.group_of_one(sheet, GROUP, "there is no baseline, and the advantage is the raw reward")


FRAMEWORK = common.Framework(
    name="verl",
    title="verl",
    distribution="verl",
    oldest=(0, 4),
    newest="0.9.1",
    keys=KEYS,
    explain=explain,
    data=common.DataKeys("data.train_files", "data.prompt_key"),
    dated=(
        *(("2025-06-06", (0, 4)), ("2025-07-23", (0, 5)), ("2025-10-15", (0, 6))),
        *(("2026-01-05", (0, 7)), ("2026-06-01", (0, 8)), ("2026-08-14", (0, 9))),
    ),
    micro_batch_keys=(MICRO, OLD_MICRO, WORKERS, TOKEN_BUDGET, ACTOR + "use_dynamic_bsz"),
    on_unknown_key="Hydra refuses it, or with a + adds it to no effect",
)
