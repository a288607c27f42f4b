"""Pushes a saved model in one commit, which also removes the files that a loader would prefer or add to it."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError

from . import modelfiles
from .publishing import files_under
from .superseded import superseded


def _stale_files(api: HfApi, draft: Path, repo_id: str, revision: str | None) -> set[str]:
    names = [name for name in api.list_repo_files(repo_id, revision=revision) if "/" not in name]
    (variant,) = modelfiles.variants(draft)
    with tempfile.TemporaryDirectory() as place:
        # Only their names and the config decide, so empty files stand in for the repository's.
        listing = Path(place)
        for name in names:
            (listing / name).touch()
        if "config.json" in names:
            config = api.hf_hub_download(repo_id, "config.json", revision=revision)
            (listing / "config.json").write_bytes(Path(str(config)).read_bytes())
        replaced, misleading = superseded(listing, draft, variant, repo_id)
    return {path.name for path in (*replaced, *misleading) if not (draft / path.name).exists()}


def push(
    draft: Path,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    token: Any = None,
    create_pr: bool = False,
    revision: str | None = None,
) -> Any:
    """`draft` holds one new save and nothing else. The other arguments are those of `push_to_hub`."""
    api = HfApi(token=token)
    try:
        stale = _stale_files(api, draft, repo_id, revision)
    except RevisionNotFoundError:
        assert revision is not None
        api.create_branch(repo_id, branch=revision)
        stale = _stale_files(api, draft, repo_id, revision)
    added = [CommitOperationAdd(name.as_posix(), draft / name) for name in files_under(draft)]
    return api.create_commit(
        repo_id,
        operations=[*added, *map(CommitOperationDelete, sorted(stale))],
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        create_pr=create_pr,
        revision=revision,
    )
