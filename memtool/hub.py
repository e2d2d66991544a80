"""Finding things on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from memtool.errors import MemtoolError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def is_hub_id(name: str) -> bool:
    """`owner/name` or `owner/name@revision`, and nothing of that name on disk."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def download(name: str, files: Sequence[str]) -> tuple[Path, str]:
    """Fetch those of `files` that the repo has. Returns their folder, and the id pinned to the commit that was read."""
    repo, _, revision = name.partition("@")
    try:
        folder = Path(snapshot_download(repo, revision=revision or None, allow_patterns=list(files)))
    except Exception as error:  # its HTTP client's errors come through, and the client changes between releases
        raise MemtoolError(f"{name} is not a folder here, and the Hub did not give it: {first_line(error)}") from error
    return folder, f"{repo}@{folder.name}"
