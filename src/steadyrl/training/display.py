"""What a run prints: a live progress bar on a terminal, and plain lines anywhere else."""

import os
import textwrap
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from steadyrl.core.agent import EnvSpec
from steadyrl.core.episodes import Group
from steadyrl.core.findings import Finding
from steadyrl.core.judge import JUDGE
from steadyrl.core.plan import Plan, describe_teacher, describe_warm_start
from steadyrl.core.recipe import Constraint, Recipe, RewardSpec
from steadyrl.core.results import Evaluation, RunResult
from steadyrl.core.text import counted, excerpt, printable, without_secrets
from steadyrl.core.vllm import Vllm
from steadyrl.training.callbacks import Callback, Metrics, ModelPlan, TrainedWeights, shown_examples

MAX_REPEATS_OF_A_FINDING = 3
SHOWN_COMPLETION_CHARACTERS = 400


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit here. A run must outlive a reader such as `tee`, which Ctrl-C ends first."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Printer(Callback):
    """Prints findings. All text goes out as `Text`, so nothing in data or model output is read as markup."""

    def __init__(self, stderr: bool = False) -> None:
        self.console = _Console(stderr=stderr, soft_wrap=True, highlight=False)
        self._shown: Counter[str] = Counter()

    def say(self, text: str = "", style: str = "") -> None:
        encoding = self.console.encoding
        with suppress(OSError):  # the terminal may be gone
            self.console.print(Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style=style))

    def on_finding(self, finding: Finding) -> None:
        self._shown[finding.rule] += 1
        if self._shown[finding.rule] <= MAX_REPEATS_OF_A_FINDING:
            style = "yellow" if finding.severity == "warning" else "dim"
            self.say(f"{finding.severity}: {finding.message} {finding.fix or ''}".rstrip(), style)
        elif self._shown[finding.rule] == MAX_REPEATS_OF_A_FINDING + 1:
            self.say(f"note: further {finding.rule} findings are not shown. A run keeps them in findings.jsonl.", "dim")


