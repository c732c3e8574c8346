"""The GRPOConfig that makes TRL do what a plan says, and the settings for which there is none."""

from typing import Any

from steadyrl.core.algorithm import TRL_LOSS_TYPES
from steadyrl.core.conflicts import conflicts
from steadyrl.core.errors import InputError
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.core.text import counted


def refuse_inexpressible(recipe: Recipe) -> None:
    """Rollouts, rewards and advantages are ours on both paths, so only the loss's settings can be out of reach."""
    algorithm, sampling = recipe.algorithm, recipe.sampling
    whole_vocabulary = "it would score the tokens as if they had been drawn from the whole vocabulary"
    rules = [
        (
            (algorithm.clipping, algorithm.averaging) not in TRL_LOSS_TYPES,
            f"algorithm.clipping: {algorithm.clipping} with algorithm.averaging: {algorithm.averaging}",
            "none of its loss types pairs them",
        ),
        (
            algorithm.clipping == "weight" and algorithm.clip_low != 1,
            f"algorithm.clip_low: {algorithm.clip_low:g}",
            "its cispo loss has no lower bound",
        ),
        (
            algorithm.dual_clip is not None and algorithm.dual_clip < 1 + algorithm.clip_high,
            f"algorithm.dual_clip: {algorithm.dual_clip}",
            "below 1 + clip_high, its delta would also act on positive advantages",
        ),
        (
            algorithm.kl_coef > 0 and algorithm.kl_estimator != "k3",
            f"algorithm.kl_estimator: {algorithm.kl_estimator}",
            "it has only k3",
        ),
        (algorithm.entropy_coef > 0, "algorithm.entropy_coef", "it averages its bonus over each micro-batch"),
        (recipe.vllm is not None, "vllm", "it corrects only for a vLLM that it drives itself"),
        (algorithm.importance_sampling != "none", "algorithm.importance_sampling", "it corrects only for vLLM"),
        (sampling.top_k > 0, "sampling.top_k", whole_vocabulary),
        (sampling.top_p < 1, "sampling.top_p", whole_vocabulary),
        (sampling.min_p > 0, "sampling.min_p", whole_vocabulary),
        (recipe.batch.group_size < 2, "batch.group_size: 1", "it needs 2 generations or more"),
    ]
    problems = [f"TRL cannot express {what}: {why}." for broken, what, why in rules if broken]
    problems += [message for _, message, _ in conflicts(recipe.changed(run={"trainer": "trl"}))]
    if problems:
        raise InputError("\n".join([*problems, "Change that, or train without TRL."]))


def derive_arguments(recipe: Recipe, plan: Plan) -> dict[str, Any]:
    """The keyword arguments of the GRPOConfig, apart from its device, precision and logging."""
    return _sizes(recipe, plan) | loss_arguments(recipe)


def loss_arguments(recipe: Recipe) -> dict[str, Any]:
    algorithm, optimizer = recipe.algorithm, recipe.optimizer
    loss_type = TRL_LOSS_TYPES[algorithm.clipping, algorithm.averaging]
    return {
        "max_completion_length": recipe.sampling.max_new_tokens,
        "temperature": recipe.sampling.temperature,
        "shuffle_dataset": recipe.data.shuffle,
        "scale_rewards": algorithm.scaling,
        "mask_truncated_completions": algorithm.mask_truncated,
        "chat_template_kwargs": dict(recipe.data.chat_template_args),
        "loss_type": loss_type,
        "epsilon": algorithm.clip_low,
        "epsilon_high": algorithm.clip_high + (loss_type == "cispo"),  # there it is the bound itself
        "delta": algorithm.dual_clip,
        "sapo_temperature_pos": algorithm.soft_tau_positive,
        "sapo_temperature_neg": algorithm.soft_tau_negative,
        "importance_sampling_level": algorithm.ratio,
        "beta": algorithm.kl_coef,
        "use_bias_correction_kl": algorithm.kl_times_ratio,
        "router_aux_loss_coef": 0.0,
        "learning_rate": optimizer.lr,
        "lr_scheduler_type": "constant",  # the recipe's schedule is laid over it, since TRL's start from a rate of 0
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[1],
        "adam_epsilon": optimizer.eps,
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.max_grad_norm or 0.0,
        "seed": recipe.run.seed % 2**32,
    }


def _sizes(recipe: Recipe, plan: Plan) -> dict[str, Any]:
    """A batch size and a generation batch alone would make an update of every rollout; accumulation makes them one."""
    rollouts, epochs = plan.rollouts_per_step, plan.epochs_per_step
    updates_per_epoch, left_over = divmod(plan.updates_per_step, epochs)
    if left_over or rollouts % updates_per_epoch:
        working = [epochs * count for count in range(1, rollouts + 1) if rollouts % count == 0]
        raise InputError(
            f"TRL cannot express batch.updates_per_step: {plan.updates_per_step}: its updates are all of one size, and "
            f"a step has {counted(epochs, 'epoch')} of {counted(rollouts, 'rollout')}. "
            f"These work: {', '.join(map(str, working[:12]))}."
        )
    per_update, most = rollouts // updates_per_epoch, recipe.memory.update_micro_batch
    at_once = (
        1 if most == "auto" else max(size for size in range(1, min(most, per_update) + 1) if per_update % size == 0)
    )
    return {
        "num_generations": plan.group_size,
        "generation_batch_size": rollouts,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": per_update // at_once,
        "num_iterations": epochs,
        "max_steps": plan.total_updates,
    }
