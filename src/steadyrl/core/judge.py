"""The `args` of the built-in reward `judge`."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue

from steadyrl.core.fields import ONE_OR_MANY, Count, Section, Text, spelled
from steadyrl.core.vllm import checked_url

JUDGE = "judge"
DEFAULT_KEY_VARIABLE = "JUDGE_API_KEY"


def _base_url(text: str) -> str:
    """As OpenAI's client takes it."""
    url = checked_url(text, "http://127.0.0.1:8000/v1", DEFAULT_KEY_VARIABLE).removesuffix("/chat/completions")
    return url if urlsplit(url).path else f"{url}/v1"


def _variable_name(text: str) -> str:
    if not (text.isidentifier() and text.isupper()):
        raise ValueError("takes the name of a variable, such as OPENAI_API_KEY, and never the key itself")
    return text


class JudgeArgs(Section):
    url: Annotated[Text, AfterValidator(_base_url)]
    model: Text
    rubric: Text
    mode: Annotated[Literal["score", "rank"], spelled()] = "score"
    columns: Annotated[tuple[Text, ...] | None, ONE_OR_MANY] = None
    concurrency: Annotated[Count, Field(le=1024)] = 8
    key_variable: Annotated[str, AfterValidator(_variable_name)] = DEFAULT_KEY_VARIABLE
    request: dict[str, JsonValue] = Field(default_factory=dict)
