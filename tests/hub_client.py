"""What the Hub tests run in their client process."""

import contextlib
import io
import os
from typing import NamedTuple
from unittest import mock


class Result(NamedTuple):
    code: int
    out: str
    err: str


def call(folder, token, function, *arguments):
    from huggingface_hub import constants

    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    environment = {"HF_TOKEN": token} if token else {}
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, environment),
        mock.patch("time.sleep"),
    ):  # between retries
        return function(*arguments)


def command(*arguments):
    from memtool.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main(list(arguments))
        except SystemExit as stop:
            code = stop.code
    failed = isinstance(code, str)
    return Result(1 if failed else code or 0, out.getvalue(), code if failed else err.getvalue())


def logits(adapter):
    """Without and with a memory."""
    import torch

    import memtool

    torch.set_num_threads(1)
    model, ids = memtool.load(adapter, device="cpu", dtype="float32"), torch.arange(40, 52)
    return [model.logits(ids, memory).tolist() for memory in (None, model.write("The code is 4417."))]
