"""Finds `GRPOConfig(...)` in a Python file or a notebook, by following its statements without running them."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from steadyrl.audit.configs.arguments import Argument
from steadyrl.audit.configs.documents import parse_document
from steadyrl.audit.configs.python_values import MAX_ITEMS, Evaluator, Record, plain
from steadyrl.audit.configs.settings import Config, Origin, Setting, Settings, Unknown
from steadyrl.audit.configs.source import Source, read_text
from steadyrl.core.errors import InputError

CONFIG_CLASS = "GRPOConfig"
MAX_CALL_DEPTH = 8
MAX_STATEMENTS = 100_000
_KEPT_CALLS = ("load_dataset", "from_list", "from_dict", "from_pretrained", "LoraConfig")


def read_python(
    source: Source, path: str, variables: Mapping[str, str], arguments: Sequence[Argument] = ()
) -> list[Config]:
    """`arguments` are those that a launch script passes to it. A config that has an `entry` reads them all itself."""
    text = read_text(source, path)
    if CONFIG_CLASS not in text:
        return []
    code, lines = _notebook_code(text, path) if path.lower().endswith(".ipynb") else (text, {})
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
        module = _Module(Evaluator(path, lines, variables), arguments)
        module.follow(tree)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise InputError(f"{path}:{lines.get(line, line)}: not valid Python: {getattr(error, 'msg', error)}.") from None
    except (RecursionError, MemoryError):
        raise InputError(f"{path} nests too deeply to be read. Simplify it.") from None
    folders = tuple(source.folders_above(path))
    return [_config(record, module.trainers.get(id(record)), folders) for record in module.configs]


def _notebook_code(text: str, path: str) -> tuple[str, dict[int, int]]:
    """The code cells that parse, with the line in the file of each of their lines."""
    document = parse_document(text, path)
    cells = document.value.get("cells") if isinstance(document.value, dict) else None
    code: list[str] = []
    lines: dict[int, int] = {}
    for number, cell in enumerate(cells if isinstance(cells, list) else ()):
        if not (isinstance(cell, dict) and cell.get("cell_type") == "code" and cell.get("source")):
            continue
        written = "".join(map(str, cell["source"])) if isinstance(cell["source"], list) else str(cell["source"])
        python = re.sub(
            r"^([ \t]*)[!%](?:.*\\\n)*.*", lambda m: m[1] + "pass" + "\n" * m[0].count("\n"), written, flags=re.M
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(python)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            if CONFIG_CLASS not in python:
                continue
        key = f"cells.{number}.source"
        for at, line in enumerate(python.split("\n")):
            code.append(line)
            lines[len(code)] = document.lines.get(f"{key}.{at}", document.lines[key])
    return "\n".join(code), lines


class _Module:
    def __init__(self, evaluator: Evaluator, arguments: Sequence[Argument]) -> None:
        self._evaluator, evaluator.on_call = evaluator, self._on_call
        self._given = {one.key: Setting(one.value, one.origin) for one in arguments}
        self._options = Record("arguments")
        self._classes: dict[str, Record] = {CONFIG_CLASS: Record(CONFIG_CLASS)}
        self._functions: dict[str, ast.FunctionDef] = {}
        self._followed: set[str] = set()
        self._depth = self._statements = 0
        self._returned: list[Setting] = []
        self._guarded = False  # within a function or under `if __name__`, so that importing the file starts nothing
        self._parser: Record | None = None
        self.configs: list[Record] = []
        self.trainers: dict[int, Record] = {}  # by the id of their config

    def follow(self, tree: ast.Module) -> None:
        self._block(tree.body)
        mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        # Those that nothing mentions go first, since they may call the others with real arguments.
        for name, function in sorted(self._functions.items(), key=lambda item: item[0] in mentioned):
            if name not in self._followed:
                self._call_function(function, Record(name))
        if self._parser and not self.configs:  # the script takes its settings from its command line
            self.configs.append(self._parser)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statements += 1
            if self._statements > MAX_STATEMENTS:
                raise RecursionError
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        evaluator = self._evaluator
        match node:
            case ast.Assign(targets=targets, value=value):
                setting = evaluator.setting(value)
                for target in targets:
                    self._assign(target, setting)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, evaluator.setting(value))
            case ast.AugAssign(target=target, op=sign, value=value):
                self._assign(target, evaluator.setting(ast.copy_location(ast.BinOp(target, sign, value), node)))
            case ast.Expr(value=value):
                evaluator.setting(value)
            case ast.Return(value=ast.expr() as value):
                self._returned.append(evaluator.setting(value))
            case ast.ImportFrom(module=module, names=aliases):
                for alias in aliases:
                    if alias.name == CONFIG_CLASS:
                        self._classes[alias.asname or alias.name] = self._classes[CONFIG_CLASS]
                    reference = Record("import", {"name": Setting(f"{module}:{alias.name}", evaluator.origin(node))})
                    evaluator.names[alias.asname or alias.name] = Setting(reference, evaluator.origin(node))
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                reference = Record("function", {"name": Setting(name, evaluator.origin(node))})
                evaluator.names[name] = Setting(reference, evaluator.origin(node))
                self._functions[name] = node  # type: ignore[assignment]
            case ast.ClassDef():
                self._class(node)
            case ast.If(test=test, body=body, orelse=otherwise):
                if isinstance(test, ast.Compare) and ast.unparse(test.left) == "__name__":
                    outer, self._guarded = self._guarded, True
                    self._block(body)
                    self._guarded = outer
                elif isinstance(holds := evaluator.value(test), Unknown):
                    self._uncertain([*body, *otherwise], node)
                else:
                    self._block(body if holds else otherwise)
            case ast.For(target=target, iter=items, body=body):
                listed = evaluator.setting(items)
                if isinstance(listed.value, list) and len(listed.value) <= 64:
                    for item in listed.value:
                        self._assign(target, Setting(item, listed.origin))
                        self._block(body)
                else:
                    self._assign(target, Setting(Unknown(f"it is set by the loop at {listed.origin}"), listed.origin))
                    self._uncertain(body, node)
            case ast.While(body=body):
                self._uncertain(body, node)
            case ast.Match(cases=cases):
                self._uncertain([statement for case in cases for statement in case.body], node)
            case ast.With(body=body) | ast.Try(body=body):
                self._block(body)

    def _uncertain(self, statements: Sequence[ast.stmt], node: ast.stmt) -> None:
        """Afterwards, whatever they may have changed is unknown."""
        names, origin = self._evaluator.names, self._evaluator.origin(node)
        records = [one.value.fields for one in names.values() if isinstance(one.value, Record)]
        before = [(fields, dict(fields)) for fields in (names, *records)]
        self._block(statements)
        for fields, old in before:
            for name in [name for name, setting in fields.items() if old.get(name) is not setting]:
                if not (isinstance(fields[name].value, Record) and name not in old):
                    why = f"it depends on the condition at {origin}"
                    fields[name] = Setting(Unknown(why, may_be_absent=True), fields[name].origin)

    def _assign(self, target: ast.expr, setting: Setting) -> None:
        match target:
            case ast.Name(id=name):
                self._evaluator.names[name] = setting
            case (
                ast.Attribute(value=holder, attr=key) | ast.Subscript(value=holder, slice=ast.Constant(value=str(key)))
            ):
                if isinstance(record := self._evaluator.value(holder), Record):
                    record.fields[key] = setting
            case ast.Subscript(value=holder) if isinstance(record := self._evaluator.value(holder), Record):
                record.unread = Unknown(f"the key at {self._evaluator.origin(target)} is not known", may_be_absent=True)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                fits = isinstance(setting.value, list) and len(setting.value) == len(targets)
                unknown = Unknown(f"it comes from code at {setting.origin}")
                for at, one in enumerate(targets):
                    self._assign(one, Setting(setting.value[at] if fits else unknown, setting.origin))

    def _class(self, node: ast.ClassDef) -> None:
        """Its attributes are the defaults of its instances, as in a dataclass."""
        bases = (self._classes.get(ast.unparse(base).rpartition(".")[2]) for base in node.bases)
        base = next(filter(None, bases), Record("class"))
        record = self._classes[node.name] = Record(base.kind, dict(base.fields))
        for statement in node.body:
            match statement:
                case ast.AnnAssign(ast.Name(id=name), _, ast.expr() as value) | ast.Assign([ast.Name(id=name)], value):
                    record.fields[name] = self._evaluator.setting(value)
                case ast.FunctionDef(name=name):
                    self._functions[f"{node.name}.{name}"] = statement
        self._evaluator.names[node.name] = Setting(Record("class", record.fields), self._evaluator.origin(node))

    def _on_call(self, dotted: str, node: ast.Call, call: Record) -> Any:
        name, first = dotted.rpartition(".")[2], call.fields.get("0")
        if name in self._classes:
            defaults = self._classes[name]
            made = Record(defaults.kind, defaults.fields | call.fields, call.unread, call.origin)
            self.configs += [made] * (made.kind == CONFIG_CLASS)
            return made
        if dotted in self._functions:
            return self._call_function(self._functions[dotted], call)
        if name.endswith("GRPOTrainer"):
            call.fields["guarded"] = Setting(self._guarded, call.origin)
            if config := call.fields.get("args") or call.fields.get("2"):
                self.trainers[id(config.value)] = call
        elif name in ("TrlParser", "HfArgumentParser"):
            self._parser = Record("parsed", origin=call.origin)
        elif name == "add_argument":
            self._option(call)
        elif name in ("parse_args", "parse_known_args"):
            return self._options if name == "parse_args" else [self._options, []]
        elif name == "field":
            return call.fields["default"].value if "default" in call.fields else None
        elif isinstance(node.func, ast.Attribute) and isinstance(
            holder := self._evaluator.value(node.func.value), Record
        ):
            return _method(holder, name, call, first)
        return call if name in _KEPT_CALLS else None

    def _option(self, call: Record) -> None:
        flags = [one.value for at, one in call.fields.items() if at.isdecimal() and isinstance(one.value, str)]
        name = max(flags, key=len, default="").lstrip("-").replace("-", "_")
        action = getattr(call.fields.get("action"), "value", None)
        needed = getattr(call.fields.get("required"), "value", False) or not any(flag[:1] == "-" for flag in flags)
        unset: Any = Unknown(f"it is the script's argument {name}") if needed else None
        unset = {"store_true": False, "store_false": True}.get(action, unset) if isinstance(action, str) else unset
        value = self._given.get(name) or call.fields.get("default") or Setting(unset, call.origin)
        self._options.fields[str(getattr(call.fields.get("dest"), "value", name))] = value

    def _call_function(self, function: ast.FunctionDef, call: Record) -> Any:
        evaluator, parameters = self._evaluator, function.args
        self._followed.add(function.name)
        if self._depth >= MAX_CALL_DEPTH:
            return None
        positional = [*parameters.posonlyargs, *parameters.args]
        defaults = dict(zip(positional[::-1], parameters.defaults[::-1], strict=False))
        defaults |= {p: d for p, d in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if d}
        names, given = dict(evaluator.names), dict(call.fields)
        for at, parameter in enumerate([*positional, *parameters.kwonlyargs]):
            value = given.pop(parameter.arg, None) or given.pop(str(at), None)
            if value is None and parameter in defaults and not call.unread:
                value = evaluator.setting(defaults[parameter])
            why = f"it is the parameter {parameter.arg} of {function.name}"
            names[parameter.arg] = value or Setting(Unknown(why), evaluator.origin(function))
        if parameters.kwarg:
            names[parameters.kwarg.arg] = Setting(Record("dict", given, call.unread), call.origin)

        outer = evaluator.names, self._returned, self._guarded
        evaluator.names, self._returned, self._depth = names, [], self._depth + 1
        self._guarded = self._guarded or call.origin.kind == "default"  # nothing in the file calls it
        self._block(function.body)
        returned, self._depth = self._returned, self._depth - 1
        evaluator.names, self._returned, self._guarded = outer
        return returned[0].value if len(returned) == 1 else None


def _method(holder: Record, name: str, call: Record, first: Setting | None) -> Any:
    if holder.kind == "import":
        return call if name in _KEPT_CALLS else None
    if holder.kind != "dict":
        return None
    if name == "get" and first and isinstance(first.value, str) and not holder.unread:
        return getattr(holder.fields.get(first.value) or call.fields.get("1"), "value", None)
    if name == "update" and (first is None or isinstance(first.value, Record)):
        holder.fields |= (first.value.fields if first else {}) | {k: v for k, v in call.fields.items() if k != "0"}
        holder.unread = holder.unread or call.unread or (first.value.unread if first else None)
    elif name in ("update", "pop", "setdefault", "clear"):
        holder.unread = Unknown(f"the dict is changed at {call.origin}", may_be_absent=True)
    return None


def _config(record: Record, trainer: Record | None, folders: tuple[str, ...]) -> Config:
    settings = Settings()
    for name, setting in record.fields.items():
        settings.put("output_dir" if name == "0" else name, plain(setting.value), setting.origin)
    given = trainer.fields if trainer else {}
    for key, setting in _trainer_settings(given).items():
        settings.put(key, setting.value, setting.origin)
    entry = record.origin.file if record.kind == "parsed" else None
    rows = _rows(given["train_dataset"].value) if "train_dataset" in given else None
    return Config("trl", settings, record.origin, entry, unread=record.unread, rows=rows, folders=folders)


def _trainer_settings(given: Mapping[str, Setting]) -> dict[str, Setting]:
    """What the trainer is handed, under the names that TRL's own scripts use for it."""
    found: dict[str, Setting] = {}
    if model := given.get("model") or given.get("0"):
        loaded = isinstance(model.value, Record) and model.value.fields.get("0")
        found["model_name_or_path"] = loaded or Setting(plain(model.value), model.origin)
    if (data := given.get("train_dataset")) and getattr(data.value, "kind", None) == "load_dataset":
        names = {
            "0": "dataset_name",
            "1": "dataset_config",
            "split": "dataset_train_split",
            "data_files": "dataset_name",
        }
        found |= {name: data.value.fields[key] for key, name in names.items() if key in data.value.fields}
    if (lora := given.get("peft_config")) and getattr(lora.value, "kind", None) == "LoraConfig":
        names = {"r": "lora_r", "lora_alpha": "lora_alpha", "target_modules": "lora_target_modules"}
        found |= {"use_peft": Setting(True, lora.origin), "lora_r": Setting(8, Origin("default"))}
        found |= {"lora_alpha": found["lora_r"]} | {
            new: lora.value.fields[k] for k, new in names.items() if k in lora.value.fields
        }
    if rewards := given.get("reward_funcs") or given.get("1"):
        functions = rewards.value if isinstance(rewards.value, list) else [rewards.value]
        found["reward_funcs"] = Setting([_reference(one, given["guarded"].value) for one in functions], rewards.origin)
    return {key: Setting(plain(setting.value), setting.origin) for key, setting in found.items()}


def _reference(function: Any, guarded: bool) -> Any:
    if not (isinstance(function, Record) and function.kind in ("import", "function")):
        return plain(function)
    name = function.fields["name"]
    if function.kind == "import":
        return name.value
    if guarded and str(name.origin.file).endswith(".py"):
        return f"{name.origin.file}:{name.value}"
    return Unknown(f"importing {name.origin.file} for {name.value} would start its training")


def _rows(dataset: Any) -> tuple[Any, ...] | None:
    """The prompts of a dataset that the file spells out."""
    given = dataset.fields["0"].value if isinstance(dataset, Record) and "0" in dataset.fields else None
    if getattr(dataset, "kind", None) == "from_dict" and isinstance(given, Record) and "prompt" in given.fields:
        given = given.fields["prompt"].value
    elif getattr(dataset, "kind", None) != "from_list":
        return None
    return tuple(given) if isinstance(given, list) and len(given) <= MAX_ITEMS else None