class Display(Printer):
    def __init__(self) -> None:
        super().__init__()
        self._bar: Progress | None = None
        self._step_times: deque[float] = deque(maxlen=20)

    def on_plan(self, recipe: Recipe, plan: Plan) -> None:
        self._steps, self._recipe = plan.steps, recipe
        self._warm_steps = plan.warm_start.steps if plan.warm_start else 0
        self.say("Plan", "bold")
        for label, value in plan_lines(recipe, plan):
            self._plan_line(label, value)

    def on_model_plan(self, model_plan: ModelPlan) -> None:
        reason, prompt = model_plan.plain_reason, model_plan.first_prompt
        self._plan_line("device", f"{model_plan.device}, {model_plan.dtype}")
        self._plan_line(
            "attention", f"plain path: {reason}" if reason else "shared prefix: each prompt is computed once"
        )
        if model_plan.sees_images:
            tower = "trained" if self._recipe.model.trains_tower else "frozen: each image is encoded once"
            self._plan_line("vision tower", tower)
        characters = self._recipe.run.shown_prompt_characters
        if characters and not (self._recipe.env and self._recipe.env.agent):  # an agent makes its own prompts
            sizes = counted(len(prompt.ids), "token") + f", {counted(len(prompt.images), 'image')}" * bool(
                prompt.images
            )
            self.say(f"\nFirst prompt, as the model sees it ({sizes})", "bold")
            advice = "; raise run.shown_prompt_characters to see them"
            self.say(both_ends(without_secrets(prompt.text), characters, advice).removesuffix("\n"), "cyan")
        self.say()

    def on_weights_counted(self, trained: TrainedWeights) -> None:
        share = "all" if trained.count == trained.total else f"{trained.count:,} of"
        where = f", by an adapter on {', '.join(trained.adapted)}" if trained.adapted else ""
        self.say(f"Trained: {share} {trained.total:,} weights{where}")

    def on_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        for example in shown_examples(step, groups, self._recipe.run):
            self.say(textwrap.indent(both_ends(example.prompt, 150), "  "), "cyan")
            completion = textwrap.indent(both_ends(example.completion, SHOWN_COMPLETION_CHARACTERS), "    ")
            self.say(f"    [reward {number(example.reward, 2)}]\n{completion}")

    def _plan_line(self, label: str, value: str) -> None:
        self.say(f"  {label:<18} {value}")

    def on_start(self, folder: Path, steps_done: int) -> None:
        self.say(f"Run folder: {folder}" + (f" (resuming after step {steps_done})" if steps_done else ""))
        if self.console.is_terminal:
            status = TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                SpinnerColumn("line"), BarColumn(), MofNCompleteColumn(), status, console=self.console, transient=True
            )
            self._task = self._bar.add_task("starting", total=self._steps, completed=steps_done)
            self._bar.start()

    def on_warm_start_step(self, step: int, metrics: Metrics) -> None:
        self.say(
            f"warm start {step:>{len(str(self._warm_steps))}}/{self._warm_steps}  loss {number(metrics['loss'])}"
            f"  tokens {metrics['tokens']}  grad norm {metrics['grad_norm']:.3g}  {metrics['step_seconds']:.1f} s"
        )
        if self._bar:
            self._bar.update(self._task, description=f"warm start {step}/{self._warm_steps}")

    def on_step(self, step: int, metrics: Metrics) -> None:
        self._step_times.append(time.monotonic())
        seconds, gaps = metrics["step_seconds"] or 0.0, len(self._step_times) - 1
        pace_seconds = (self._step_times[-1] - self._step_times[0]) / gaps if gaps else seconds
        left = f"{duration(pace_seconds * (self._steps - step))} left"
        unscored = f"  unscored {metrics['rollouts_unscored']}" if metrics["rollouts_unscored"] else ""
        turns = f"  turns {metrics['turns']:.1f}" if "turns" in metrics else ""
        turns += f"  unparseable {metrics['unparseable_share']:.0%}" if metrics.get("unparseable_share") else ""
        if metrics.get("unparseable_share") and metrics["truncated_share"]:
            turns += f"  truncated {metrics['truncated_share']:.0%}"
        scores = [f"reward {number(metrics['reward'])}"] if self._recipe.reward_weights else []
        scores += [f"teacher KL {number(metrics['teacher_kl'])}"] if self._recipe.teacher else []
        self.say(
            f"step {step:>{len(str(self._steps))}}/{self._steps}  {'  '.join(scores)}{unscored}{turns}"
            f"  length {metrics['completion_length']:.1f}  grad norm {metrics['grad_norm']:.3g}  {seconds:.1f} s"
            + ("" if self._bar else f"  {left}")
        )
        if self._bar:
            self._bar.update(self._task, completed=step, description=f"{scores[0]}  {left}")

    def on_evaluation(self, evaluation: Evaluation) -> None:
        is_warmed = evaluation.step == 0 and self._warm_steps
        when = "after the warm start" if is_warmed else f"at step {evaluation.step}"
        self.say(f"held-out {when}: {evaluation_line(evaluation)}", "bold")

    def on_checkpoint(self, step: int, path: Path) -> None:
        self.say(f"saved {path.parent.name}/{path.name}", "dim")

    def on_end(self, result: RunResult | None) -> None:
        if self._bar:
            self._bar.stop()
        if result is None:
            return
        if len(result.evaluations) > 1 and result.evaluations[0].step == 0 and self._recipe.reward_weights:
            before, after = result.evaluations[0], result.evaluations[-1]
            of_rl = " RL" * bool(self._warm_steps)
            self.say(f"\nHeld-out reward: {number(before.reward)} before{of_rl}, {number(after.reward)} after", "bold")
            for old, new in zip(before.examples, after.examples, strict=False):
                if old.prompt == new.prompt:
                    self.say("\n" + textwrap.indent(new.prompt[-400:], "  "), "cyan")
                    self.say(f"    before ({number(old.reward, 2)}): {excerpt(old.completion, 200)}")
                    self.say(f"    after  ({number(new.reward, 2)}): {excerpt(new.completion, 200)}")
        done = "the warm start" if not self._steps else counted(result.steps, "step")
        self.say(f"\nFinished {done}. The model is in {result.final}", "green")


def both_ends(text: str, characters: int, advice: str = "") -> str:
    """The end matters as much as the start: it is where a prompt hands over to the model, and a reply answers."""
    end_characters = (characters + 1) // 2
    if len(text) <= characters + end_characters:
        return text
    left_out = f"[{counted(len(text) - characters - end_characters, 'more character')}{advice}]"
    return f"{text[:characters]}\n{left_out}\n{text[-end_characters:]}"


