"""What every backend is built from. This module loads no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadyrl.core.findings import Notify
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe

if TYPE_CHECKING:
    from steadyrl.inference.grammar import Grammar
    from steadyrl.inference.vllm.engine import VllmEngine
    from steadyrl.inference.vllm.scoring import ScoringServer
    from steadyrl.model.chat import Chat
    from steadyrl.model.info import ModelInfo


@dataclass(frozen=True)
class BackendConfig:
    recipe: Recipe
    plan: Plan
    info: "ModelInfo"
    chat: "Chat"
    grammar: "Grammar | None"
    vllm: "VllmEngine | None"
    notify: Notify
    teacher_info: "ModelInfo | None"  # of one that steadyrl loads
    teacher_server: "ScoringServer | None"
