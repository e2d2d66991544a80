"""Files that a release saved must open, whole, in every later one. Add fixtures for a new version; never change one."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import memtool.adapter
import memtool.memory

TESTS = Path(__file__).parent
BACKBONES = {"deltamem": TESTS / "golden/deltamem/backbone", "memdlm": TESTS / "golden/diffusion/dream"}
FIXTURES = sorted((TESTS / "formats").glob("v*/*"))


def test_every_format_version_has_fixtures_of_every_method():
    newest = max(memtool.adapter.FORMAT_VERSION, memtool.memory.FORMAT_VERSION)
    found = {(folder.parent.name, folder.name.split("-")[0]) for folder in FIXTURES}
    assert found == {(f"v{version}", method) for version in range(1, newest + 1) for method in BACKBONES}


@pytest.mark.parametrize("name", ["memory.pt", "memory.safetensors"])
@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_a_stored_adapter_and_memory_give_the_logits_they_gave(folder, name):
    model = memtool.load(folder, backbone=BACKBONES[folder.name.split("-")[0]], device="cpu", dtype="float32")
    memory, expected = model.load_memory(folder / name), load_file(folder / "expected.safetensors")
    torch.testing.assert_close(model.logits(expected["ids"], memory), expected["logits"], atol=2e-4, rtol=0)
    assert (model.logits(expected["ids"]) - expected["logits"]).abs().max() > 0.01
    assert [source.name for source in model.write("More.", memory).sources] == ["note.md", "text"]
