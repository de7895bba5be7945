"""Downloads from the model hub into its shared cache, and turns its errors into sentences.

`huggingface_hub` is slow to import and a model in a folder does not need it, so each function
imports it when it is called.
"""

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

_PROBE_TIMEOUT_S = 3.0  # for the hub's first answer, when a cached copy could serve instead
_SMALL_FILES = [*SETTINGS, *itertools.chain(*VOCABULARIES), WEIGHTS_INDEX]


def fetch_description(model: str, revision: str | None, cache_dir: Path | None = None) -> Path:
    """Downloads every file that we read but the weights, and returns their snapshot folder.

    The folder is named after its commit. It is made in `cache_dir`, or without one in the hub's own
    cache. If the hub does not answer, a whole cached copy is used.
    """
    with _hub_call(model, revision, cache_dir=cache_dir):
        import huggingface_hub as hub

        cached = _cached_description(model, revision, cache_dir)
        is_commit = re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None
        try:
            if cached is None or not is_commit:
                _probe(model, revision, has_copy=cached is not None)
            with _without_progress_bars():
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


def _cached_description(model: str, revision: str | None, cache_dir: Path | None) -> Path | None:
    """Returns the cached snapshot of a revision, if it has all the small files."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", cache_dir, revision)
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    if missing := _missing_files(model, snapshot):
        _log.info("The cached copy of %s lacks %s.", model, ", ".join(missing))
        return None
    return snapshot


def _probe(name: str, revision: str | None, has_copy: bool) -> None:
    """Raises unless the hub answers in time. A download would wait for it without limit."""
    from huggingface_hub import model_info

    timeout_s = _PROBE_TIMEOUT_S if has_copy else 10 * _PROBE_TIMEOUT_S
    model_info(name, revision=revision, timeout=timeout_s)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with contextlib.ExitStack() as stack:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def cache_dir_of(snapshot: Path) -> Path:
    """Returns the cache of a snapshot, whose path is `CACHE/models--NAME/snapshots/COMMIT`."""
    return snapshot.parents[2]


def listed_files(model: str, commit: str, cache_dir: Path | None = None) -> list[str]:
    """Lists a commit's files, if a download left its listing in the cache. Sends no request."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        tree = get_cached_repo_tree(model, revision=commit, cache_dir=cache_dir)
    except errors.CachedRepoTreeNotFoundError:
        return []
    return [file.path for file in tree]


def _missing_files(model: str, snapshot: Path) -> list[str]:
    """Lists the files that a snapshot may well lack, without which a model would run otherwise."""
    from huggingface_hub import try_to_load_from_cache

    cache_dir = cache_dir_of(snapshot)
    commit = snapshot.name
    if listed := listed_files(model, commit, cache_dir):
        names = [name for each in (*SETTINGS, TOKENIZER) for name in fnmatch.filter(listed, each)]
    else:  # transformers keeps no listing, but notes a file that it asked for in vain.
        names = ["generation_config.json", "tokenizer_config.json"]
    return [name for name in names if not try_to_load_from_cache(model, name, cache_dir, commit)]


def fetch_files(
    model: str, commit: str, names: Sequence[str], cache_dir: Path | None = None
) -> None:
    """Downloads weight files. The cache locks each, so processes that ask at once share it."""
    with _hub_call(model, commit, cache_dir=cache_dir):
        from huggingface_hub import snapshot_download

        _log.info("Downloading the weights of %s.", model)
        snapshot_download(model, revision=commit, cache_dir=cache_dir, allow_patterns=list(names))


def fetch_adapter(name: str) -> Path:
    """Downloads an adapter's newest commit, and returns its snapshot folder.

    If the hub does not answer, a cached copy is used.
    """
    with _hub_call(name, None, "Adapter"):
        import huggingface_hub as hub

        files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        found = [hub.try_to_load_from_cache(name, file) for file in files]
        cached = None
        if all(isinstance(path, str) for path in found):
            cached = Path(str(found[0])).parent
        try:
            _probe(name, None, has_copy=cached is not None)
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
    """Turns the library's telemetry off, and any error of the block into a `ModelError`."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # The variable is read only at the first import.
    try:
        yield
    except Exception as error:
        raise ModelError(_explain(f"{kind} {model}", revision, cache_dir, error)) from error


def _explain(what: str, revision: str | None, cache_dir: Path | None, error: Exception) -> str:
    """Says in one sentence why `what` could not be downloaded, and what to do about it."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.HFValidationError):
        return f"{what} is neither a folder nor a valid name on the hub."
    if constants.is_offline_mode():
        return f"{what} is not fully in the hub cache, and HF_HUB_OFFLINE is set."
    # The library reports many failures as a miss in its cache, with the real one as the cause.
    cause: BaseException = error
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        cause = error.__cause__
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
