"""What a push would send. No Hub is involved."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from memtool import api, publishing, recipe
from memtool.errors import MemtoolError
from tests.data.samples import saved

COMMIT = "a" * 40
RUN = {
    "settings": {"data": ["allenai/qasper:qasper:train", "clients/acme", r"C:\Users\ann\a.csv"], "steps": 70},
    "hub_datasets": ["allenai/qasper:qasper:train"],
    "step": 70,
    "episodes": 2219,
    "validation": {"right memory": 1.25, "wrong memory": 3.5},
    "notes": {"from": "/home/ann/run"},
}


@pytest.fixture
def folder(adapter, tmp_path):
    def save(**changes):
        replace(api.open_adapter(adapter), **{"backbone": "org/model", "training": RUN} | changes).save(tmp_path, {})
        return tmp_path

    return save


def card(folder):
    _, header, body = publishing.prepare(folder, "ann/notes").files["README.md"].decode().split("---\n", 2)
    return yaml.safe_load(header), body


def test_the_card(folder, tmp_path):
    metadata, body = card(folder())
    assert metadata["base_model"] == "org/model" and metadata["base_model_relation"] == "adapter"
    assert metadata["datasets"] == ["allenai/qasper"] and "deltamem" in metadata["tags"]
    for part in "--adapter ann/notes", "70 steps on 2,219", "| wrong memory | 3.500 |", "eprint = {2605.12357}":
        assert part in body
    asked = recipe.resolve("deltamem", saved(tmp_path, "recipe.yaml", body.split("```yaml")[1].split("```")[0]), {})
    assert asked["data"] == ("allenai/qasper:qasper:train", "(local)", "(local)") and asked["recall_width"] == 48


def test_no_path_is_left_anywhere_in_the_record(folder):
    files = publishing.prepare(folder(), "ann/notes").files
    assert not any(
        part in files[name] for part in (b"acme", b"Users", b"/home") for name in ("memtool.json", "README.md")
    )


def test_a_backbone_in_the_hubs_cache_gets_its_id_back(folder):
    cached = folder(backbone=f"/home/ann/.cache/huggingface/hub/models--org--my-model/snapshots/{COMMIT}")
    manifest = json.loads(publishing.prepare(cached, "ann/notes").files["memtool.json"])
    assert manifest["backbone"] == {"id": "org/my-model", "revision": COMMIT}


def test_what_cannot_be_pushed(folder, adapter, backbone, tmp_path):
    for arguments, message in [
        ((adapter, "ann/notes"), "nobody else has.*--backbone"),
        ((adapter, "ann/notes", str(backbone)), "is a local path"),
        ((adapter, "notes"), "owner/name"),
        ((adapter, "ann/a--b"), "Cannot push to ann/a--b"),
        ((Path(saved(tmp_path, "state.pt", "")), "ann/notes"), "a memory is private"),
        ((folder(training=None), "ann/notes"), "untrained"),
    ]:
        with pytest.raises(MemtoolError, match=message):
            publishing.prepare(*arguments)
