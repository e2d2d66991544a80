import pytest

import memtool
from memtool.deltamem.recall.lookup import Lookup
from memtool.deltamem.recall.owners import is_about_another

NOTE = "Oriel looks after the greenhouse. The bike lock opens with 7306."


@pytest.mark.real
def test_smollm2_is_itself_with_an_empty_memory_and_holds_a_note():
    model = memtool.attach("deltamem", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    chat, prompt = model.backbone.chat, [{"role": "user", "content": "What is the capital of France?"}]
    ids = chat.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = model.backbone.model.generate(ids.to(model.backbone.device), do_sample=False, max_new_tokens=8)
    assert model.generate(prompt, max_new_tokens=8) == chat.decode(expected[0, ids.shape[1] :])

    memory = model.write(NOTE)
    stored = memory.tensors["recall.seen"].any(0).nonzero()[:, 0].tolist()
    assert set(stored) == set(chat.plain(f" {NOTE}"))  # nothing of the default system turn
    assert memory.sources[0].held > 0.9


@pytest.mark.real
def test_my_dog_is_not_my_cat_but_is_my_puppy():
    model = memtool.attach("deltamem", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", calibration_tokens=16)
    model.calibrate([model.encode(episode) for episode in model.builtin_episodes(1, 0)])

    def is_refused(told, asked):
        lookup = Lookup(model.write(f"My {told} is called Mivo.").tensors, model.recall.features.likeness)
        evidence = lookup.evidence(question := model.recall.words(f" What is my {asked} called?"))
        answer = (evidence.openings == model.backbone.chat.plain(" Mivo")[0]).nonzero()[0].tolist()
        return is_about_another(lookup, evidence, question, answer, model.backbone.chat)

    assert is_refused("cat", "dog") and is_refused("sister", "brother")
    assert not is_refused("cat", "cat") and not is_refused("puppy", "dog")
