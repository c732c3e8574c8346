"""What to try for each symptom, in each framework's own keys."""

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor.", "actor_rollout_ref.rollout."
_FRAMEWORKS = ("steadyrl", "trl", "verl", "easyr1", "nemo-rl", None)
KEYS: dict[str, tuple[str | None, ...]] = {
    "lr": (
        "optimizer.lr",
        "learning_rate",
        _ACTOR + "optim.lr",
        "worker.actor.optim.lr",
        "policy.optimizer.kwargs.lr",
        "the learning rate",
    ),
    "kl": (
        *("algorithm.kl_coef", "beta", _ACTOR + "kl_loss_coef", "algorithm.kl_coef"),
        *("loss_fn.reference_policy_kl_penalty", "the KL coefficient"),
    ),
    "clip_high": (
        *("algorithm.clip_high", "epsilon_high", _ACTOR + "clip_ratio_high", "worker.actor.clip_ratio_high"),
        *("loss_fn.ratio_clip_max", "the upper clip bound"),
    ),
    "grad_clip": (
        *("optimizer.max_grad_norm", "max_grad_norm", _ACTOR + "grad_clip", "worker.actor.max_grad_norm"),
        *("policy.max_grad_norm", "the gradient's clip norm"),
    ),
    "group": (
        *("batch.group_size", "num_generations", _ROLLOUT + "n", "worker.rollout.n"),
        *("grpo.num_generations_per_prompt", "the group size"),
    ),
    "temperature": (
        *("sampling.temperature", "temperature", _ROLLOUT + "temperature", "worker.rollout.temperature"),
        *("policy.generation.temperature", "the temperature"),
    ),
    "length": (
        *("sampling.max_new_tokens", "max_completion_length", "data.max_response_length", "data.max_response_length"),
        *("policy.generation.max_new_tokens", "the token limit"),
    ),
    "precision": (
        *("model.dtype", "bf16", _ACTOR + "fsdp_config.dtype", "worker.actor.fsdp.mp_param_dtype"),
        *("policy.precision", "the precision"),
    ),
    "entropy": ("algorithm.entropy_coef", "entropy_coef", _ACTOR + "entropy_coeff", None, None, "any entropy bonus"),
    "overlong": ("algorithm.mask_truncated", "mask_truncated_completions", None, None, "grpo.overlong_filtering", None),
    "filter": (
        *("algorithm.dynamic_sampling", None, "algorithm.filter_groups.enable", "algorithm.online_filtering"),
        *("grpo.use_dynamic_sampling", None),
    ),
    "warm_start": ("warm_start.data", *[None] * 5),
    "correction": (
        *(
            "algorithm.importance_sampling",
            "vllm_importance_sampling_correction",
            "algorithm.rollout_correction.rollout_is",
        ),
        *(None, "loss_fn.use_importance_sampling_correction", "importance sampling"),
    ),
}
_GO_BACK = "Go back to a checkpoint from before the onset."
# A sentence that names a key which the framework lacks is left out.
_ADVICE = {
    "reward-collapse": (_GO_BACK, "Lower {lr}, say to a third.", "Raise {kl}."),
    "reward-collapse-alone": (
        "Read the answers from around the onset, and check the reward function, its services and the data there.",
        "If those are sound, go back to a checkpoint from before it and lower {lr}.",
    ),
    "reward-decline": ("Check whether the data gets harder there.", "If not, lower {lr} or raise {kl}."),
    "reward-dip": ("The run was close to unstable: lower {lr}, and keep more checkpoints.",),
    "entropy-explosion": ("Lower {lr} or {clip_high}.", "Set {entropy} to 0.", "Raise {kl}."),
    "entropy-collapse": ("Raise {clip_high}, say to 0.28, or {temperature}.", "Lower {lr}.", "Try a small {entropy}."),
    "nonfinite": (
        "Use bfloat16 or float32 and not float16 ({precision}).",
        "Check that every reward is finite, and lower {lr}.",
    ),
    "zero-gradient": ("Check that the rewards within a group differ, and that some weights are trainable.",),
    "no-signal": (
        "Read some answers, and check that the reward can tell them apart and that {length} lets them finish.",
        "Raise {group} or {temperature}.",
        "Turn on {filter}.",
    ),
    "all-wrong": (
        "If no answer is ever right, the model needs a warm start (SFT on right answers), or a better one.",
        "They go in {warm_start}.",
    ),
    "teacher-kl-rises": ("Lower {lr}.", "If rewards pull the other way, raise the teacher's weight, or lower theirs."),
    "dead": (
        "If the answers changed there, the updates before it ruined the model: lower {lr}.",
        "If not, the tasks are too hard or the reward too strict: ease them, or raise {group}.",
    ),
    "kl-spike": ("If it recurs, lower {lr} or raise {kl}.",),
    "gradient-spike": ("Look at that step's batch.", "If it recurs, lower {lr} or {grad_clip}."),
    "runaway-length": (
        "Read the long answers for repetition, and penalise length in the reward.",
        "Turn on {overlong}.",
    ),
    "truncation": (
        "If the answers are sound, raise {length}; if they repeat or never stop, penalise that in the reward.",
        "Turn on {overlong}.",
    ),
    "sampler-mismatch": (
        "Check that the sampler gets each step's weights, at the learner's precision ({precision}) and {temperature}.",
        "Turn on {correction}.",
    ),
    "evaluation-falls": (
        "Keep the checkpoint with the best evaluation, and read high-scoring answers for ways around the reward.",
        "Add data, or raise {kl}.",
    ),
}


def advice(topic: str, framework: str | None) -> str:
    keys = {name: names[_FRAMEWORKS.index(framework)] for name, names in KEYS.items()}
    usable = (
        text for text in _ADVICE[topic] if not any(key is None and f"{{{name}}}" in text for name, key in keys.items())
    )
    return " ".join(text.format(**keys) for text in usable)
