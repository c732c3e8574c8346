"""The recipe's `vllm` section."""

import shlex
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from steadyrl.core.fields import ONE_OR_MANY, Seconds, Section, Text, Whole


def checked_url(text: str, example: str, key_variable: str) -> str:
    """Without a slash at its end."""
    url = urlsplit(text.strip())
    if "@" in url.netloc or url.query:
        raise ValueError(f"may hold a secret, and the recipe is saved with the run. Put the key in {key_variable}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or " " in url.netloc:
        raise ValueError(f"should be a URL such as {example}")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"


def server_url(text: str) -> str:
    """Without the /v1 that OpenAI clients want, since most of the routes used here lie above it."""
    text = text if "://" in text else f"http://{text.strip()}"
    return checked_url(text, "http://127.0.0.1:8000", "VLLM_API_KEY").removesuffix("/v1")


def _words(given: object) -> object:
    words = shlex.split(given) if isinstance(given, str) else given
    return list(map(str, words)) if isinstance(words, list | tuple) else words


class Vllm(Section):
    servers: Annotated[tuple[Annotated[Text, AfterValidator(server_url)], ...], ONE_OR_MANY] = ()
    launch: bool | Text = False
    devices: Annotated[tuple[Whole, ...], BeforeValidator(lambda one: [one] if isinstance(one, int) else one)] = ()
    args: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    sample_ahead: bool = False
    weights_folder: Text | None = None
    timeout_seconds: Seconds = 1800
    retries: Annotated[Whole, Field(le=100)] = 5

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.launch) == bool(self.servers):
            raise ValueError("give either servers, for ones that are running, or `launch: true`")
        if not self.launch and (self.devices or self.args):
            raise ValueError("devices and args are for a server that steadyrl starts. Set launch, or remove them")
        flags = {word.partition("=")[0].replace("_", "-") for word in self.args}
        flag = min(flags & {"--host", "--port", "--api-key", "--hf-token"}, default=None)
        if flag:
            raise ValueError(f"args has {flag}, but steadyrl picks the address, and secrets go in variables. Remove it")
        return self
