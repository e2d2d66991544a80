"""Strict recall of notes through the command line, beside the wrong-memory control.

    python benchmarks/notes_recall.py ADAPTER NOTES.jsonl

Each line of the file is {"context": ..., "questions": [{"question": ..., "answer": ...}]}. Every note is written by
`memtool write-memory` and asked about by `memtool chat` in another process. A reply counts if it holds the answer, as
whole words, and no other answer of its note.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from memtool.evaluation.metrics import strict_recall


def memtool(*arguments):
    command = [sys.executable, "-m", "memtool", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def recalled(reply, item, note):
    rivals = [other["answer"] for other in note["questions"]]
    return int(strict_recall(reply, item["question"], [item["answer"]], rivals, note["context"]))


def main(adapter, path):
    notes = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    scores = {"memory": [], "wrong": []}
    with tempfile.TemporaryDirectory() as scratch:
        for number, note in enumerate(notes):
            text, memory = Path(scratch, f"{number}.md"), Path(scratch, f"{number}.pt")
            text.write_text(note["context"], encoding="utf-8")
            memtool("write-memory", text, "--adapter", adapter, "--memory", memory)
            for condition, asked in ("memory", note), ("wrong", notes[number - 1]):
                prompts = [part for item in asked["questions"] for part in ("-p", item["question"])]
                lines = memtool("chat", "--memory", memory, "--json", "--max-new-tokens", 48, *prompts).splitlines()
                for item, line in zip(asked["questions"], lines, strict=True):
                    scores[condition].append(recalled(json.loads(line)["reply"], item, asked))
    for condition, hits in scores.items():
        print(f"{condition:>6}: {sum(hits)}/{len(hits)} = {sum(hits) / len(hits):.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