def plan_lines(recipe: Recipe, plan: Plan) -> list[tuple[str, str]]:
    algorithm, model = recipe.algorithm, recipe.model
    prompts = f"{plan.prompts_per_step}"
    rollouts = f"{plan.rollouts_per_step} ({counted(plan.prompts_per_step, 'prompt')} x {plan.group_size} in a group)"
    if recipe.drops_groups:
        prompts += f", from a budget of {plan.max_prompts_per_step} under dynamic sampling"
        rollouts += f", from at most {plan.max_prompts_per_step * plan.group_size} sampled"
    if algorithm.baseline == "greedy":
        rollouts += ", and a greedy answer to each prompt"
    clip = f"none (clipping: {algorithm.clipping})"
    if plan.clip_low is not None and plan.clip_high is not None:
        clip = f"[{1 - plan.clip_low:g}, {1 + plan.clip_high:g}] "
        clip += f"(clip_low {plan.clip_low:g}, clip_high {plan.clip_high:g})"
        clip += ", idle with 1 update" if plan.updates_per_step == 1 else ""
    adapter = f", LoRA of rank {model.lora.rank}" if model.lora else f", with {model.adapter}" if model.adapter else ""
    epochs = f", over {plan.epochs_per_step} epochs of its rollouts" if plan.epochs_per_step > 1 else ""
    kl = f"KL {algorithm.kl_coef:g} ({algorithm.kl_estimator})" if algorithm.kl_coef else "no KL"
    kl += " in the reward" * (algorithm.kl_in_reward and algorithm.kl_coef > 0)
    kl += ", each reward normalised before the sum" * (algorithm.aggregation != "sum")
    credit = f", {algorithm.credit} credit with gamma {algorithm.gamma:g}" if algorithm.credit != "episode" else ""
    return [
        ("model", model.name + adapter),
        ("tasks", f"{plan.tasks:,} ({counted(plan.steps_per_epoch, 'step')} an epoch)"),
        *([("warm start", describe_warm_start(recipe.warm_start, plan.warm_start))] if recipe.warm_start else []),
        ("steps", f"{plan.steps:,}"),
        ("prompts per step", prompts),
        ("rollouts per step", rollouts),
        ("updates per step", f"{plan.updates_per_step}{epochs}"),
        *([("environment", _env_label(recipe.env, plan))] if recipe.env else []),
        ("rewards", _rewards_label(recipe)),
        *([("teacher", describe_teacher(recipe.teacher))] if recipe.teacher else []),
        (
            "algorithm",
            f"{algorithm.preset}: {algorithm.baseline} baseline, {algorithm.averaging} averaging, {kl}{credit}",
        ),
        ("clip range", clip),
        *([("constraint", _constraint_label(recipe.sampling.constraint))] if recipe.sampling.constraint else []),
        *([("devices", _devices_label(recipe))] if recipe.run.devices > 1 else []),
        *([("sampler", _vllm_label(recipe.vllm, algorithm.importance_sampling))] if recipe.vllm else []),
        *([("trainer", "TRL's GRPOTrainer, on steadyrl's rollouts")] if recipe.run.trainer == "trl" else []),
    ]


def _devices_label(recipe: Recipe) -> str:
    return f"{recipe.run.devices}, each with {'a shard' if recipe.memory.shard else 'a copy'} of the model"


def _vllm_label(vllm: Vllm, importance_sampling: str) -> str:
    ahead = ", one step ahead" * vllm.sample_ahead
    where = "that steadyrl starts" if vllm.launch else f"at {', '.join(vllm.servers)}"
    return f"vLLM {where}{ahead}; importance sampling: {importance_sampling}"


def _constraint_label(constraint: Constraint | str) -> str:
    if isinstance(constraint, str):
        return "the environment's actions"
    return "".join(f"{kind} {excerpt(value, 60)}" for kind, value in constraint if value is not None)


def _env_label(env: EnvSpec, plan: Plan) -> str:
    names = [*filter(None, (env.name, env.agent)), *env.tools, *("an MCP server" for _ in env.mcp)]
    source = ", ".join(PurePath(name).name if name.startswith("/") else name for name in names) or "the rows' tools"
    source += " in the model's own format" * env.is_native + " through an OpenAI-compatible endpoint" * bool(env.agent)
    return (
        f"{source}; {plan.env_workers} at a time; {counted(env.max_turns, 'turn')} at most, unless a task sets its own"
    )


def _rewards_label(recipe: Recipe) -> str:
    labels = ["the environment's"] * bool(recipe.env and recipe.env.has_own_reward)
    labels += map(_reward_label, recipe.rewards)
    return (", ".join(labels) or "none") + " (measured, and not trained on)" * bool(
        labels and not recipe.learns_from_rewards
    )


def _reward_label(reward: RewardSpec) -> str:
    source = PurePath(reward.function).name
    if reward.function == JUDGE:
        source = f"{reward.args['model']} at {reward.args['url']}"
    elif reward.is_model:
        source = "a reward model"
    label = source if source.endswith(reward.name) else f"{reward.name} ({source})"
    return label if reward.weight == 1 else f"{reward.weight:g} x {label}"


def evaluation_line(evaluation: Evaluation) -> str:
    error = "" if evaluation.standard_error is None else f" +/- {evaluation.standard_error:.3f}"
    passes = "".join(f"  pass@{k} {share:.3f}" for k, share in evaluation.pass_at.items())
    unscored = f", {evaluation.unscored} unscored" if evaluation.unscored else ""
    size = f"{counted(evaluation.tasks, 'task')} x {evaluation.samples_per_task}"
    truncated = f"{evaluation.truncated_share:.0%} truncated"
    return f"reward {number(evaluation.reward)}{error}{passes}  ({size}, {truncated}{unscored})"


def number(value: float | None, digits: int = 3) -> str:
    return "unknown" if value is None else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h {minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m {seconds:02d}s"
