"""The recipe's `vllm` section."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from steadyrl.core.fields import ONE_OR_MANY, Seconds, Section, Text, Whole


def _server_url(text: str) -> str:
    """Without the /v1 that OpenAI clients want, since most of the routes used here lie above it."""
    url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
    if "@" in url.netloc or url.query:
        raise ValueError("may hold a secret, and the recipe is saved with the run. Put the key in VLLM_API_KEY")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or " " in url.netloc:
        raise ValueError("should be a URL such as http://127.0.0.1:8000")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


class Vllm(Section):
    servers: Annotated[tuple[Annotated[Text, AfterValidator(_server_url)], ...], ONE_OR_MANY, Field(min_length=1)]
    sample_ahead: bool = False
    weights_folder: Text | None = None
    timeout_seconds: Seconds = 1800
    retries: Annotated[Whole, Field(le=100)] = 5
