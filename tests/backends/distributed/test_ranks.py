"""Real processes on loopback, against the same recipe in one process."""

import os
import re
from pathlib import Path

import pytest

import steadyrl
from tests.support import vision
from tests.support.ranks import on_ranks
from tests.support.runs import largest_difference, metrics, read_lines
from tests.support.tiny import ROWS, model_folder, train, varied

EXACT = {"dtype": "float64", "device": "cpu"}
# With the usual epsilon, Adam turns rounding in a gradient of nearly 0 into a whole step.
STEADY = {"lr": 1e-3, "eps": 1e-4}


def only_the_first_has_signal(completion_ids, **_):
    return [float(at == 0) if at < 2 else None for at, _ in enumerate(completion_ids)]


def rarely_differs(completion_ids, **_):
    return [float(sum(ids) % 6 == 0) for ids in completion_ids]


def pictured(family, **model):
    rows = [{"prompt": "say a"}, {"prompt": "look", "image": vision.picture(1)}]
    return {
        "model": {"name": vision.vision_folder(family), "vision": {"train": True}, **model},
        "data": {"train": rows, "shuffle": False},
    }


def agent():
    return {"env": {"name": Echo, "max_turns": 3, "stuck_turns": 0}, "sampling": {"max_new_tokens": 4}}


class Echo:
    def reset(self, task, seed):
        return "go"

    def step(self, action):
        return steadyrl.Observation(action[:2] + "?", reward=len(set(action)) / 4, done=len(action) == 3)

    def close(self):
        pass


CASES = {
    "3 prompts on 2": (2, lambda: {"batch": {"prompts_per_step": 3}, "data": {"train": ROWS, "eval": ROWS}}),
    "1 prompt on 3, with KL and several updates": (
        3,
        lambda: {
            "batch": {"prompts_per_step": 1, "group_size": 7, "updates_per_step": 4, "epochs_per_step": 2},
            "algorithm": {"kl_coef": 0.1, "entropy_coef": 0.01, "averaging": "token"},
            "memory": {"update_micro_batch": 1, "gradient_checkpointing": True},
            "model": {"name": model_folder("qwen3")},
        },
    ),
    "a rank with nothing to train on": (3, lambda: {"rewards": [only_the_first_has_signal]}),
    "dynamic sampling": (2, lambda: {"algorithm": "dapo", "rewards": [rarely_differs]}),
    "LoRA": (3, lambda: {"model": {"lora": {"rank": 2}}, "algorithm": {"kl_coef": 0.1}}),
    "text on one rank and images on the other": (2, lambda: pictured("idefics3")),
    "images and LoRA": (3, lambda: pictured("qwen3_vl", lora={"rank": 2})),
    "the plain path": (2, lambda: {"model": {"name": model_folder("mamba")}, "sampling": {"top_k": 9}}),
    "a hybrid in an environment": (2, lambda: agent() | {"model": {"name": model_folder("lfm2")}}),
    "Qwen3.5 with images and LoRA": (
        2,
        lambda: (
            pictured("qwen3_5", lora={"rank": 2}) | {"memory": {"update_micro_batch": 3, "offload_activations": True}}
        ),
    ),
    "an agent": (2, agent),
}


def run(output, sections, shard=False, steps=3, **options):
    own = {"model": EXACT, "optimizer": STEADY, "memory": {"shard": shard}, "run": {"steps": steps}}
    train(output, **(sections | {name: sections.get(name, {}) | values for name, values in own.items()}), **options)


def assert_same_run(one, other):
    for path in Path(one, "episodes").glob("*.jsonl"):
        ours, theirs = (
            [(line["completion"], line["reward"], line["advantage"]) for line in read_lines(file)]
            for file in (path, Path(other, "episodes", path.name))
        )
        assert ours == theirs
    for ours, theirs in zip(metrics(one), metrics(other), strict=True):
        known = ({key: value for key, value in line.items() if value is not None} for line in (ours, theirs))
        assert next(known) == pytest.approx(next(known), rel=1e-5, abs=1e-5)
    assert any(line["grad_norm"] for line in metrics(one))
    assert largest_difference(f"{one}/final", f"{other}/final") < 1e-6


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_any_number_of_ranks_gives_the_single_processes_run(case):
    size, make = CASES[case]
    sections = make()
    sections["model"] = {"name": model_folder()} | sections.get("model", {})
    run("alone", sections)
    on_ranks(size, lambda: [run(name, sections, name == "sharded") for name in ("replicated", "sharded")])
    assert_same_run("alone", "replicated")
    assert_same_run("alone", "sharded")


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.slow
def test_a_run_resumes_on_other_numbers_of_ranks(lora):
    sections = {"model": {"name": model_folder(), "lora": lora}, "algorithm": {"kl_coef": 0.1}}
    run("alone", sections, steps=5)
    on_ranks(2, lambda: run("moved", sections, shard=True, steps=1))
    assert len(list(Path("moved/checkpoints/step-000001/optimizer").glob("*.distcp"))) == 2
    on_ranks(3, lambda: [run("moved", sections, steps == 2, steps, resume=True) for steps in (2, 3)])
    on_ranks(2, lambda: run("moved", sections, shard=True, steps=4, resume=True))
    run("moved", sections, steps=5, resume=True)
    assert_same_run("alone", "moved")


