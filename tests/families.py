"""Small chat templates that write each family's tags, tokenizers for them, and a model that says what it is told."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny_lm

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ note }}"
QWEN = (
    TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}<tool_call>\nCALL\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
XML_CALL = (
    "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
)
LLAMA = (
    TOOLS + "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}{{ '; ' if not loop.first }}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"
)
MISTRAL = (
    TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}{% if m.content is string %}{{ m.content }}"
    "{% else %}[THINK]{{ m.content[0]['thinking'] }}[/THINK]{{ m.content[1].text }}{% endif %}CALLS</s>"
    "{% elif m.role not in ['system', 'user', 'tool'] or (m.role == 'tool' and m.tool_call_id | length != 9) %}"
    "{{ raise_exception('bad role or id') }}{% else %}[INST]{{ m.tool_call_id }}{{ m.content }}[/INST]"
    "{% endif %}{% endfor %}"
)
ARGS_CALLS = (
    "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}"
)
LIST_CALLS = (
    "{% if m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
)
GEMMA = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}{% for k in v %}'
    '{{ "," if not loop.first }}{{ k }}:{{ show(v[k]) }}{% endfor %}{{ "}" }}{% else %}{{ v | tojson }}{% endif %}'
    "{% endmacro %}" + TOOLS + "{% for m in messages %}<|turn>{{ m.role }}{{ '\\n' }}"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}"
    "<tool_call|>{% endfor %}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
)
HARMONY = (
    TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json"
    "<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}"
    "{% elif loop.first or m.role in ['user', 'tool'] %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

QWEN_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
MISTRAL_TOKENS = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]"
FAMILIES = {  # The template, the special tokens from the end token on, and the other added tokens.
    "qwen": (QWEN.replace("CALL", "{{ c.function | tojson }}"), "<|im_end|> <|im_start|>", QWEN_TAGS),
    "qwen xml": (QWEN.replace("CALL", XML_CALL), "<|im_end|> <|im_start|>", QWEN_TAGS),
    "spelt tags": (QWEN.replace("CALL", "{{ c.function | tojson }}"), "<|im_end|> <|im_start|>", ""),
    "llama": (LLAMA, "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>", ""),
    "mistral": (MISTRAL.replace("CALLS", ARGS_CALLS), MISTRAL_TOKENS, ""),
    "unmarked think": (MISTRAL.replace("CALLS", ARGS_CALLS), MISTRAL_TOKENS.split(" [THINK]")[0], "[THINK] [/THINK]"),
    "mistral list": (MISTRAL.replace("CALLS", LIST_CALLS), MISTRAL_TOKENS, ""),
    "gemma": (GEMMA, '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>', ""),
    "gpt-oss": (HARMONY, "<|return|> <|start|> <|end|> <|channel|> <|message|> <|call|> <|constrain|>", ""),
}


def weather(city: str, days: int = 1):
    """Get the forecast.

    Args:
        city: Where.
        days: How far ahead.
    """


def new_tokenizer(family):
    """Every byte is a token, so a reply is cut at every possible place."""
    template, special, unmarked = FAMILIES[family]
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special.split())
    core.add_tokens(unmarked.split())
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special.split()[0], chat_template=template)


tokenizer_of = cache(new_tokenizer)


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def scripted_lm(family, *replies):
    """A tiny model whose best token is always the next one of `replies`, each of which holds its own end token."""
    tokenizer = tokenizer_of(family)
    lm = tiny_lm(tokenizer=tokenizer, max_position_embeddings=2048)
    script = iter(tokenizer.encode("".join(replies)))

    def favour_the_script(module, args, output):
        output.logits[:, -1, next(script)] += 1000

    lm.as_transformers().register_forward_hook(favour_the_script)
    return lm
