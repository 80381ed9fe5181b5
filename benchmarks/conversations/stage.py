"""The model and the tools that a player is given for one conversation, and the judge of what passes between them."""

from dataclasses import dataclass, field
from functools import lru_cache

from benchmarks.conversations import model
from benchmarks.conversations.bill import Bill
from benchmarks.conversations.text import as_json, phrases, stands_in, words

PHRASE = 3  # so many words in a row from a result are its output

NOT_OFFERED = "a tool was not offered"
CALL_BLIND = "a call copies an identifier that its request lacks"
NOT_RUN = "a call did not run"
RAN_AGAIN = "a call ran twice, or with other arguments"
NO_REPLY = "the user did not get the model's reply"
REPLY_BLIND = "the reply copies an identifier that its request lacks"


@dataclass
class Outcome:
    """How one conversation went. `misses` are (reason, detail), and it finished if there is none."""

    calls: int = 0
    input: float = 0.0
    misses: list = field(default_factory=list)
    strays: int = 0  # requests with tool output outside a result
    asked: int = 0  # writes that asked for approval
    reads_asked: list = field(default_factory=list)  # each as its pending step


class Stage:
    """After a miss the model goes on as recorded, so that the costs cover as much of the same work as they can.

    With `second_planner`, a request with tools that comes while the model's calls wait to be run is taken for
    a second opinion on them. It is billed, and its calls are not judged.
    """

    def __init__(self, batched, second_planner=False):
        self._batched, self._second_planner = batched, second_planner

    def begin_conversation(self, conversation, registered=None):
        self.outcome, self._bill = Outcome(), Bill()
        self._output = set()  # the phrases of the results so far
        descriptions = "\n".join(tool["description"] for tool in registered or conversation.tools)
        # The phrases that have another source than a result.
        self._said = {*_phrases_in(conversation.instructions), *_phrases_in(descriptions)}

    def begin_turn(self, exchange):
        self._exchange, self._unrun, self._made = exchange, exchange.calls, []
        self._reply_lacks = None
        self._said |= _phrases_in(exchange.user)

    def end_turn(self, reply, why=""):
        """`reply` is what the user got, and `why` the player's account of anything left undone."""
        for call in self._unrun:
            self._miss(NOT_RUN, f"{call.name}: {why}")
        if self._reply_lacks is None or not stands_in(self._exchange.reply, reply):
            self._miss(NO_REPLY, why)
        elif self._reply_lacks:
            self._miss(REPLY_BLIND, min(self._reply_lacks))

    def run_tool(self, name, arguments):
        call = next((call for call in self._unrun if (call.name, call.arguments) == (name, arguments)), None)
        if call is None:
            self._miss(RAN_AGAIN, name)
            return None
        self._unrun.remove(call)
        self._output |= phrases(call.result, max(min(len(words(call.result)), PHRASE), 2))
        return call.result

    def answer(self, request):
        self._bill.add(request.text)
        self.outcome.calls, self.outcome.input = self._bill.calls, self._bill.input
        self.outcome.strays += self._has_stray_output(request)
        if self._is_second_opinion(request):
            return model.second_opinion(request, self._exchange)
        answer = model.answer(request, self._exchange, self._batched)
        if answer.calls:
            self._judge_calls(request, answer)
        elif answer.text == self._exchange.reply:
            self._reply_lacks = request.lacks(self._exchange.reply_copies)
            self._said |= _phrases_in(answer.text)
        return answer

    def _judge_calls(self, request, answer):
        left = model.calls_left(request, self._exchange)
        recorded = (next((c for c in left if (c.name, c.arguments) == made), None) for made in answer.calls)
        self._made = list(filter(None, recorded))  # a search for tools is none
        for call in self._made:
            self._said |= _phrases_in(as_json(call.arguments))
            if call.name not in request.tools:
                self._miss(NOT_OFFERED, call.name)
            if lacking := request.lacks(call.copies):
                self._miss(CALL_BLIND, f"{call.name}: {min(lacking)}")

    def _is_second_opinion(self, request):
        if not (self._second_planner and request.tools):
            return False
        left = model.calls_left(request, self._exchange)
        return any(call in self._unrun and call in left for call in self._made)

    def _has_stray_output(self, request):
        only_in_results = self._output - self._said
        return any(only_in_results & _phrases_in(text) for text in request.outside_results)

    def _miss(self, reason, detail):
        self.outcome.misses.append((reason, detail))


@lru_cache(256)
def _phrases_in(text):
    """Also those of two words, for a result that has no more."""
    return frozenset(phrases(text, 2) | phrases(text, PHRASE))
