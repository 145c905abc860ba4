"""Follows a prompt's grammar as the engine would, and reads what it let through as detok would."""

from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer

from baton_detok.detokenizer import Detokenizer
from baton_shared.messages.detok import TextOptions
from baton_shared.tokenizer.grammar import wrap_for_grammars
from tests.support.checkpoints import END_TOKEN_ID, write_tokenizer
from tests.support.detok_jobs import detokenize, parsed
from tests.support.prompts import Prompts
from tests.support.tokenizer_folders import new_folder, tokenizer_of
from tests.support.tool_templates import MARKER_TOKENS

MARKER_KINDS = ["text", "tokens", "special tokens"]  # models have their markers in each of these ways


def marker_folder(path, kind="text"):
    write_tokenizer(new_folder(path))
    if kind != "text":
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(marker, special=kind != "tokens") for marker in MARKER_TOKENS])
        tokenizer.save(str(path / "tokenizer.json"))
    return path


class Model(Prompts):
    def __init__(self, path, **settings):
        super().__init__(path, **settings)
        self.tokenizer = tokenizer_of(path)
        self.wrapped = wrap_for_grammars(self.tokenizer, [END_TOKEN_ID], len(self.tokenizer.vocabulary.token_bytes))

    def prompt(self, chat):
        return self.tokenizer.vocabulary.decode(self.ids(chat))

    def read(self, prepared, ids, cuts=()):
        """(reasoning, content, calls) of an answer that the last of the ids ends."""
        detok = Detokenizer(self.tokenizer.vocabulary)
        return parsed(detokenize(detok, TextOptions(markup=prepared.markup), ids, cuts, finished=True)[0])

    def random_answer(self, prepared, rng):
        """Tokens that can end a value are drawn more often, or a string would seldom end."""
        matcher, ids = LLMatcher(self.wrapped, prepared.grammar), []
        vocabulary = self.tokenizer.vocabulary
        while not ids or ids[-1] not in (END_TOKEN_ID, *prepared.end_token_ids):
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            if len(allowed) > 100 and (closer := self._closer(matcher, prepared, rng)):
                ids += closer
                continue
            closers = [token for token in allowed if vocabulary.token_bytes[token] in b",]})"]
            ids.append(rng.choice(closers if closers and rng.random() < 0.3 else allowed))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        return self.read(prepared, ids)

    def _closer(self, matcher, prepared, rng):
        """At times, consume something that may end the free text that the grammar is in."""
        closers = ['"', "'"]
        if prepared.markup.reasoning:
            closers.append(prepared.markup.reasoning.closing)
        if arguments := getattr(prepared.markup.tool_format, "arguments", None):
            closers.append(getattr(arguments, "quote", "") or arguments.parameter.partition("$value")[2])
        ids = self.tokenizer.encode(rng.choice(closers), False)
        if rng.random() < 0.6 and matcher.validate_tokens(ids) == len(ids):
            assert matcher.consume_tokens(ids)
            return ids
        return None

    def answer(self, prepared, text):
        """What detok makes of the text, or None if the grammar does not allow it."""
        ids = [*self.tokenizer.encode(text, False), END_TOKEN_ID]
        allowed = not prepared.grammar or LLMatcher(self.wrapped, prepared.grammar, log_level=0).consume_tokens(ids)
        return self.read(prepared, ids) if allowed else None
