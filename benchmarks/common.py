"""Random backbones at real shapes, and fair timing. Each script runs from the repository's root."""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
import transformers

from memtool.backbones.loading import Backbone, Checkpoint, choose_device, choose_dtype
from memtool.data.chat_format import ChatFormat
from memtool.deltamem.config import DeltaMemConfig
from memtool.deltamem.model import DeltaMem
from memtool.settings import Loading

_FIELDS = ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size")
_FIELDS += ("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "llada-moe": ("qwen3_moe", 16, 2048, 8192, 16, 16, 128, 157184),
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 32, 8, 128, 151936),
}
_BYTE_TOKENIZER = Path(__file__).parent.parent / "tests/golden/deltamem/backbone"


def parser(description):
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument(
        "--shape", choices=SHAPES, default="qwen3-4b" if torch.cuda.is_available() else "smollm2-135m"
    )
    arguments.add_argument("--dtype")
    arguments.add_argument("--repeats", type=int, default=3)
    return arguments


def random_backbone(arguments, **changes):
    loading = Loading(dtype=arguments.dtype)
    shape = dict(zip(_FIELDS, SHAPES[arguments.shape], strict=True))
    shape |= {"tie_word_embeddings": True, "max_position_embeddings": 40960} | changes
    torch.manual_seed(0)
    with choose_device(loading):
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=choose_dtype(loading))
    chat = ChatFormat(transformers.AutoTokenizer.from_pretrained(_BYTE_TOKENIZER))
    hardware = torch.cuda.get_device_name() if model.device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{arguments.shape}, random weights, {model.dtype}, {hardware}", flush=True)
    return Backbone(Checkpoint(arguments.shape, None, shape), model.eval().requires_grad_(False), chat)


def twin(backbone):
    """The same weights in modules of their own, so that one contender's hooks cost the others nothing."""
    shared = {id(tensor): tensor for tensor in backbone.model.parameters()}
    return Backbone(backbone.checkpoint, copy.deepcopy(backbone.model, shared), backbone.chat)


def deltamem(backbone, **settings):
    return DeltaMem(twin(backbone), DeltaMemConfig(**settings))


def random_ids(backbone, length):
    """Zipf-distributed, so that about as many are distinct as in real text."""
    weights = 1 / torch.arange(1, backbone.vocab_size - 299)
    ids = torch.multinomial(weights, length, replacement=True, generator=torch.Generator().manual_seed(length))
    return (300 + ids)[None].to(backbone.device)


def seconds(run):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(contenders, repeats):
    """Median seconds by name. Contenders take turns, so that a slow spell falls on all of them."""
    rounds = [{name: seconds(run) for name, run in contenders.items()} for _ in range(repeats)]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def peak_bytes(run):
    """The most tensor memory that `run` holds at once, beyond what was there before."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max().item()
    )
