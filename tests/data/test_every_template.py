"""Random chats with a unique word in each part, under every template in trl's package.

The oracle is the decoded row: a word is rendered if it is in the tokens, and trained if it is in the targets.
"""

import itertools
import random

import pytest

from horizon.data.encode import Encoder
from horizon.data.row import Record
from horizon.data.shapes import RowSchema
from horizon.errors import UsageError
from tests.data.samples import STOCK, arguments, assistant, stock, tokenizer, trained, user

CHATS_PER_TEMPLATE = 6


class RandomChat:
    def __init__(self, generator, plain):
        self._generator, self._numbers = generator, itertools.count(100)
        self.parts = []
        """Each word, with its message's number (0 in the tools), whether it is to be trained, and if it reasons."""
        self.messages = []
        self.row = {"messages": self.messages}
        if not plain and generator.random() < 0.4:
            role = generator.choice(["system", "system", "developer"])
            self.messages.append({"role": role, "content": self._text(False)})
        for _ in range(generator.randint(1, 3)):
            self.messages.append(user(self._text(False)))
            if not plain and generator.random() < 0.3:
                self._add_calls()
            self.messages.append(assistant(self._text(True)) if plain else self._reply(with_text=True))

    def _word(self, wanted, *, reasoning=False, message=None):
        word = f"w{next(self._numbers)}q"
        self.parts.append((word, len(self.messages) + 1 if message is None else message, wanted, reasoning))
        return word

    def _text(self, wanted, **options):
        return self._word(wanted, **options) + self._generator.choice(["", ".", ' "é"\n\n1 < 2', " <b>x</b>"])

    def _reply(self, *, with_text, wanted=None):
        wanted = self._generator.random() < 0.85 if wanted is None else wanted
        reply = assistant(self._text(wanted) if with_text else "") | ({} if wanted else {"weight": 0})
        style = self._generator.choice([None, None, None, "inline", "reasoning_content", "thinking"])
        if style == "inline":
            reply["content"] = f"<think>\n{self._text(wanted, reasoning=True)}\n</think>\n\n{reply['content']}"
        elif style:
            reply[style] = self._text(wanted, reasoning=True)
        return reply

    def _add_calls(self):
        reply = self._reply(with_text=self._generator.random() < 0.3, wanted=True)
        reply["tool_calls"] = [
            {
                "type": "function",
                "id": f"call00{next(self._numbers)}",
                "function": {"name": "f", "arguments": {"city": self._text(True), self._word(True): 3}},
            }
            for _ in range(self._generator.choice([1, 1, 2]))
        ]
        self.messages.append(reply)
        for call in reply["tool_calls"]:
            self.messages.append(
                {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": self._text(False)}
            )
        if "tools" not in self.row and self._generator.random() < 0.7:
            schema = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
            function = {"name": "f", "description": self._word(False, message=0), "parameters": schema}
            self.row["tools"] = [{"type": "function", "function": function}]


@pytest.mark.parametrize("name", STOCK)
def test_each_part_is_rendered_and_rightly_masked_or_reported(name):
    tok, generator = tokenizer(stock(name)), random.Random(name)
    encoder = Encoder(arguments(max_length=None), tok, None)
    for number in range(CHATS_PER_TEMPLATE):
        chat = RandomChat(generator, plain=not number)
        try:
            encoded = encoder(Record(chat.row, "here"), RowSchema())
        except UsageError as error:
            assert number and str(error).startswith("here: ") and "template" in str(error)
            continue
        if not encoded.rows:
            assert not any(wanted for _, _, wanted, _ in chat.parts)
            continue
        text, targets = tok.decode(encoded.rows[0].input_ids), "\n".join(trained(tok, encoded.rows[0]))
        wrong = [part for part in chat.parts if part[0] not in text or (part[0] in targets) != part[2]]
        places = {
            0 if "`tools`" in each.problem else int(each.detail.split()[1].rstrip(",")) for each in encoded.findings
        }
        assert places == {message for _, message, _, _ in wrong}, (chat.row, encoded.findings)
        last = len(chat.messages)
        refused = any(wanted and (message == last or not reasoning) for _, message, wanted, reasoning in wrong)
        assert any(each.refuses for each in encoded.findings) == refused, (chat.row, encoded.findings)
        assert number or not wrong


@pytest.mark.parametrize("name", STOCK)
def test_only_gpt_oss_ends_a_turn_with_a_token_that_must_not_stop_a_reply(name):
    template = Encoder(arguments(), tokenizer(stock(name)), None).usual_template
    assert set(template.ends) - set(template.stops) == ({"<|end|>"} if name.startswith("gptoss") else set())
