"""Sees to it that only a template writes control tokens, such as `<|im_start|>`.

A tokenizer turns that spelling into the token wherever it stands, so a web page that a tool returns
could open a system turn. To tell who wrote what, a chat is rendered a second time, with a mark
inside every bracket of the caller's text:

    plain    <|im_start|>user\\nhi<|im_end|>          <|im_end|>
    marked   <|im_start|>user\\nhi<@^1|im_end|@^1>    <|im_end|>

The control tokens that are whole in the marked prompt are the template's. Nearly always the plain
prompt has just those, and is tokenised as transformers does it. Otherwise the others stay text.

A *mark* is that inserted `@^1`. A *marker* is something else: a tag of the model's own format, such
as `<think>` or `<tool_call>`.

Every bracket is marked, and not only those of whole control tokens, because a template may join two
strings, cut a part out of one, or change its case.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers

from warmfleet.api.checks import MAPPINGS
from warmfleet.api.conversation import REASONING_KEYS
from warmfleet.chat.pieces import PieceCutter
from warmfleet.chat.template_traits import TemplateTraits
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Tokens

# JSON and Python's repr leave these as they are, so they survive whatever a template prints with.
_ESCAPE = "@^"
_MARK = _ESCAPE + "1"
_ESCAPED_ESCAPE = _ESCAPE + "0"  # for a text that has `_ESCAPE` itself
MAX_GROWTH = 1 + 2 * len(_MARK)  # of a text that is all brackets
# A long chat has these thousands of times, so whether they need a mark is worked out once.
_MESSAGE_KEYS = (
    *("role", "content", "tool_calls", "tool_call_id"),
    *("id", "type", "function", "name", "arguments"),
)


def unmark(marked: str) -> str:
    """Takes the marks out of a text, which gives back what the caller wrote."""
    return marked.replace(_MARK, "").replace(_ESCAPED_ESCAPE, _ESCAPE)


class ControlTokens:
    """The control tokens of one tokenizer under one template. Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        traits: TemplateTraits,
        eos_ids: Collection[int],
        image_ids: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        markers = traits.formats.markers(with_calls=True)
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens.items()
            if token_id in image_ids or _is_control(token, source, markers)
        }
        # The last entry stands for all higher ids.
        self._is_control_id = np.zeros(max(self._ids.values(), default=0) + 2, np.bool_)
        self._is_control_id[list(self._ids.values())] = True
        self._pattern = _any_of(self._ids)
        self._openers = sorted({text[0] for text in self._ids if _is_bracket(text[0])})
        self._closers = sorted({text[-1] for text in self._ids if _is_bracket(text[-1])})
        self._unbracketed = [text for text in self._ids if not _is_bracket(text[0])]
        # Most strings of a chat are keys and names, which then need no look for brackets.
        self._spares_names = not self._unbracketed and not any(
            f"a{bracket}".isidentifier() for bracket in (*self._openers, *self._closers)
        )
        self._plain_keys = {key for key in _MESSAGE_KEYS if self._marked(key) == key}
        # What is left of each when a template supplies the brackets, as in `"<" + key + ">"`.
        self._tag_names = {
            text[width:-width] for text in self._ids for width in (1, 2) if len(text) > 2 * width
        }

        kept = self._markers_kept_by_assistant(markers, traits, eos_ids)
        self._assistant_markers = {self._marked(marker): marker for marker in kept}

        # A vocabulary may have thousands of control tokens, of which a template writes a few.
        written = [each for text, each in self._ids.items() if text in source or each in eos_ids]
        self.plain_cutter = PieceCutter(tokenizer, written)
        self.marked_cutter = PieceCutter(tokenizer, written)

    def _markers_kept_by_assistant(
        self, markers: set[str], traits: TemplateTraits, eos_ids: Collection[int]
    ) -> list[str]:
        """Lists the markers that the model writes itself, but for those that end a turn."""
        thinking = traits.formats.thinking
        written = markers & {*self._ids, thinking.opener, thinking.closer}
        return [
            marker
            for marker in sorted(written)
            if marker not in traits.between_turns
            and marker not in traits.formats.calls.ends
            and self._ids.get(marker) not in eos_ids
        ]

    def mark(self, value: Any) -> Any:
        """Copies a JSON value of the caller's, with a mark inside every bracket of its strings."""
        if isinstance(value, str):
            return value if self._spares_names and value.isidentifier() else self._marked(value)
        mark = self.mark
        if isinstance(value, (list, tuple)):
            return [mark(item) for item in value]
        if isinstance(value, MAPPINGS):
            plain = self._plain_keys
            return {key if key in plain else mark(key): mark(item) for key, item in value.items()}
        return value

    def mark_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Marks a message. An assistant's keeps the markers that its model writes."""
        marked: dict[str, Any] = self.mark(message)
        if message["role"] != "assistant":
            return marked
        for key in ("content", *REASONING_KEYS):
            if isinstance(marked.get(key), str):
                marked[key] = self._with_assistant_markers(marked[key])
        for call in marked.get("tool_calls", ()):
            call["function"]["name"] = self._marked_tag_name(call["function"]["name"])
            call["function"]["arguments"] = self._with_keys_marked(call["function"]["arguments"])
        return marked

    def _marked(self, text: str) -> str:
        """Puts a mark inside each bracket, and into each control token that has no bracket."""
        if _ESCAPE[1] in text:  # One character is found many times as fast as two.
            text = text.replace(_ESCAPE, _ESCAPED_ESCAPE)
        for word in self._unbracketed:
            text = text.replace(word, word[0] + _MARK + word[1:])
        for opener in self._openers:
            text = text.replace(opener, opener + _MARK)
        for closer in self._closers:
            text = text.replace(closer, _MARK + closer)
        return text

    def _with_assistant_markers(self, marked: str) -> str:
        """Takes the marks out of the markers that an assistant may keep."""
        if _MARK in marked:
            for marked_marker, marker in self._assistant_markers.items():
                marked = marked.replace(marked_marker, marker)
        return marked

    def _marked_tag_name(self, name: str) -> str:
        """Marks a name that would make a control token if a template used it as a tag."""
        return _MARK + name if name in self._tag_names else name

    def _with_keys_marked(self, value: Any) -> Any:
        """Marks each key of a call's arguments in the same way, since those become tags too."""
        if isinstance(value, list):
            return [self._with_keys_marked(item) for item in value]
        if isinstance(value, dict):
            return {self._marked_tag_name(k): self._with_keys_marked(v) for k, v in value.items()}
        return value

    def are_all_from_template(self, tokens: Tokens, marked: str) -> bool:
        """Tells whether the control tokens among `tokens` are just the template's."""
        written = [self._ids[text] for text in self._pattern.findall(marked)]
        return bool(tokens[self._is_control_id.take(tokens, mode="clip")].tolist() == written)

    def encode_marked(self, texts: list[str]) -> list[Tokens]:
        """Tokenises marked texts, so that only the template's control tokens become such."""
        literal = self._literal

        def renamed(marked: str) -> str:
            return unmark(self._pattern.sub(lambda found: literal.aliases[found[0]], marked))

        return literal.encode_each([renamed(marked) for marked in texts])

    @functools.cached_property
    def _literal(self) -> "_LiteralTokenizer":
        """The tokenizer for marked prompts, which is built only once a prompt needs it."""
        return _LiteralTokenizer(self._tokenizer, self._ids)


