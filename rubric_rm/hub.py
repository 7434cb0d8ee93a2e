"""The Hugging Face Hub: publishing a dataset or model folder, and the format that a published one records."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats import Format
from rubric_rm.formats.registry import FORMAT_FILE, read_format

_HIDDEN = (".*", "*/.*")
_REMEDIES = {
    401: "Set HF_TOKEN to a token with write access, or run `hf auth login`.",
    403: "Use a token with write access to that account or organisation.",
}


def download(repo_id: str, name: str, revision: str | None, repo_type: str, remedy: str) -> Path | None:
    """None only where the repository is known to have no such file, since callers then fall back on a default."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repo_id, name, repo_type=repo_type, revision=revision))
    except LocalEntryNotFoundError as error:
        if _is_known_absent(repo_id, name, error, repo_type=repo_type, revision=revision):
            return None
        raise RubricRMError(
            f"Cannot tell whether {repo_id} has a {name}: the hub gave no answer, and its cache here has none. {remedy}"
        ) from None
    except EntryNotFoundError:
        return None
    except Exception as error:  # The client raises its own errors and its HTTP library's.
        raise RubricRMError(
            f"Cannot fetch {name} of {repo_id} from the hub ({type(error).__name__}). {remedy}"
        ) from None


def _is_known_absent(repo_id: str, name: str, error: Exception, **place: Any) -> bool:
    import huggingface_hub as hub

    if hub.try_to_load_from_cache(repo_id, name, **place) is hub._CACHED_NO_EXIST:
        return True
    with suppress(Exception):  # no listing is cached
        return name not in (file.path for file in hub.get_cached_repo_tree(repo_id, **place))
    # A mirror's 404 does not say what is missing, and a proxy may give one for everything, so the listing decides.
    if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
        with suppress(Exception):
            return name not in hub.list_repo_files(repo_id, **place)
    return False


def recorded_format(source: str, revision: str | None = None, *, repo_type: str, remedy: str) -> Format | None:
    """The format that a model or a dataset records, in a folder or on the hub."""
    if (path := Path(source).expanduser()).exists():
        return read_format(path)
    record = download(source, FORMAT_FILE, revision, repo_type, remedy)
    return read_format(record.parent) if record else None


def check_repo_id(repo_id: str) -> None:
    """Refuse an id that the Hub would, before any long work is done."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise RubricRMError(f"--push-to-hub is {repo_id!r}. Give a hub id such as OWNER/NAME.") from None


def push_folder(
    folder: Path | str,
    repo_id: str,
    *,
    repo_type: str,
    private: bool = True,
    overwrite: bool = False,
    ignore: Sequence[str] = (),
) -> str:
    """Make the repository a copy of `folder`, less hidden files and the `ignore` patterns, and return its address.

    A failure leaves `folder` as it is, and the call can be repeated. A repository that is public, or that holds other
    content, is refused unless `private` is false or `overwrite` is true. The token comes from the environment.
    """
    from huggingface_hub import HfApi

    check_repo_id(repo_id)
    folder, api = Path(folder), HfApi()
    if not folder.is_dir():
        raise RubricRMError(f"{folder} is not a folder, so there is nothing to push.")
    with _reported(folder, repo_id):
        url = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True)
        is_private = api.repo_info(url.repo_id, repo_type=repo_type).private
        if private and not is_private:
            raise RubricRMError(f"{repo_id} is public. Pass --public to publish there, or choose another id.")
        if is_private and not private:
            raise RubricRMError(f"{repo_id} is private. Leave out --public, or make it public in its settings first.")
        for entry in () if overwrite else api.list_repo_tree(url.repo_id, repo_type=repo_type, recursive=True):
            if hasattr(entry, "blob_id") and entry.path != ".gitattributes" and not _same(folder / entry.path, entry):
                raise RubricRMError(
                    f"{repo_id} already holds other content ({entry.path}). Pass --overwrite, or choose another id."
                )
        api.upload_folder(
            repo_id=url.repo_id,
            repo_type=repo_type,
            folder_path=folder,
            ignore_patterns=[*_HIDDEN, *ignore],
            delete_patterns="*" if overwrite else None,
            commit_message="Upload with rubric-rm",
        )
    return str(url)


def _same(path: Path, remote: Any) -> bool:
    if not path.is_file() or path.stat().st_size != remote.size:
        return False
    digest = hashlib.sha256() if remote.lfs else hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return bool(digest.hexdigest() == (remote.lfs.sha256 if remote.lfs else remote.blob_id))


@contextmanager
def _reported(folder: Path, repo_id: str) -> Iterator[None]:
    from huggingface_hub import get_token

    try:
        yield
    except RubricRMError:
        raise
    except Exception as error:  # The client raises its own errors, its HTTP library's and its uploader's.
        status = getattr(getattr(error, "response", None), "status_code", 0)
        cause = " ".join(str(getattr(error, "server_message", None) or error).split())
        if token := get_token():
            cause = cause.replace(token, "[token]").replace(repr(token)[1:-1], "[token]")
        raise RubricRMError(
            f"Could not push to {repo_id} ({f'HTTP {status}: ' if status else ''}{cause:.300}). "
            f"{_REMEDIES.get(status, 'Check the network and the Hub.')} {folder} is complete, and was kept."
        ) from None
