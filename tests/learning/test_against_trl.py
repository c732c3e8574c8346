"""Advantages and gradients against the installed TRL, on one fixed batch that TRL itself sampled."""

import pytest
import torch

from steadyrl.core.episodes import Episode, Group, Prompt, Turn
from steadyrl.learning.advantages import estimate_advantages
from steadyrl.learning.micro_batches import MicroBatchRunner
from steadyrl.learning.samples import make_update
from tests.support import reference
from tests.support.tiny import EOS, make_policy, make_recipe, make_tokenizer, model_folder, stock_model

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

REWARDS = [1.0, 0.0, 0.25, 0.0, 0.5, 0.5, 2.0, -1.0]
KL = {"kl_coef": 0.3}
CASES = {
    "grpo": ({"preset": "grpo"}, {"loss_type": "grpo"}),
    "dapo": ({"preset": "dapo", "overlong_penalty": 0}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr-grpo": ({"preset": "dr-grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"preset": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ({"preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": ({"preset": "sapo"}, {"loss_type": "sapo"}),
    "batch scaling": ({"scaling": "batch"}, {"loss_type": "grpo", "scale_rewards": "batch"}),
    "dual clip": ({"dual_clip": 1.5}, {"loss_type": "grpo", "delta": 1.5}),
    "kl": (KL, {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False}),
    "kl times ratio": (KL | {"kl_times_ratio": True}, {"loss_type": "grpo", "beta": 0.3}),
    "entropy": ({"averaging": "token", "entropy_coef": 0.1}, {"entropy_coef": 0.1}),
    "mask truncated": ({"averaging": "token", "mask_truncated": True}, {"mask_truncated_completions": True}),
    "rloo": ({"preset": "rloo"}, {"beta": 0.0}),
}


def trl_batch(kind, options):
    model = stock_model(model_folder(), torch.float32)
    model.generation_config = type(model.generation_config)(eos_token_id=EOS, pad_token_id=EOS)
    sampled = []

    def reward(completion_ids, **_):
        sampled.extend(completion_ids)
        return REWARDS

    config = getattr(trl, f"{kind}Config")(
        output_dir="trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", temperature=1.5,
        per_device_train_batch_size=8, num_generations=4, max_completion_length=30, **options,
    )  # fmt: skip
    rows = [{"prompt": "say a"}, {"prompt": "count to 3"}]
    trainer = getattr(trl, f"{kind}Trainer")(
        model, reward, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=make_tokenizer()
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([dict(row) for row in rows for _ in range(4)])
    prompts = [
        Prompt("", tuple(ids[mask.bool()].tolist()))
        for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
    ]
    turns = [
        Turn(prompt, tuple(ids), (0.0,) * len(ids), "stop" if ids[-1] == EOS else "length")
        for prompt, ids in zip(prompts, sampled, strict=True)
    ]
    assert {turn.stop_reason for turn in turns} == {"stop", "length"}
    return trainer, batch, turns


@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_trls(case):
    algorithm, options = CASES[case]
    trainer, batch, turns = trl_batch("RLOO" if case == "rloo" else "GRPO", options)
    recipe = make_recipe(algorithm=algorithm, sampling={"temperature": 1.5}, memory={"update_micro_batch": 3})
    policy = make_policy(recipe)

    episodes = [Episode((turn,), "", reward) for turn, reward in zip(turns, REWARDS, strict=True)]
    groups = [Group(None, tuple(episodes[:4])), Group(None, tuple(episodes[4:]))]
    rollouts = estimate_advantages(groups, recipe.algorithm, 30, 0)
    for rollout, theirs in zip(rollouts, batch["advantages"].tolist(), strict=True):
        assert rollout.advantage is None or rollout.advantage == pytest.approx(theirs, abs=1e-5)

    # Old and reference policies apart from this one, so that clipping and KL act. TRL's RLOO clips whole sequences.
    noise, ours = torch.Generator().manual_seed(0), {}
    exact = [reference.logprobs(trainer.model, turn, 1.5).detach().float() for turn in turns]
    for key in ("old_per_token_logps", "ref_per_token_logps") if case != "rloo" else ():
        rows = [row + 0.8 * torch.randn(row.shape, generator=noise) for row in exact]
        batch[key] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        ours[key] = {(index, 0): row.to(policy.network.device).double() for index, row in enumerate(rows)}

    trainer.model.zero_grad()
    trainer._compute_loss(trainer.model, batch).backward()
    rows = make_update([one.samples(at) for at, one in enumerate(rollouts)], recipe.algorithm, 30).samples
    ref = ours["ref_per_token_logps"] if recipe.algorithm.kl_coef else None
    MicroBatchRunner(policy, recipe, print).backward(rows, ours.get("old_per_token_logps"), ref)
    assert reference.distance(reference.gradient(policy.network.model), reference.gradient(trainer.model)) < 1e-4
