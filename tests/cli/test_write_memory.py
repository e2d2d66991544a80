from pathlib import Path

import pytest

from memtool import api
from memtool.memory import Memory
from tests.data.samples import saved, turns
from tests.memdlm import tiny as diffusion


@pytest.fixture
def write(cli, adapter):
    return lambda *names, **options: cli("write-memory", *names, "--adapter", adapter, **options)


def written():
    return [source.name for source in Memory.open("state.pt").sources]


def test_what_the_memory_holds_is_skipped_without_loading_a_model(write, monkeypatch):
    saved(Path(), "a.md", "The code is 4417.")
    write("a.md")
    before = Path("state.pt").read_bytes()
    monkeypatch.setattr(api, "load", None)
    assert write("a.md")[:2] == (0, "Skipped a.md: already in the memory. `write-memory --again` writes it anew.\n")
    assert "Skipped stdin: already in the memory, as a.md" in write("-", stdin="The code is 4417.\r\n").out
    assert Path("state.pt").read_bytes() == before


def test_an_edited_file_is_written_and_each_version_is_known(write, cli):
    for code, outcome in [(1, "Wrote"), (2, "Wrote"), (1, "Skipped"), (2, "Skipped")]:
        saved(Path(), "a.md", f"The code is {code}.")
        assert write("a.md").out.startswith(outcome)
    assert "Skipped a.md" in cli("chat", "--memory", "state.pt", stdin="/write a.md\n").err
    tokens = Memory.open("state.pt").tokens
    assert write("a.md", "--again").out.startswith("Wrote") and Memory.open("state.pt").tokens > tokens


def test_writing_the_working_folder_twice_never_feeds_the_memory_to_itself(write, tmp_path):
    saved(tmp_path, "a.md", "The code is 4417.")
    saved(tmp_path, ".env", "KEY=1")
    assert "Left out .env: hidden" in write(".").err
    saved(tmp_path, "b\x1b[31m[red].json", turns("user", "I live in Oslo.", "assistant", "Noted."))
    result = write(".")
    assert "Left out state.pt: a memory" in result.err and "Skipped" in result.out
    assert r"b\x1b[31m[red].json" in result.out and "\x1b" not in result.out
    assert written() == [f"{tmp_path.name}/a.md", f"{tmp_path.name}/b\x1b[31m[red].json"]


@pytest.mark.parametrize("method", ["deltamem", "memdlm"])
def test_a_mix_of_layouts_trains(cli, adapter, tmp_path, method):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
    chat = [*turns("system", "Be brief.", "user", "Time?"), call, *turns("tool", "9", "assistant", "Nine.")]
    files = {
        "a.jsonl": [
            {"messages": chat + turns("user", "Again?", "assistant", "Nine.")},
            {"prompt": "Hi", "completion": "Hi"},
        ],
        "b.csv": "Context;Question;Answer\nWe met in 2019.;When?;2019",
        "c.md": "The locker opens with 4417.",
    }
    data = [word for name, content in files.items() for word in ("--data", saved(tmp_path, name, content))]
    start = ("--adapter", adapter) if method == "deltamem" else ("--backbone", diffusion.GOLDEN / "dream")
    result = cli("train", method, *start, *data, "--steps", 1, "--batch-size", 4, "--generated", 2)
    assert result.code == 0, result.err
    assert ("1 with nothing to write" in result.err) == (method == "deltamem")
    assert api.open_adapter("adapter").training["episodes"] == 2 + (3 if method == "deltamem" else 4)
