"""Checks, before any weights load, that a teacher can score the ids that the policy samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Model, Recipe
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.run_folder import RunFolder
from steadyrl.core.text import excerpt
from steadyrl.model.image_reader import ImageReader
from steadyrl.model.info import ModelInfo, read_model_info
from steadyrl.tasks.images import to_image_ref

SAME_VOCABULARY = "It scores the policy's own token ids, so both need one vocabulary. Choose one of the same family."
_TRIED_IMAGE_SIZES = ((64, 96), (720, 1280))


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """The code that loads a model names the keys of the recipe's `model` section."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for key in ("name", "adapter", "revision", "quantization"):
            message = message.replace(f"model.{key}", f"teacher.{key}")
        raise InputError(message) from None


def teacher_spec(recipe: Recipe, shows_images: bool) -> Model:
    """A run folder stands for its final model."""
    spec = recipe.teacher_model
    assert spec is not None
    run = RunFolder(Path(spec.name))
    changes: dict[str, Any] = {"vision": spec.vision if shows_images else None}
    if run.path.is_absolute() and run.holds_a_run:
        changes["name"] = str(run.final)
        if (run.final / "adapter_config.json").is_file():
            base = load_recipe(run.path / "recipe.yaml").model.model_dump(include={"name", "revision", "quantization"})
            changes |= base | {"adapter": str(run.final), "export": "adapter"}
    return spec.model_copy(update=changes)


def read_teacher_info(recipe: Recipe, policy: ModelInfo, shows_images: bool) -> ModelInfo:
    """Tokens that only the teacher has are banned, so that both spread their probability over the same ones."""
    spec = teacher_spec(recipe, shows_images)
    with about_the_teacher():
        teacher = read_model_info(spec, shows_images)
    ours, theirs = policy.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    sampled = {id_: token for token, id_ in ours.items() if id_ not in policy.banned_ids}
    rows = max([teacher.config.get_text_config().vocab_size, *(id_ + 1 for id_ in teacher.new_tokens.values())])
    policy_rows = max([policy.config.get_text_config().vocab_size, *(id_ + 1 for id_ in policy.new_tokens.values())])
    differing = [
        id_ for id_, token in sampled.items() if id_ < policy_rows and (theirs.get(token) != id_ or id_ >= rows)
    ]
    if differing:
        id_ = min(differing)
        token = teacher.tokenizer.convert_ids_to_tokens(id_) if id_ in theirs.values() and id_ < rows else None
        raise InputError(
            f"The teacher {spec.name} has another vocabulary: id {id_} is {excerpt(sampled[id_])} to the policy, and "
            f"{excerpt(token) if token else 'unknown'} to it. {SAME_VOCABULARY}"
        )
    if shows_images and policy.images and not (teacher.images and _see_alike(policy.images, teacher.images)):
        raise InputError(
            f"The teacher {spec.name} does not turn an image into the same tokens as the policy. "
            "Choose a vision model of the same family."
        )
    return replace(teacher, banned_ids=frozenset(range(rows)) - sampled.keys())


def _see_alike(first: ImageReader, second: ImageReader) -> bool:
    images = (to_image_ref(np.zeros((*size, 3), np.uint8)) for size in _TRIED_IMAGE_SIZES)
    return all(first.footprint(image).text == second.footprint(image).text for image in images)
