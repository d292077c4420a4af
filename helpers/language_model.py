"""The front door: prompts in, completions out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

from tqdm.auto import tqdm

from helpers.backends.hf.backend import TransformersBackend
from helpers.chat import Chat
from helpers.completion import Completion, Piece, Reply
from helpers.decoding.backend import Backend
from helpers.decoding.engine import DEFAULT_BATCH_SIZE, DEFAULT_TOKEN_BUDGET
from helpers.errors import UsageError, blaming
from helpers.options import DEFAULT_MAX_NEW_TOKENS, Options
from helpers.scoring import Score, score
from helpers.text.messages import Message, Prompt
from helpers.text.templates import Template
from helpers.text.token_ids import as_token_ids
from helpers.text_engine import TextEngine


class LanguageModel:
    """A transformers model and its tokenizer, neither of which is changed. Several threads may use it at once."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.backend: Backend = TransformersBackend(model)
        self.tokenizer = tokenizer

    @classmethod
    def from_backend(cls, backend: Backend, tokenizer: Any) -> Self:
        lm = cls.__new__(cls)
        lm.backend, lm.tokenizer = backend, tokenizer
        return lm

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | Sequence[int] = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] = (),
        stop_ids: Iterable[int] = (),
        seed: int | Sequence[int] | None = None,
        template: str | None = None,
        batch_size: int | None = None,
        draft: "str | LanguageModel | None" = None,
        *,
        logprobs: int | None = None,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        progress: bool = False,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        ignore_eos: bool = False,
        prompt_logprobs: int | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
    ) -> list[Completion]:
        """Complete each prompt: a string or token ids, continued as they are, or a list of messages.

        A prompt gets the same reply whatever its neighbours, its place in the list and the batch size.
        `max_new_tokens` and `seed` are one value, or one for each prompt. `draft` is "lookup" or a smaller model,
        whose guesses are checked several at a time. `progress` draws a bar of the finished prompts.

        `logprobs=k` reports each token's logprob and the best k tokens. `tools` and `template_args` go to the chat
        template. With a JSON `schema`, a `regex` or `choices`, a reply can stop only where it fits that constraint.
        `tool_choice` and `parallel_tool_calls` take OpenAI's values, and a grammar enforces a required or strict call.

        The frequency and presence penalties count only the reply's own tokens. `logit_bias` is {token id: number}.
        With `ignore_eos`, end tokens don't end a reply. `prompt_logprobs=k` is `logprobs=k` for the prompt's tokens.
        """
        prompts = _as_list_of_prompts(prompts)
        engine = self.engine(DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
        options = Options(
            self.backend,
            Template(self.tokenizer, template),
            stop,
            stop_ids,
            draft,
            logprobs=logprobs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_args=template_args,
            schema=schema,
            regex=regex,
            choices=choices,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            logit_bias=logit_bias,
            ignore_eos=ignore_eos,
            prompt_logprobs=prompt_logprobs,
        )
        replies = options.start_all(prompts, max_new_tokens, seed)

        # Longest first: neighbours then need little padding, and a call that is too big for the memory fails early.
        for reply in sorted(replies, key=lambda reply: -len(reply.request.prompt)):
            engine.enqueue(reply)
        with tqdm(total=len(replies), desc="Generating", unit="prompt") if progress else nullcontext() as bar:
            while engine.has_work:
                finished = [update.request for update in engine.step() if update.request.finish_reason]
                _raise_first_error(finished, replies)
                if bar is not None:
                    bar.update(len(finished))
        return [reply.completion() for reply in replies]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        *,
        seed: int | None = None,
        template: str | None = None,
        **options: Any,
    ) -> Iterator[Piece]:
        """Yield one reply in pieces, which join to the `.text` that `generate` gives with the same options."""
        checked = Options(self.backend, Template(self.tokenizer, template), **options)
        return self.engine().stream(checked.start(prompt, max_new_tokens, seed))

    def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        *,
        template: str | None = None,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[Score]:
        """Give the logprob of each continuation after the prompt, which is computed once.

        The prompt and a continuation are encoded as one text, and a token that spans their join is scored whole. After
        messages, a continuation is the start of the assistant's reply. An empty prompt means the start of a text.
        """
        chat_template = Template(self.tokenizer, template).using(tools, template_args)
        return score(self.backend, chat_template, prompt, continuations)

    def engine(self, batch_size: int = DEFAULT_BATCH_SIZE, token_budget: int = DEFAULT_TOKEN_BUDGET) -> TextEngine:
        """Make an engine that the caller drives with `add`, `abort` and `step`.

        `token_budget` is the most tokens that one step of the fast decoder feeds. A longer prompt takes several steps.
        """
        return TextEngine(self.backend, self.tokenizer, batch_size, token_budget)

    def chat(
        self,
        system: str | None = None,
        template: str | None = None,
        messages: Sequence[Message] | None = None,
        *,
        context_length: int | None = None,
        reply_room: int | None = None,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Chat:
        """Start a conversation that keeps its cache between turns, or resume one from its `messages`."""
        chat_template = Template(self.tokenizer, template).using(tools, template_args)
        return Chat(self.backend, chat_template, system, messages, context_length, reply_room)

    def as_transformers(self) -> Any:
        """Return an object that transformers' own `generate()` drives."""
        return self.backend.as_transformers()


def _as_list_of_prompts(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # Iterating would give the keys or column names.
        raise UsageError(
            f"generate takes a list of prompts, and got a {type(prompts).__name__}; pass a list of strings, "
            "or for a single message, write generate([[message]])."
        )
    if isinstance(prompts, str) or not isinstance(prompts, Iterable) or as_token_ids(prompts):
        raise UsageError("generate takes a list of prompts; for a single one, write generate([prompt]).")
    return list(prompts)


def _raise_first_error(finished: list[Reply], replies: list[Reply]) -> None:
    for reply in finished:
        if reply.error:
            with blaming(f"Row {replies.index(reply)}"):
                raise reply.error
