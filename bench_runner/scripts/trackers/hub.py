"""The Hugging Face hub: downloads go on, and whatever would change the hub only seems to succeed."""

import functools
import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from bench_runner.scripts.boot.imports import when_imported

_WRITES = re.compile(
    r"(create|delete|upload|preupload|update|move|add|duplicate|copy|merge|comment|edit|rename|change|super_squash"
    r"|permanently_delete|batch|restart|pause)_\w+|run_(uv_)?job"
)
_COMMITS = re.compile(r"create_commit|(upload|delete)_(files?|folder)")
_NO_COMMIT = "0" * 40


def guard(hf_api: Any, folder: Path) -> None:
    hub = _Hub(hf_api)
    for name, method in list(vars(hf_api.HfApi).items()):
        if _WRITES.fullmatch(name) and callable(method):
            setattr(hf_api.HfApi, name, hub.stand_in(name, method))
            if hasattr(hf_api, name):  # The module's functions are methods that were bound before.
                setattr(hf_api, name, getattr(hf_api.api, name))
    when_imported("huggingface_hub.repocard", hub.guard_cards)


class _Hub:
    def __init__(self, hf_api: Any) -> None:
        self._hf_api = hf_api
        self._created: set[str] = set()

    def stand_in(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def pretend(api: Any, *args: Any, **kwargs: Any) -> Any:
            known = {key: value for key, value in kwargs.items() if key in signature.parameters}
            result = self._result(name, api.endpoint, signature.bind_partial(api, *args, **known).arguments)
            if not kwargs.get("run_as_future"):
                return result
            future: Future[Any] = Future()
            future.set_result(result)
            return future

        return pretend

    def _result(self, name: str, endpoint: str, arguments: dict[str, Any]) -> Any:
        repo_id = arguments.get("repo_id", "")
        if "/" not in repo_id:
            repo_id = f"user/{repo_id}"
        url = f"{endpoint}/{repo_id}"
        if arguments.get("repo_type") not in (None, "model"):
            url = f"{endpoint}/{arguments['repo_type']}s/{repo_id}"
        if name == "create_repo":
            self._created.add(repo_id)
            return self._hf_api.RepoUrl(url, endpoint=endpoint)
        if not _COMMITS.fullmatch(name):
            return None
        fields = {"commit_message": "", "commit_description": "", "oid": _NO_COMMIT}
        if "_endpoint" in self._hf_api.CommitInfo.__dataclass_fields__:
            fields["_endpoint"] = endpoint
        if arguments.get("create_pr"):
            fields["pr_url"] = f"{url}/discussions/1"
        return self._hf_api.CommitInfo(commit_url=f"{url}/commit/{_NO_COMMIT}", **fields)

    def guard_cards(self, repocard: Any) -> None:
        """`push_to_hub` loads the card of the repository that it thinks it has made, and expects that to exist."""
        load = repocard.RepoCard.load.__func__

        def load_unless_created(cls: type, repo_id_or_path: Any, *args: Any, **kwargs: Any) -> Any:
            if repo_id_or_path in self._created:
                raise repocard.EntryNotFoundError(f"{repo_id_or_path} has no card.")
            return load(cls, repo_id_or_path, *args, **kwargs)

        repocard.RepoCard.load = classmethod(load_unless_created)