@pytest.mark.slow
def test_routing_replay_on_ranks_gives_the_single_processes_run():
    sections = {
        "model": {"name": model_folder("qwen3_5_moe_text"), "device": "cpu"},
        "algorithm": {"routing_replay": True},
        "optimizer": STEADY,
    }
    train("alone", **sections)
    on_ranks(2, lambda: [train(str(shard), memory={"shard": shard}, **sections) for shard in (False, True)])
    for name in ("False", "True"):
        assert_same_run("alone", name)


@pytest.mark.slow
def test_four_bits_and_eight_bit_adam_resume_on_ranks():
    model = {"name": model_folder(intermediate_size=64), "device": "cpu", "quantization": "nf4", "lora": {"rank": 64}}
    sections = {"model": model, "optimizer": STEADY | {"name": "adamw-8bit"}}
    train("alone", ["run.steps=2"], **sections)
    on_ranks(2, lambda: [train("ranks", [f"run.steps={steps}"], resume=steps > 1, **sections) for steps in (1, 2)])
    assert largest_difference("alone/final", "ranks/final") < 1e-4


@pytest.mark.slow
def test_an_overflow_in_float16_is_repeated_on_all_ranks():
    sections = {
        "model": {"name": model_folder(), "dtype": "float16", "device": "cpu"},
        "algorithm": {"scaling": "none"},
    }
    sections |= {"rewards": [{"function": varied, "weight": 1000}], "run": {"steps": 1}}
    expected = train("alone", **sections).metrics["grad_norm"]
    on_ranks(2, lambda: [train(str(shard), memory={"shard": shard}, **sections) for shard in (False, True)])
    for (line,) in map(metrics, ("False", "True")):
        assert line["overflows"] > 0 and line["grad_norm"] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_rank_holds_only_its_shard_and_gathers_once_to_sample():
    folder = model_folder()

    def count():
        import torch.distributed as dist

        from steadyrl.backends.distributed.process_group import ProcessGroup
        from steadyrl.backends.distributed.worker import Worker

        gathered, held, whole, sample, apply = [], [], ProcessGroup.whole, Worker.sample, Worker.apply

        def watched_sample(*arguments):
            before = dist.group.WORLD._get_sequence_number_for_group()
            turns = sample(*arguments)
            assert dist.group.WORLD._get_sequence_number_for_group() == before, "a collective call while sampling"
            return turns

        def watched_apply(self, *arguments):
            assert not any(weight.numel() for weight in self.shards.whole.network.model.parameters())
            tensors = [tensor for tensor in self.updater.optimizer.state().values() if tensor.ndim]
            tensors += [part for weight in self.policy.trainable().values() for part in (weight, weight.grad)]
            held.append(sum(one.to_local().numel() for one in tensors) / sum(one.numel() for one in tensors))
            gathers_per_weight = len(gathered) / len(self.policy.trainable())
            assert gathers_per_weight == 1 + len(held), "once for the probe, and once a step however many turns it has"
            apply(self, *arguments)

        watched_sample.__name__, watched_apply.__name__ = "sample", "apply"
        Worker.sample, Worker.apply = watched_sample, watched_apply
        ProcessGroup.whole = lambda self, shard: gathered.append(None) or whole(self, shard)
        run("run", agent() | {"model": {"name": folder}}, shard=True)
        assert held == [0.5] * 3

    on_ranks(2, count)


@pytest.mark.slow
def test_bfloat16_shards_learn_what_one_process_does_up_to_its_rounding():
    """With an epsilon far above the gradient, an update is a multiple of the gradient."""
    sections = {"sampling": {"max_new_tokens": 1}, "batch": {"group_size": 16}, "run": {"steps": 1}}
    sections["optimizer"] = {"lr": 10.0, "eps": 1e3, "max_grad_norm": None}
    train("exact", model={"dtype": "float32", "device": "cpu"}, **sections)
    sections["model"] = {"name": model_folder(), "dtype": "bfloat16", "device": "cpu"}
    train("alone", **sections)
    on_ranks(2, lambda: train("sharded", memory={"shard": True}, **sections))
    rounding, update = (largest_difference(other, "exact/final") for other in ("alone/final", model_folder()))
    assert 0 < rounding < 0.02 * update
    assert largest_difference("sharded/final", "exact/final") < 2 * rounding
    assert metrics("sharded")[0]["grad_norm"] == pytest.approx(metrics("exact")[0]["grad_norm"], rel=0.02)


@pytest.mark.slow
def test_devices_starts_the_ranks_from_python_and_leaves_nothing_behind():
    import psutil

    seen, before, children = [], dict(os.environ), psutil.Process().children()
    rewards = [lambda completion_ids, **_: seen.append(None) or varied(completion_ids)]
    run("alone", {})
    run("ranks", {"rewards": rewards}, overrides=["run.devices=2", "rewards.0.name=varied"])
    assert_same_run("alone", "ranks")
    assert len(seen) == 3, "rewards run in the caller's process"
    assert (dict(os.environ), psutil.Process().children()) == (before, children)


@pytest.mark.parametrize(
    ("override", "said"),
    [("run.trainer=trl", "TRL takes one device"), ("model.device=cuda:0", "model.device is cuda:0")],
)
def test_what_cannot_have_several_devices_is_refused(override, said):
    with pytest.raises(steadyrl.InputError, match=said):
        train(overrides=["run.devices=2", override])


def test_collective_calls_stay_in_one_module():
    call = re.compile(r"dist\.(all_|broadcast|gather|scatter|reduce|barrier|send|recv)|full_tensor|distribute_tensor")
    package = Path(steadyrl.__file__).parent
    assert [path.name for path in package.rglob("*.py") if call.search(path.read_text())] == ["process_group.py"]
