"""Which part of a prompt is put to the memory."""

from memtool.data.chat_format import LastTurn
from memtool.data.text import POINTS_BACK
from memtool.deltamem.recall.text import cues
from memtool.deltamem.statements import asking, statements

_LONGEST = 320  # characters; a longer prompt is a task for the backbone
_FUNCTION_WORDS = {
    *cues("what who whom whose where when which why how many much is are was were be do does did has have had 's")
    + cues("i we you a an the of in on at to for from by with about and call name tell")
}


def questions_in(said: str) -> list[str]:
    """The sentences that ask, else the whole turn, as the head reads them. None if one of them is too long."""
    texts = [" " + " ".join(text.split()) for text in asking(said) or [said]]
    return [text for text in texts if cues(text)] if max(map(len, texts)) <= _LONGEST else []


def may_answer(turn: LastTurn, question: str, template: str) -> bool:
    """Whether the prompt itself may hold the answer, so that "I don't know" is not the memory's to say."""
    told = set(cues(statements(f"{turn.earlier}\n{turn.said}" if asking(turn.said) else turn.earlier)))
    topics = set(cues(question)) - _FUNCTION_WORDS
    return 2 * len(topics & told - {*cues(template)}) > len(topics) or (
        turn.follows_reply and bool(POINTS_BACK.search(question))
    )
