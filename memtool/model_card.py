"""The model card of an adapter whose local paths have been removed."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from memtool.adapter import Adapter
from memtool.methods import config_class

LOCAL = "(local)"  # stands for a path
_MARKUP = re.compile(r"[\\`*_\[\]<>|&$~]")


def model_card(adapter: Adapter, repo: str) -> str:
    sections = [
        f"---\n{_yaml(_metadata(adapter))}---",
        _introduction(adapter, repo),
        _usage(repo),
        _training(adapter),
        _citation(adapter),
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(adapter: Adapter) -> dict[str, Any]:
    sources = (adapter.training or {}).get("hub_datasets", ())
    metadata = {
        "base_model": adapter.backbone,
        "base_model_relation": "adapter",
        "library_name": "memtool",
        "pipeline_tag": "text-generation",
        "tags": ["memtool", adapter.method, "memory"],
        "datasets": list(dict.fromkeys(re.split("[@:]", source)[0] for source in sources)),
    }
    return {key: value for key, value in metadata.items() if value}


def _introduction(adapter: Adapter, repo: str) -> str:
    values = sum(tensor.numel() for tensor in adapter.tensors.values())
    commit = f" at commit {_text(adapter.revision[:12])}" if adapter.revision else ""
    return (
        f"# {_text(repo)}\n\n"
        f"A memtool adapter that gives [{_text(adapter.backbone)}](https://huggingface.co/{adapter.backbone}){commit} "
        f"a memory. It stores {values:,} values, and the base model's files are not changed.\n\n"
        f"The method is `{adapter.method}`. {config_class(adapter.method).summary}\n\n"
        "This repo holds no memory: you write your own, and it stays on your machine. The base model's licence applies."
    )


def _usage(repo: str) -> str:
    return f"""\
## Use

With the `memtool-llm` package installed:

```
memtool write-memory notes.md --adapter {repo}
memtool chat --memory state.pt
```

```python
import memtool

model = memtool.load("{repo}")
memory = model.write("I live in Lisbon.")
print(model.generate("Where do I live?", memory=memory))
```"""


def _training(adapter: Adapter) -> str:
    record = adapter.training or {}
    run = record.get("settings", {})
    if run:
        data = ["a local file or folder" if source == LOCAL else _text(source) for source in run.get("data", ())]
        sources = ", ".join(data) or "memtool's generated episodes"
        summary = f"The last run took {record['step']:,} steps on {record['episodes']:,} episodes, from: {sources}."
    else:
        summary = "This adapter is untrained." if adapter.training is None else "It was trained outside memtool."
    recipe = (
        {"method": adapter.method, "backbone": adapter.backbone} | adapter.settings | record.get("loading", {}) | run
    )
    recipe = {name: value for name, value in recipe.items() if value not in (None, [], ()) and name != "trackers"}
    own_data = f", with your own data in place of `{LOCAL}`" if LOCAL in run.get("data", ()) else ""
    parts = [
        "## Training",
        summary,
        f"Save this recipe as `recipe.yaml`{own_data}, and run `memtool train {adapter.method} --recipe recipe.yaml`.",
        f"```yaml\n{_yaml(recipe)}```",
    ]
    if losses := record.get("validation"):
        parts.append(_table(["Validation", "Loss per token"], [(name, f"{loss:.3f}") for name, loss in losses.items()]))
    return "\n\n".join(parts)


def _citation(adapter: Adapter) -> str:
    title, authors, number = config_class(adapter.method).paper
    return f"""\
## Citation

The method is from [arXiv:{number}](https://arxiv.org/abs/{number}). memtool is an independent implementation, with
additions of its own, and the figures on this page are not the paper's.

```bibtex
@misc{{{adapter.method},
  title = {{{title}}},
  author = {{{authors}}},
  year = {{20{number[:2]}}},
  eprint = {{{number}}},
  archivePrefix = {{arXiv}}
}}
```"""


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, width=1000)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_text, cells))} |" for cells in (header, ["---"] * len(header), *rows))


def _text(value: str) -> str:
    """One line, in which Markdown and HTML stay text."""
    return _MARKUP.sub(r"\\\g<0>", " ".join("".join(c if c.isprintable() else " " for c in value).split()))
