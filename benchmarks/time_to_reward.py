"""Wall time until the quickstart's held-out reward is reached, beside TRL's GRPOTrainer on the same settings."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RECIPE = Path(__file__).parents[1] / "examples/quickstart.yaml"
TARGET_REWARD = 0.7
STEPS_PER_EVALUATION = 2
_MARK = "result: "


class Clock:
    """Runs from the start of the process, imports and loading included, and stands still during evaluations."""

    def __init__(self, started: float) -> None:
        self._since, self._seconds = started, 0.0

    def go(self, since: float) -> None:
        self._since = since

    def stop(self) -> None:
        self._seconds += time.time() - self._since

    def judge(self, step: int, reward: float, is_last: bool) -> None:
        if reward >= TARGET_REWARD or is_last:
            print(f"\n{_MARK}{json.dumps([step, reward, self._seconds])}", flush=True)
            raise SystemExit


def run_steadyrl(seed: int, clock: Clock, output: str) -> None:
    import steadyrl
    from steadyrl.core.recipe_file import load_recipe

    last_step = load_recipe(RECIPE).run.steps

    class Judge(steadyrl.Callback):
        def on_step(self, step: int, metrics: Any) -> None:
            if step > 1:  # saving the best checkpoint is a part of evaluating
                clock.go(time.time() - metrics["step_seconds"])
            clock.stop()

        def on_evaluation(self, evaluation: Any) -> None:
            clock.judge(evaluation.step, evaluation.reward, evaluation.step == last_step)

    sections = {"eval": {"every": STEPS_PER_EVALUATION, "at_start": False}, "run": {"seed": seed, "output": output}}
    steadyrl.train(RECIPE, callbacks=[Judge()], quiet=True, **sections)


def run_trl(seed: int, clock: Clock, output: str) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from examples.lookup.reward import right_number
    from steadyrl.core.recipe_file import load_recipe

    recipe = load_recipe(RECIPE)
    system, new_tokens = {"role": "system", "content": recipe.data.system_prompt}, recipe.sampling.max_new_tokens

    def rows(file: str) -> list[dict[str, Any]]:
        read = map(json.loads, Path(file).read_text().splitlines())
        return [row | {"prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in read]

    def reward(completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        return list(map(right_number, texts, answer, (tokenizer.eos_token_id not in ids for ids in completion_ids)))

    class Judge(TrainerCallback):
        def on_step_end(self, _: Any, state: Any, __: Any, model: Any, **___: Any) -> None:
            clock.stop()
            if (is_last := state.global_step == state.max_steps) or state.global_step % STEPS_PER_EVALUATION == 0:
                prompts, answers = zip(*((row["prompt"], row["answer"]) for row in rows(recipe.data.eval)), strict=True)
                padded = {"padding": True, "return_tensors": "pt", "tokenizer_kwargs": {"padding_side": "left"}}
                inputs = tokenizer.apply_chat_template(list(prompts), add_generation_prompt=True, **padded)
                ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, use_cache=True)
                scores = reward(ids[:, inputs["input_ids"].shape[1] :].tolist(), list(answers))
                clock.judge(state.global_step, sum(scores) / len(scores), is_last)
            clock.go(time.time())

    batch, optimizer = recipe.batch, recipe.optimizer
    config = GRPOConfig(
        output_dir=output,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=batch.group_size,
        gradient_accumulation_steps=batch.prompts_per_step,
        num_generations=batch.group_size,
        max_completion_length=new_tokens,
        loss_type={"sequence": "grpo", "token": "dapo"}[recipe.algorithm.averaging],
        beta=recipe.algorithm.kl_coef,
        learning_rate=optimizer.lr,
        lr_scheduler_type="polynomial",
        lr_scheduler_kwargs={"lr_end": optimizer.lr * optimizer.final_lr_share},
        max_steps=recipe.run.steps,
        seed=seed,
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_list(rows(recipe.data.train))
    trainer = GRPOTrainer(recipe.model.name, reward, config, train_dataset=dataset, callbacks=[Judge()])
    tokenizer = trainer.processing_class
    trainer.train()


def measure(trainer: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        child = ["--child", trainer, str(seed), str(time.time()), f"{folder}/run"]
        finished = subprocess.run(
            [sys.executable, "-m", __spec__.name, *child], capture_output=True, text=True, check=False
        )
    if _MARK not in finished.stdout:
        sys.exit(finished.stderr[-2000:])
    step, reward, seconds = json.loads(finished.stdout.partition(_MARK)[2].splitlines()[0])
    short = "" if reward >= TARGET_REWARD else f", short of {TARGET_REWARD}"
    print(f"seed {seed} {trainer:<9} {seconds:5.0f} s to {reward:.2f} at step {step}{short}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        trainer, seed, started, output = options.child
        {"steadyrl": run_steadyrl, "TRL": run_trl}[trainer](int(seed), Clock(float(started)), output)
        return
    ours, theirs = zip(*((measure("steadyrl", seed), measure("TRL", seed)) for seed in options.seeds), strict=True)
    print(f"steadyrl takes {sum(ours):.0f} s in all, and TRL {sum(theirs) / sum(ours):.1f}x as long")


if __name__ == "__main__":
    main()
