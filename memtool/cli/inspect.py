"""`memtool inspect`"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memtool.cli import terminal
from memtool.cli.options import AdapterOption
from memtool.errors import MemtoolError

if TYPE_CHECKING:
    from torch import Tensor

_SHADES, _PICTURE_WIDTH = " ░▒▓█", 48


def inspect(
    name: Annotated[
        str, typer.Argument(metavar="ADAPTER|MEMORY|RECIPE", help="A folder, Hub id, file or recipe name.")
    ],
    adapter: AdapterOption = None,
) -> None:
    """Show an adapter, a memory or a recipe. No backbone is loaded."""
    from memtool import recipe

    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") or (name in recipe.shipped() and not path.exists()):
        terminal.show_fields({"Recipe": recipe.find(name), **_plain(recipe.resolve(None, name, {}))})
    elif path.is_file():
        _memory(path, adapter)
    elif path.is_dir() or (name.count("/") == 1 and path.suffix not in (".pt", ".safetensors")):
        _adapter(name)
    else:
        raise MemtoolError(f"{name} is no adapter, memory or recipe. The recipes are: {', '.join(recipe.shipped())}.")


def _plain(settings: Mapping[str, Any]) -> dict[str, str]:
    joined = {name: ",".join(map(str, v)) if isinstance(v, list | tuple) else v for name, v in settings.items()}
    return {f"  {name}": str(value) for name, value in joined.items() if value not in (None, "")}


def _adapter(name: str) -> None:
    from memtool.api import open_adapter
    from memtool.tensors import size_in_bytes
    from memtool.training.run import describe_validation

    adapter = open_adapter(name)
    record = adapter.training or {}
    fields = {
        "Adapter": adapter.location,
        "Method": adapter.method,
        "Backbone": adapter.backbone + (f"@{adapter.revision}" if adapter.revision else ""),
        "Weights": f"{terminal.size(size_in_bytes(adapter.tensors))}, hash {adapter.hash[:12]}",
        "Trained": f"{record['step']:,} steps" if "step" in record else "yes" if adapter.trained else "no",
    }
    if record.get("validation"):
        fields["Validation loss"] = describe_validation(record["validation"])
    fields |= {"Settings": "", **_plain(adapter.settings)}
    terminal.show_fields(fields | ({"Training": "", **_plain(record["settings"])} if "settings" in record else {}))


def _memory(path: Path, named_adapter: str | None) -> None:
    from memtool.api import adapter_for
    from memtool.memory import Memory
    from memtool.methods import model_class

    memory = Memory.open(path)
    terminal.show_fields(
        {
            "Memory": path,
            "Size": terminal.size(memory.nbytes),
            "Adapter": f"{next(iter(memory.adapter_locations), 'never saved')}, hash {memory.adapter_hash[:12]}",
            "Sources": f"{len(memory.sources):,}, with {memory.tokens:,} tokens",
        }
    )
    for source in memory.sources:
        held = "" if source.held is None else f", {source.held:.0%} held when last written"
        terminal.show(f"  {source.name}: {source.tokens:,} tokens{held}")
    try:
        adapter = adapter_for(path, named_adapter)
    except MemtoolError as error:
        if named_adapter:
            raise
        terminal.note(f"The state is not drawn. {error}")
        return
    rows = model_class(adapter.method).survey(adapter, memory.tensors)
    terminal.show("\nState (darker is larger, each row on its own scale)")
    terminal.show_fields({f"  {label}": f"|{_picture(values)}|  {remark}" for label, values, remark in rows})


def _picture(magnitudes: "Tensor") -> str:
    from torch.nn.functional import adaptive_avg_pool1d

    cells = adaptive_avg_pool1d(magnitudes[None], _PICTURE_WIDTH)[0]
    levels = (cells / cells.max().clamp(min=1e-12) * (len(_SHADES) - 1)).round()
    return "".join(_SHADES[int(level)] for level in levels)
