"""What several test modules need: tiny language models, and transformers' own answers."""

import os
from unittest import mock

import torch

import helpers
from helpers.backends.fast.backend import FastBackend
from helpers.course.tiny import llama3_tokenizer, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def tiny_lm(architecture="llama", tokenizer=None, **overrides):
    tokenizer = tokenizer or llama3_tokenizer()
    return helpers.LanguageModel(tiny_model(architecture, len(tokenizer), **overrides), tokenizer)


def tiny_fast_lm():
    return fast_copy(tiny_lm())


def fast_copy(lm):
    """The same model in our own decoder, on torch's ops so that nothing is compiled."""
    with mock.patch.dict(os.environ, DECODELAB_NATIVE="0"):
        backend = FastBackend.from_transformers(lm.as_transformers(), torch.device("cpu"), torch.float32)
    return helpers.LanguageModel.from_backend(backend, lm.tokenizer)


def save_tiny(folder, architecture="llama", tokenizer=None, **overrides):
    lm = tiny_lm(architecture, tokenizer, **overrides)
    lm.as_transformers().save_pretrained(folder)
    lm.tokenizer.save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def solo_generate(model, prompt_ids, max_new_tokens, end_ids, **options):
    """transformers' greedy reply to one prompt, without its end token."""
    ids = torch.tensor([prompt_ids], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=sorted(end_ids),
        pad_token_id=0,
        **options,
    )
    return [token for token in output[0, len(prompt_ids) :].tolist() if token not in end_ids]
