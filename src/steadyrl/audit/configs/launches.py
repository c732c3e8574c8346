"""Recognises the commands that start a training run, and puts each one's config together as its framework would."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from steadyrl.audit.configs.arguments import Argument, apply, parse_arguments
from steadyrl.audit.configs.composition import STOCK_BASES, STRATEGY, Composer, stock_base
from steadyrl.audit.configs.python import read_python
from steadyrl.audit.configs.settings import Config, Origin, Setting, Settings, Unknown
from steadyrl.audit.configs.shell.script import Command, Script
from steadyrl.audit.configs.source import Source, joined, locate, read_text
from steadyrl.core.errors import InputError

MAX_LAUNCHES = 200
NEMO_DEFAULT_CONFIGS = {"run_grpo.py": "grpo_math_1B.yaml", "run_grpo_math.py": "grpo_math_1B.yaml"}
_NOT_LAUNCHES = ("echo", "printf", "cp", "mv", "cat", "ls", "rm", "grep", "sed", "chmod", "pkill", "pgrep", "git")
_PROGRAM = re.compile(r"(verl|recipe|trl|open_r1)(\.\w+)+|\S+\.py")


def read_script(source: Source, path: str, variables: Mapping[str, str]) -> list[Config]:
    return launches(source, path, Script(source, path, variables).follow(read_text(source, path)), variables)


def launches(source: Source, path: str, commands: Sequence[Command], variables: Mapping[str, str]) -> list[Config]:
    configs: list[Config] = []
    for command, following in zip_longest(commands, commands[1:]):
        stray = following and following.words and re.match(r"\+*\w+(\.\w+)+=|--\w", following.words[0].text)
        found = _Launch(source, command, variables).configs()
        configs += [replace(config, cut_short=following.origin if stray else None) for config in found]
        if len(configs) > MAX_LAUNCHES:
            raise InputError(f"{path} starts over {MAX_LAUNCHES} runs. Give a script with fewer.")
    return configs


class _Launch:
    def __init__(self, source: Source, command: Command, variables: Mapping[str, str]) -> None:
        self._source, self._command, self._composer = source, command, Composer(source)
        texts = [word.text for word in command.words]
        at = next((at for at in range(len(texts)) if _starts_at(texts, at)), len(texts))
        self._entry = texts[at] if at < len(texts) and texts[0] not in _NOT_LAUNCHES else ""
        self._launcher = command.words[:at]
        parsed = list(parse_arguments(command.words[at + 1 :])) if self._entry else []
        self._arguments = [one for one in parsed if isinstance(one, Argument)]
        self._unread = next((one for one in parsed if isinstance(one, Unknown)), None)
        self._positional = command.words[at + 1 : at + 2]
        above = source.folders_above(str(command.origin.file)) if self._entry else []
        self._folders = tuple(dict.fromkeys(joined(folder, command.folder) for folder in (*above, ".")))
        known = (
            {name: value[0].text for name, value in command.variables.items() if value and not value[0].unknown}
            if self._entry
            else {}
        )
        self._variables = known | dict(variables)

    def configs(self) -> list[Config]:
        entry, name = self._entry, posixpath.basename(self._entry)
        keys = {argument.key for argument in self._arguments}
        if entry == "verl.trainer.main" or (entry and any(key.startswith("worker.actor.") for key in keys)):
            base = self._file(self._take("config"))
            return [self._config("easyr1", self._composer.flat(base) if base else Settings())]
        if re.search(r"main_(ppo|dapo)", name) or any(key.startswith("actor_rollout_ref.") for key in keys):
            return [] if re.search(r"main_(generation|eval)", name) else [self._config("verl", self._hydra_base())]
        if entry == "train":
            named = (Argument("recipe", word.unknown or word.text, word.origin_at()) for word in self._positional)
            base = self._file(next(named, None))
            return [self._config("steadyrl", self._composer.flat(base) if base else Settings())]
        nemo_script = re.fullmatch(r"run_(vlm_)?grpo\w*\.py", name) and not any(
            one.is_flag and one.key != "config" for one in self._arguments
        )
        if nemo_script or any(key.startswith("grpo.") for key in keys):
            return self._nemo(name)
        return self._trl() if entry else []

    def _take(self, *keys: str) -> Argument | None:
        taken = [argument for argument in self._arguments if argument.key in keys]
        self._arguments = [argument for argument in self._arguments if argument.key not in keys]
        return taken[-1] if taken else None

    def _file(self, argument: Argument | None, folders: Sequence[str] = ()) -> str | None:
        """Without its base file, all that the command does not set is unknown."""
        if argument is None:
            return None
        if isinstance(value := argument.value, Unknown):
            self._unread = Unknown(f"the config file's name is unknown: {value.why}", value.variable, True)
        elif path := locate(self._source, str(value), folders or self._folders):
            return path
        else:
            self._composer.note_missing(str(value), argument.origin)
        return None

    def _config(self, framework: str, settings: Settings) -> Config:
        for argument in self._arguments:
            if argument.is_flag == (framework == "trl"):
                apply(settings, argument)
        return Config(
            framework=framework,
            settings=settings,
            origin=self._command.origin,
            entry=self._entry,
            devices=self._processes() if framework == "trl" else None,
            unread=self._unread or self._composer.unread,
            repeats=self._composer.repeats,
            variables=self._variables,
            folders=self._folders,
            bases=self._composer.files,
            missing_base=self._composer.missing,
        )

    def _hydra_base(self) -> Settings:
        folder, name = self._take("config_path", "config_dir", "cp", "cd"), self._take("config_name", "cn")
        engine = self._take("model_engine")
        stem = str(name.value).removesuffix(".yaml") if name else "ppo_trainer"
        module_folder = posixpath.dirname(self._entry if "/" in self._entry else self._entry.replace(".", "/"))
        if name is None and "main_ppo" not in self._entry:  # the program's own base, such as dapo_trainer.yaml
            stem = self._own_base() or stem
        settings = (
            stock_base(stem, name.origin if name else self._command.origin) if stem in STOCK_BASES else Settings()
        )
        if stem not in STOCK_BASES:
            given = folder.value if folder else "config"
            unknown = next((one for one in (given, name and name.value) if isinstance(one, Unknown)), None)
            folders = [joined(above, within) for above in self._folders for within in (module_folder, ".")]
            if path := self._file(Argument("", unknown or f"{given}/{stem}.yaml", self._command.origin), folders):
                choices = {one.key: str(one.value) for one in (*self._arguments, *filter(None, [engine]))}
                settings = self._composer.hydra(path, [posixpath.dirname(path)], choices)
        if engine and engine.value != "dp":
            settings.put(STRATEGY, engine.value, engine.origin)
        return settings

    def _own_base(self) -> str | None:
        program = self._entry if self._entry.endswith(".py") else self._entry.replace(".", "/") + ".py"
        path = locate(self._source, program, self._folders)
        named = path and re.search(r"config_name=[\"'](\w+)", read_text(self._source, path))
        return named[1] if named else None

    def _nemo(self, name: str) -> list[Config]:
        default = (
            f"examples/configs/{NEMO_DEFAULT_CONFIGS.get(name, name.removeprefix('run_').replace('.py', '.yaml'))}"
        )
        given = self._take("config") or Argument("config", default, self._command.origin)
        base = self._file(given)
        settings = self._composer.inherited(base) if base else Settings()
        if base and "grpo" not in settings:  # a TRL script by the same name
            self._arguments.insert(0, replace(given, is_flag=True))
            return self._trl()
        return [self._config("nemo-rl", settings)]

    def _trl(self) -> list[Config]:
        script = locate(self._source, self._entry, self._folders) if self._entry.endswith(".py") else None
        written = read_python(self._source, script, self._variables, self._arguments) if script else []
        if written and not written[0].entry:  # its settings are in the code
            return [replace(config, devices=self._processes()) for config in written]
        keys = {argument.key for argument in self._arguments}
        if not (written or "grpo" in posixpath.basename(self._entry).lower() or "num_generations" in keys):
            return []
        base = self._file(self._take("config"))
        return [self._config("trl", self._composer.flat(base) if base else Settings())]

    def _processes(self) -> Setting | None:
        launcher = {posixpath.basename(word.text) for word in self._launcher}
        flags = {
            one.key: one for one in (*parse_arguments(self._launcher), *self._arguments) if isinstance(one, Argument)
        }

        def first(key: str) -> Setting | None:
            if (flag := flags.get(key)) is None:
                return None
            return Setting(flag.value[0] if isinstance(flag.value, list) else flag.value, flag.origin)

        if count := first("num_processes") or first("num_gpus"):
            return count
        if per_node := first("nproc_per_node"):
            nodes = first("nnodes") or Setting(1, per_node.origin)
            if isinstance(per_node.value, int) and isinstance(nodes.value, int):
                return Setting(per_node.value * nodes.value, per_node.origin)
            return next((one for one in (per_node, nodes) if isinstance(one.value, Unknown)), None)
        if named := first("config_file") or first("accelerate_config"):
            path = locate(self._source, str(named.value), self._folders)
            return self._composer.flat(path).get("num_processes") if path else None
        alone = launcher.isdisjoint(("accelerate", "torchrun", "deepspeed", "srun", "trl", "torch.distributed.run"))
        return Setting(1, Origin("default")) if alone else None


def _starts_at(texts: Sequence[str], at: int) -> bool:
    before = posixpath.basename(texts[at - 1]) if at else ""
    subcommand = (before, texts[at]) in (("trl", "grpo"), ("steadyrl", "train"))
    return subcommand or (before != "--config_file" and bool(_PROGRAM.fullmatch(texts[at])) and "=" not in texts[at])