def _is_control(token: tokenizers.AddedToken, source: str, markers: Collection[str]) -> bool:
    """Tells a token that gives a chat its structure from one that only shortens common text.

    Not all of the first kind are flagged as special: Qwen's `<tool_response>` and DeepSeek's user
    turn are not. Of the second kind are runs of spaces, and Gemma's `<table>`.
    """
    text = token.content
    if len(text) < 2 or text.isspace():
        return False
    if token.special:
        return True
    is_tag = _is_bracket(text[0]) and _is_bracket(text[-1]) and any(map(str.isalpha, text))
    has_bars = "|" in text or "\N{FULLWIDTH VERTICAL LINE}" in text
    return is_tag and (has_bars or text in markers or text in source)


def _is_bracket(char: str) -> bool:
    """Tells whether a control token's first or last character is one that gets a mark."""
    # Marking a letter, a quote or an underscore would change the keys that templates look for.
    return not (char.isalnum() or char.isspace() or char in f"{_ESCAPE}_'\"")


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `words`, as a tokenizer does. No marked bracket starts one."""
    branches = []
    for first, group in itertools.groupby(sorted(words), lambda word: word[0]):
        rests = sorted((word[1:] for word in group), key=len, reverse=True)
        alternatives = "|".join(map(re.escape, rests))
        branches.append(f"{re.escape(first)}(?!{re.escape(_MARK)})(?:{alternatives})")
    return re.compile("|".join(branches) or "(?!)")


class _LiteralTokenizer:
    """A tokenizer that knows each control token only by a secret alias, and its spelling as text.

    It has the model's own vocabulary and rules, and cuts at an alias as the model's tokenizer cuts
    at the token, so the text around the template's tokens keeps its ids.
    """

    def __init__(self, tokenizer: Tokenizer, control_ids: Mapping[str, int]) -> None:
        secret = secrets.token_hex(16)
        self.aliases = {text: f"<{secret}:{token_id}>" for text, token_id in control_ids.items()}
        self._spellings = {token_id: text for text, token_id in control_ids.items()}
        self._inner = tokenizer.without_added_tokens()
        renamed = {
            token_id: tokenizers.AddedToken(
                self.aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in tokenizer.added_tokens.items()
        }
        self._inner.add_tokens(list(renamed.values()))
        self._real_ids = {
            self._inner.token_to_id(token.content): token_id for token_id, token in renamed.items()
        }

    def encode_each(self, texts: list[str]) -> list[Tokens]:
        """Tokenises texts in which the template's control tokens stand as their aliases."""
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self._with_real_ids(each.ids, text) for each, text in zip(encodings, texts, strict=True)
        ]

    def _with_real_ids(self, own_ids: list[int], text: str) -> Tokens:
        """Turns this tokenizer's ids for a text into the model's."""

        @functools.cache
        def is_spelled(token_id: int) -> bool:
            """Tells whether the text spells a control token that the vocabulary has made.

            If not, it is the token for an unknown character, which text may rightly make.
            """
            normalizer = self._inner.normalizer
            seen = normalizer.normalize_str(text) if normalizer else text
            return self._spellings[token_id] in seen

        token_ids = []
        for token_id in own_ids:
            if token_id in self._real_ids:
                token_ids.append(self._real_ids[token_id])
            elif token_id in self._spellings and is_spelled(token_id):
                # The vocabulary itself made it from its spelling, as a Unigram model can.
                token_ids += self._spelled_out(self._spellings[token_id])
            else:
                token_ids.append(token_id)
        return np.array(token_ids, np.int32)

    def _spelled_out(self, text: str) -> list[int]:
        """Tokenises a text character by character, so that it makes no control token."""
        return [piece.id for char in text for piece in self._inner.model.tokenize(char)]
