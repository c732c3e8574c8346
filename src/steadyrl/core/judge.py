"""The `args` of the built-in reward `judge`."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue

from steadyrl.core.fields import ONE_OR_MANY, Count, Section, Text, spelled

JUDGE = "judge"
DEFAULT_KEY_VARIABLE = "JUDGE_API_KEY"


def _base_url(text: str) -> str:
    """As OpenAI's client takes it."""
    url = urlsplit(text.strip())
    if "@" in url.netloc or url.query:
        raise ValueError("may hold a secret, and the recipe is saved with the run. Put the key in a variable")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or " " in url.netloc:
        raise ValueError("should be a URL such as http://127.0.0.1:8000/v1")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/chat/completions') or '/v1'}"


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
