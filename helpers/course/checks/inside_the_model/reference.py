"""Lesson 03b's right answers."""

from helpers.course.plain_llama import decoder_layer, embed, forward_pass, gated_mlp, multi_head, one_head, rms_norm

__all__ = ["decoder_layer", "embed", "forward_pass", "gated_mlp", "multi_head", "one_head", "rms_norm"]
