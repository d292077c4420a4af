"""The model that the samples are made with."""

import torch

from helpers.course.tiny import llama3_tokenizer, tiny_model


def save_tiny(folder):
    """In 16 bits, which halves the samples. It is loaded in fp32."""
    tokenizer = llama3_tokenizer()
    tiny_model("llama", len(tokenizer), max_position_embeddings=1024).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
