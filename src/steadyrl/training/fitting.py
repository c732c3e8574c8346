"""Checks the recipe and every task against the model, before its weights load."""

import math

from steadyrl.core.conflicts import conflicts
from steadyrl.core.episodes import text_of
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.core.shape import overflows_float16
from steadyrl.core.text import counted, excerpt, without_secrets
from steadyrl.inference.vllm.scoring import ScoringServer
from steadyrl.model.chat import FIRST_TURN, Chat
from steadyrl.model.chat_checks import RowChecker
from steadyrl.model.info import ModelInfo
from steadyrl.model.network import read_shape
from steadyrl.model.quantization import require_bitsandbytes
from steadyrl.rollout.demonstrations import DemonstrationPlayer
from steadyrl.rollout.groups import as_first_shown
from steadyrl.rollout.tools import RolloutTools
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.agents.lookup import LIBRARIES
from steadyrl.tasks.agents.rules import read_rules
from steadyrl.tasks.dataset import TaskSet
from steadyrl.tasks.demonstrations import Demonstration
from steadyrl.tasks.placeholders import MARKER, listed, looks_like_an_image

LIKELY_AN_EDGE_PIXELS = 4096  # as an area this is 64 x 64


def doubts_about_model(recipe: Recipe, info: ModelInfo, dtype: str, trains: bool) -> list[Finding]:
    """Raises for what cannot work at all."""
    problems = [f"{message} {fix}" for _, message, fix in conflicts(recipe, info.is_quantized, trains)]
    has_experts = read_shape(info.config.get_text_config()).experts > 1
    if recipe.algorithm.routing_replay and (info.plain_reason or not has_experts):
        cause = f"needs the fast path, and {info.plain_reason}" if has_experts else "needs a mixture of experts"
        problems.append(f"algorithm.routing_replay {cause}. Turn it off.")
    if problems:
        raise InputError("\n".join(problems))
    if recipe.optimizer.name == "adamw-8bit":
        require_bitsandbytes("optimizer.name: adamw-8bit")
    findings = []
    if dtype == "float16" and overflows_float16(info.config.model_type):
        message = f"{info.config.model_type} models are known to overflow in float16, which would stop the run."
        findings.append(Finding("float16-overflows", "warning", message, "Set model.dtype: auto."))
    if info.is_quantized and has_experts:
        message = "bitsandbytes does not quantise fused experts, which are most of this model's weights."
        findings.append(Finding("experts-not-quantized", "warning", message))
    return findings


def fitting_tasks(tasks: TaskSet, recipe: Recipe, tools: RolloutTools, new_tokens: int, notify: Notify) -> TaskSet:
    """Render every prompt once. A prompt is never cut short: a row that is too long is refused or dropped."""
    chat, context = tools.chat, tools.chat.context_tokens
    if context is not None and new_tokens >= context:
        raise InputError(f"max_new_tokens is {new_tokens}, which fills the model's context of {context}. Lower it.")
    most = chat.max_prompt_tokens(new_tokens)
    origin = f"the model's context of {context}, less max_new_tokens"
    origin = "data.max_prompt_tokens" if most == recipe.data.max_prompt_tokens else origin

    dropped: set[int] = set()
    first = ""
    checker, told = RowChecker(chat), set()
    for task in tasks:
        lacks_image = not task.images and any(MARKER in text_of(one) for one in task.messages)
        if lacks_image and chat.sees_images and tools.pool is None:
            raise InputError(f"{task.place}: the prompt has {MARKER}, and the row has no image. Set data.image_column.")
        shown = as_first_shown(task, tools)
        length = shown and chat.length_if_over(shown, most)
        doubt = None if length or tools.pool else checker.doubt(task)
        if doubt and doubt.rule not in told:
            told.add(doubt.rule)
            notify(doubt)
        if length:
            problem = f"{task.place}: the prompt is too long, at {length}. The limit is {most} ({origin})."
            first = first or problem
            if recipe.data.overlong == "error":
                fix = "Lower model.vision.max_pixels" if task.images else "Shorten it"
                raise InputError(f"{first} {fix}, or set data.overlong: drop to leave such rows out.")
            dropped.add(task.index)
    if len(dropped) == len(tasks):
        raise InputError(f"Every row is too long, so none is left. {first} Raise the limit, or shorten the rows.")
    if not dropped:
        return tasks
    message = f"Dropped {counted(len(dropped), 'row')} of {len(tasks):,}. First: {first}"
    notify(Finding("rows-dropped", "warning", message))
    return TaskSet(task for task in tasks if task.index not in dropped)


