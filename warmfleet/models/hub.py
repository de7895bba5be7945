"""Downloads from the model hub into its shared cache, and turns its errors into sentences."""

import contextlib
import fnmatch
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from warmfleet.core.errors import ModelError
from warmfleet.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ADDED_TOKEN_FILES,
    SETTINGS,
    TOKENIZER,
    VOCABULARIES,
    WEIGHTS_INDEX,
)

_log = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 3.0
_SMALL_FILES = [*SETTINGS, *itertools.chain(*VOCABULARIES), WEIGHTS_INDEX]


def fetch_description(model: str, revision: str | None, cache_dir: Path | None = None) -> Path:
    """The snapshot folder, named after its commit, with every file that we read but the weights.

    It is made in `cache_dir`, or without one in the hub's own cache.
    """
    with _hub_call(model, revision, cache_dir=cache_dir):
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import (
            are_progress_bars_disabled,
            disable_progress_bars,
            enable_progress_bars,
        )

        config = hub.try_to_load_from_cache(model, "config.json", cache_dir, revision)
        cached = Path(config).parent if isinstance(config, str) else None
        if cached and (missing := _missing_files(model, cached)):
            _log.info("The cached copy of %s lacks %s.", model, ", ".join(missing))
            cached = None
        try:
            if not (cached and re.fullmatch(r"[0-9a-f]{40}", revision or "")):
                # A download waits without limit for a hub that says nothing.
                timeout_s = _PROBE_TIMEOUT_S * (1 if cached else 10)
                hub.model_info(model, revision=revision, timeout=timeout_s)
            with contextlib.ExitStack() as stack:
                if not are_progress_bars_disabled():
                    disable_progress_bars()
                    stack.callback(enable_progress_bars)
                folder = hub.snapshot_download(
                    model, revision=revision, cache_dir=cache_dir, allow_patterns=_SMALL_FILES
                )
        except Exception as error:
            if cached is None:
                raise
            _log.info("Using the cached copy of %s (%s).", model, type(error).__name__)
            return cached
    # When the hub fails in mid-call, the library returns whatever the cache has.
    if missing := _missing_files(model, Path(folder)):
        raise ModelError(f"Model {model} lacks {missing[0]} in the hub cache, and the hub failed.")
    return Path(folder)


def cache_dir_of(snapshot: Path) -> Path:
    """The cache that holds a snapshot, whose path is `CACHE/models--NAME/snapshots/COMMIT`."""
    return snapshot.parents[2]


def listed_files(model: str, commit: str, cache_dir: Path | None = None) -> list[str]:
    """What the commit holds, if a download left its listing in the cache. Sends no request."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        tree = get_cached_repo_tree(model, revision=commit, cache_dir=cache_dir)
    except errors.CachedRepoTreeNotFoundError:
        return []
    return [file.path for file in tree]


def _missing_files(model: str, snapshot: Path) -> list[str]:
    """Those that the model may well have, and without which it would run, but differently."""
    from huggingface_hub import try_to_load_from_cache

    cache_dir, commit = cache_dir_of(snapshot), snapshot.name
    if listed := listed_files(model, commit, cache_dir):
        names = [name for each in (*SETTINGS, TOKENIZER) for name in fnmatch.filter(listed, each)]
    else:  # transformers keeps no listing, but notes a file that it asked for in vain.
        names = ["generation_config.json", "tokenizer_config.json"]
    return [name for name in names if not try_to_load_from_cache(model, name, cache_dir, commit)]


def fetch_files(
    model: str, commit: str, names: Sequence[str], cache_dir: Path | None = None
) -> None:
    """The hub's cache locks each file, so processes that ask at once share one download."""
    with _hub_call(model, commit, cache_dir=cache_dir):
        from huggingface_hub import snapshot_download

        _log.info("Downloading the weights of %s.", model)
        snapshot_download(model, revision=commit, cache_dir=cache_dir, allow_patterns=list(names))


def fetch_adapter(name: str) -> Path:
    """The snapshot folder of its newest commit, or of the cached one if the hub does not answer."""
    with _hub_call(name, None, "Adapter"):
        import huggingface_hub as hub

        files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        found = [hub.try_to_load_from_cache(name, file) for file in files]
        cached = Path(str(found[0])).parent if all(isinstance(f, str) for f in found) else None
        try:
            hub.model_info(name, timeout=_PROBE_TIMEOUT_S * (1 if cached else 10))
            return Path(hub.snapshot_download(name, allow_patterns=[*files, *ADDED_TOKEN_FILES]))
        except Exception as error:
            if cached is None:
                raise
            _log.info("Using the cached copy of %s (%s).", name, type(error).__name__)
            return cached


@contextlib.contextmanager
def _hub_call(
    model: str, revision: str | None, kind: str = "Model", cache_dir: Path | None = None
) -> Iterator[None]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # The variable is read only at the first import.
    try:
        yield
    except Exception as error:
        raise ModelError(_explain(f"{kind} {model}", revision, cache_dir, error)) from error


def _explain(what: str, revision: str | None, cache_dir: Path | None, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.HFValidationError):
        return f"{what} is neither a folder nor a valid name on the hub."
    if constants.is_offline_mode():
        return f"{what} is not fully in the hub cache, and HF_HUB_OFFLINE is set."
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    cause = cause or error
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{what} is gated: accept its licence on the hub, "
            "then set HF_TOKEN to a token that may read it."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{what} has no revision {revision!r}."
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403, 404):
            return (
                f"{what} is neither a folder nor a model on the hub "
                "(if it is private, set HF_TOKEN to a token that may read it)."
            )
        return f"{what} cannot be downloaded: the hub answered with status {status}."
    if isinstance(cause, OSError) and cause.strerror:
        return f"{what} cannot be saved in {cache_dir or constants.HF_HUB_CACHE}: {cause.strerror}."
    return (
        f"{what} is not fully in the hub cache, "
        f"and the hub cannot be reached ({type(cause).__name__})."
    )
