"""Reads any file that may hold GRPO configs, and tells which framework each is for."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace

from steadyrl.audit.configs import documents
from steadyrl.audit.configs.arguments import Argument, apply, parse_arguments
from steadyrl.audit.configs.composition import STOCK_BASES, Composer
from steadyrl.audit.configs.settings import Config, Origin, Settings
from steadyrl.audit.configs.shell.text import known
from steadyrl.audit.configs.source import Source, read_text

FRAMEWORKS = ("steadyrl", "trl", "verl", "easyr1", "nemo-rl")
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub")
PYTHON_SUFFIXES = (".py", ".ipynb")
SUFFIXES = (*documents.SUFFIXES, *SCRIPT_SUFFIXES, *PYTHON_SUFFIXES)

# Keys that only one framework has.
_SIGNS = {
    "nemo-rl": ("grpo", "distillation.num_prompts_per_step"),
    "verl": ("actor_rollout_ref", "data.train_batch_size"),
    "easyr1": ("worker.actor", "worker.rollout", "data.rollout_batch_size"),
    "trl": (
        "num_generations",
        "max_completion_length",
        "reward_funcs",
        "generation_batch_size",
        "steps_per_generation",
    ),
    "steadyrl": ("rewards", "batch", "data.train", "env.tools", "env.name", "teacher.name", "warm_start.data"),
}
_WEAK_TRL_SIGNS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "epsilon",
    "epsilon_high",
    "num_iterations",
)


def read_configs(
    source: Source,
    path: str,
    framework: str | None = None,
    variables: Mapping[str, str] | None = None,
    only_certain: bool = False,
) -> list[Config]:
    """Empty if the file holds none. With `only_certain`, a flat file needs a key that only GRPO has."""
    name, variables = path.lower(), variables or {}
    if name.endswith(PYTHON_SUFFIXES):
        from steadyrl.audit.configs.python import read_python

        configs = read_python(source, path, variables)
    elif is_script(source, path):
        from steadyrl.audit.configs.launches import read_script

        configs = read_script(source, path, variables)
    else:
        config = read_document(source, path, framework, only_certain)
        return [replace(config, variables=variables)] if config.framework else []
    return [config for config in configs if config.framework == framework] or [
        replace(config, framework=framework or config.framework) for config in configs
    ]


def is_script(source: Source, path: str) -> bool:
    name = path.lower()
    return name.endswith(SCRIPT_SUFFIXES) or (not name.endswith(SUFFIXES) and read_text(source, path).startswith("#!"))


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    settings = config.settings.copy()
    for argument in parse_arguments([known(override, Origin("override")) for override in overrides]):
        if isinstance(argument, Argument):
            apply(settings, argument)
    return replace(config, settings=settings, overrides=tuple(overrides), before_overrides=config.settings)


def read_document(
    source: Source, path: str, framework: str | None, only_certain: bool = False, needs_parents: bool = True
) -> Config:
    """Its framework is empty if none is recognised."""
    composer = Composer(source, needs_parents)
    settings = composer.flat(path)
    parents = getattr(settings.get("defaults"), "value", None) or []
    names = [str(parent) for parent in (parents if isinstance(parents, list) else [parents])]
    by_path = (
        bool(names) and all(name.endswith(documents.SUFFIXES) for name in names) and "actor_rollout_ref" not in settings
    )
    if framework == "nemo-rl" or (framework is None and by_path):
        settings = composer.inherited(path)
    elif names and framework in (None, "verl"):
        settings = composer.hydra(path, [posixpath.dirname(path)], {})
        framework = framework or ("verl" if set(names) & STOCK_BASES.keys() else None)
    return Config(
        framework or _detect(settings, only_certain) or "",
        settings,
        Origin("file", path),
        unread=composer.unread,
        repeats=composer.repeats,
        folders=tuple(source.folders_above(path)),
        missing_base=composer.missing,
    )


def _detect(settings: Settings, only_certain: bool) -> str | None:
    for framework, signs in _SIGNS.items():
        if any(key in settings for key in signs) and (
            framework != "steadyrl" or "model" in settings or not only_certain
        ):
            return framework
    if "model" in settings and "data" in settings and not only_certain:
        return "steadyrl"
    return "trl" if not only_certain and any(key in settings for key in _WEAK_TRL_SIGNS) else None