def fitting_demonstrations(
    rows: TaskSet, recipe: Recipe, tools: RolloutTools, first_episode: EpisodeState | None, notify: Notify
) -> TaskSet:
    """Play every demonstration once. None is ever cut short."""
    player, context, new_tokens = DemonstrationPlayer(tools), tools.chat.context_tokens, recipe.sampling.max_new_tokens
    overlong: dict[int, str] = {}
    long_replies = []
    for row in rows:
        turns = player.turns(Demonstration.of(row))
        tokens = max(len(turn.prompt.ids) + len(turn.sampled_ids) for turn in turns)
        if context is not None and tokens > context:
            overlong[row.index] = f"{row.place}: it has {tokens} tokens, and the model's context holds {context}."
            if recipe.data.overlong == "error":
                raise InputError(f"{overlong[row.index]} Shorten it, or set data.overlong: drop.")
        elif any(len(turn.sampled_ids) > new_tokens for turn in turns):
            long_replies.append(row.place)
    if len(overlong) == len(rows):
        raise InputError(f"Every demonstration is too long. {overlong[rows[0].index]} Shorten them.")
    if long_replies and recipe.run.steps != 0:
        message = (
            f"{counted(len(long_replies), 'demonstration')} of {len(rows):,}, such as {long_replies[0]}, teach a reply "
            f"longer than sampling.max_new_tokens ({new_tokens}), which RL would cut short."
        )
        notify(Finding("long-demonstrations", "warning", message, "Raise it."))
    if first_episode and first_episode.has_observed and isinstance(rows[0].prompt, str):
        message = f"{rows[0].place}: the prompt lacks the observation that the environment starts an episode with."
        fix = "Write `messages` as the model sees them, or export some with `steadyrl demonstrations`."
        notify(Finding("demonstration-differs", "warning", message, fix))
    first = next(row for row in rows if row.index not in overlong)
    replies = (tools.chat.replies.spell(turn.sampled_ids) for turn in player.turns(Demonstration.of(first)))
    shown = excerpt(without_secrets(" ... ".join(replies)), 300)
    if recipe.run.shown_prompt_characters:
        notify(Finding("first-demonstration", "note", f"Of the first demonstration, these tokens are trained: {shown}"))
    if not overlong:
        return rows
    message = f"Dropped {counted(len(overlong), 'demonstration')} of {len(rows):,}. First: {overlong[min(overlong)]}"
    notify(Finding("rows-dropped", "warning", message))
    return TaskSet(row for row in rows if row.index not in overlong)


def doubts_about_teacher(
    teacher: ModelInfo | ScoringServer | None, tasks: TaskSet, recipe: Recipe, tools: RolloutTools
) -> list[Finding]:
    """Raises if it cannot read a task to the end of its answer."""
    if teacher is None:
        return []
    findings, context, chat = [], teacher.context_tokens, tools.chat
    if context is not None and context < (chat.context_tokens or math.inf):
        place = first_overlong(tasks, None, recipe, tools, context - isinstance(teacher, ScoringServer))
        if place:
            raise InputError(f"{place}: with its answer, it is over the teacher's context of {context}. Shorten it.")
        if recipe.env and (recipe.data.max_prompt_tokens or math.inf) + recipe.sampling.max_new_tokens > context:
            message = f"The teacher's context holds {context} tokens, and an episode may outgrow that."
            findings.append(Finding("teacher-context", "warning", message, "Set data.max_prompt_tokens."))
    if isinstance(teacher, ModelInfo) and chat.templated and teacher.tokenizer.chat_template:
        asked = [{"role": "system", "content": "Be brief."}, FIRST_TURN[0]]
        data = recipe.data.model_copy(update={"chat_template": None})
        if Chat(teacher, data).trial(asked) != chat.trial(asked):
            message = "The teacher has another chat template. It reads prompts in the policy's, and may judge worse."
            findings.append(Finding("teacher-template", "warning", message, "Give its own in data.chat_template."))
    return findings


def first_overlong(
    tasks: TaskSet, eval_tasks: TaskSet | None, recipe: Recipe, tools: RolloutTools, context_tokens: int
) -> str | None:
    """The place of the first task that does not fit this context along with its answer."""
    for some, sampling in ((tasks, recipe.sampling), (eval_tasks or (), recipe.eval_sampling)):
        room_tokens = context_tokens - sampling.max_new_tokens
        for task in some:
            shown = as_first_shown(task, tools)
            if room_tokens <= 0 or (shown and tools.chat.length_if_over(shown, room_tokens)):
                return task.place
    return None


def doubts_about_rows(tasks: TaskSet, recipe: Recipe) -> list[Finding]:
    """About columns that look as if steadyrl would act on them, where it would not."""
    env, findings = recipe.env, []
    if '"parameters"' in str(tasks[0].columns.get("tools")).replace("'", '"') and not (
        env and (env.is_native or env.agent)
    ):
        message = f"{tasks[0].place}: the row has the schemas of tools, which the model is not shown."
        findings.append(Finding("row-tools-unused", "warning", message, "Set env.tool_format: native."))
    if env is None or "milestones" not in tasks.first_gaps:
        return findings
    can_report = not (env.agent or str(env.name).partition(":")[0] in LIBRARIES)
    for task in tasks:
        for milestone in (one for one in read_rules(task.columns).milestones if one.pattern is None):
            subject = f"{task.place}: the milestone {milestone.name}"
            if not can_report:
                raise InputError(f"{subject} has no pattern, and this env reports none by name. Give it a pattern.")
            if milestone.unread_keys:
                message = f"{subject} has `{milestone.unread_keys[0]}`, which steadyrl does not evaluate."
                fix = "It scores 0 unless your environment checks it and names it in Observation.milestones."
                return [*findings, Finding("milestone-not-evaluated", "warning", message, fix)]
    return findings


def doubts_about_images(tasks: TaskSet, recipe: Recipe, shows_images: bool) -> list[Finding]:
    """For a vision model."""
    findings = []
    if not shows_images and recipe.env is None:
        columns = [name for name, cell in tasks[0].columns.items() if any(map(looks_like_an_image, listed(cell)))]
        fix = f"Set data.image_column to {columns[0]}." if columns else "If they have, name it in data.image_column."
        message = "No row has an `image` or `images`, so the model sees none."
        findings.append(Finding("no-images", "warning", message, fix))
    most = recipe.model.vision and recipe.model.vision.max_pixels
    if most and most <= LIKELY_AN_EDGE_PIXELS:
        edge = int(most**0.5)
        message = f"model.vision.max_pixels is an area, so {most} shows an image at about {edge} pixels a side."
        findings.append(Finding("few-pixels", "warning", message, f"For {most} a side, set it to {most**2}."))
    return findings
