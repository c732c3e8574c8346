"""The releases of TRL that the bridge has been tested with."""

import importlib.metadata

from steadyrl.core.errors import InputError

SUPPORTED_TRL = "1.20"  # the bridge overrides private methods, which any other release may change


def require_trl() -> None:
    install = f"Run `pip install 'trl=={SUPPORTED_TRL}.*'`, or train without TRL."
    try:
        version = importlib.metadata.version("trl")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"TRL is not installed. {install}") from None
    if version.split(".")[:2] != SUPPORTED_TRL.split("."):
        raise InputError(f"TRL {version} is not supported; only {SUPPORTED_TRL} is. {install}")
