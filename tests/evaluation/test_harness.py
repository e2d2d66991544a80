"""The lm-eval bridge, on local task definitions."""

import pytest
import torch
import yaml

import memtool
from memtool.errors import MemtoolError
from memtool.evaluation.config import configure
from memtool.evaluation.tasks.harness import GPQA, BabiLong, Harness, IFEval, LongBench, Ruler
from tests import tiny
from tests.evaluation.conftest import write_jsonl

lm_eval = pytest.importorskip("lm_eval")

DOCUMENTS = [
    {"text": f"Box {n} holds {'xy' * (7 * n % 23)}. What is in it?", "choices": ["a", "be", "sea"], "label": n % 3}
    for n in range(5)
] + [{"text": "A long one. " * 20, "choices": ["a", "be", "sea"], "label": 0}]
DEFINITIONS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "say": {"doc_to_target": "{{choices[label]}}", "generation_kwargs": {"until": ["e", "9"], "max_gen_toks": 8}},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}
METRICS = {"pick": "acc", "say": "exact_match", "read": "byte_perplexity"}
WINDOW = 128


@pytest.fixture(scope="module")
def definitions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("definitions")
    source = {
        "data_files": {"test": write_jsonl(folder / "boxes.jsonl", DOCUMENTS)},
        "cache_dir": str(folder / "cache"),
    }
    for name, own in DEFINITIONS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": source,
            "test_split": "test",
            "doc_to_text": "text",
        }
        (folder / f"{name}.yaml").write_text(
            yaml.safe_dump(common | own | {"metric_list": [{"metric": METRICS[name]}]})
        )
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it asks pip, for seconds


def paths(definitions):
    return [str(definitions / f"{name}.yaml") for name in DEFINITIONS]


def responses(rows, task, condition):
    return [row["reply"] for row in rows if (row["task"], row["condition"]) == (task, condition)]


@pytest.mark.parametrize("chat", [False, True])
def test_a_zero_output_adapter_gives_the_scores_of_the_hugging_face_class(run, backbone, definitions, tmp_path, chat):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = tiny.active(backbone, **tiny.PAPER)
    with torch.no_grad():
        for name, tensor in model.adapter_tensors().items():
            tensor *= ".delta." not in name
    model.snapshot(training={})
    model.save(tmp_path / "silent")
    result, rows = run(
        "lm-eval", tmp_path / "silent", data=paths(definitions), window=WINDOW, chat=chat, max_new_tokens=8
    )

    theirs = HFLM(str(backbone), device="cpu", dtype="float32", max_length=WINDOW)
    manager = TaskManager(include_defaults=False)
    expected = lm_eval.simple_evaluate(
        theirs, tasks=paths(definitions), task_manager=manager, apply_chat_template=chat, bootstrap_iters=0
    )
    ours = {score.group: score for score in result.scores if score.column == "context+memory"}
    for task, metric in METRICS.items():
        assert ours[task].value / (100 if ours[task].unit else 1) == pytest.approx(
            expected["results"][task][f"{metric},none"], rel=1e-5
        )
        replies = [sample["resps"] for sample in expected["samples"][task]]
        if task == "say":
            assert responses(rows, task, "context+memory") == replies and any(reply[0][0] for reply in replies)
        else:
            torch.testing.assert_close(
                torch.tensor(responses(rows, task, "context+memory")), torch.tensor(replies), rtol=1e-5, atol=1e-4
            )
    assert result.costs[0].clipped == 4  # the long document: three choices and a generation


@pytest.mark.parametrize("method", ["deltamem", "memdlm"])
def test_writing_as_it_reads_acts_and_a_run_is_not_repeated(
    run, backbone, diffusion_adapter, definitions, tmp_path, method, monkeypatch
):
    tiny.active(backbone, **tiny.PAPER).save(tmp_path / "paper")
    adapter = tmp_path / "paper" if method == "deltamem" else diffusion_adapter
    settings = {"data": paths(definitions), "conditions": "all", "limit": 2, "output": tmp_path / "out", "window": 48}
    result, rows = run("lm-eval", adapter, **settings)
    assert responses(rows, "pick", "context+memory") != responses(rows, "pick", "context+adapter")
    assert (responses(rows, "pick", "context") == responses(rows, "pick", "context+adapter")) == (method == "deltamem")
    monkeypatch.setattr("memtool.evaluation.journal.Journal.add", lambda *arguments: pytest.fail("answered again"))
    assert run("lm-eval", adapter, **settings)[0].scores == result.scores


def test_lm_eval_finds_the_class_by_name(adapter, definitions):
    from lm_eval.tasks import TaskManager

    import memtool.evaluation.harness_model  # noqa: F401

    arguments, manager = f"adapter={adapter},dtype=float32,max_new_tokens=3", TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(
        "memtool", arguments, paths(definitions)[1:2], batch_size="auto", task_manager=manager
    )
    assert max(len(sample["resps"][0][0]) for sample in report["samples"]["say"]) in (1, 2, 3)


@pytest.mark.parametrize(
    ("name", "task"),
    [("ifeval", IFEval), ("gpqa", GPQA), ("longbench", LongBench), ("ruler", Ruler), ("babilong", BabiLong)],
)
def test_the_papers_tasks_are_lm_evals_own(name, task, monkeypatch):
    monkeypatch.setattr(Harness, "_load", lambda *arguments: None)
    made = task(configure(name, {}), {})
    assert set(made.names) <= set(made._manager({}).all_tasks)
    longest = {"ruler": {"max_seq_lengths": [32768]}, "babilong": {"max_seq_lengths": "32k"}}
    assert made.metadata(made.lengths[-1]) == longest.get(name, {})


def test_babilong_is_asked_at_each_length_and_past_the_backbones_window(run, monkeypatch):
    import datasets

    def load(path, name, split):
        story = "Bo left. " * (70 * int(name[:-1]) + 1)
        return datasets.Dataset.from_list([{"input": story, "question": "Who?", "target": "Bo"}] * 2)

    monkeypatch.setattr(datasets, "load_dataset", load)
    result, _ = run("babilong", lengths="0,1000", limit=1, window=3000, max_new_tokens=2, conditions="context+memory")
    assert [(s.length, s.count) for s in result.scores if s.group == "babilong_longctx"] == [(0, 5), (1000, 5)]
    assert result.costs[0].prompt_tokens > 512 and not result.costs[0].clipped


def test_learned_positions_cannot_be_widened(run, data, tmp_path):
    memtool.attach("deltamem", tiny.build_backbone(tmp_path / "gpt2", "gpt2"), **tiny.PAPER).save(tmp_path / "adapter")
    with pytest.raises(MemtoolError, match="learned 512 positions"):
        run("qa", tmp_path / "adapter", data=data, window=513)


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("lm-eval", {}, "--tasks"),
        ("lm-eval", {"data": "rows.jsonl"}, "task definitions"),
        ("ruler", {"tasks": "ruler_v"}, "no task 'ruler_v'"),
        ("babilong", {"lengths": "3000"}, "has the lengths"),
    ],
)
def test_mistakes_are_named_before_a_model_is_loaded(run, no_model, task, settings, message):
    with pytest.raises(MemtoolError, match=message):
        run(task, **settings)
