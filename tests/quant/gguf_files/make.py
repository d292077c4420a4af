"""Writes this folder's files with llama.cpp's own tools. It needs llama-cpp-python and sentencepiece.

Run `python -m tests.quant.gguf_files.make DIR`, where DIR is vendor/llama.cpp in llama-cpp-python's source package.
"""

import ctypes
import json
import sys
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import llama_cpp
import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from helpers.course.tiny import CHATML_TEMPLATE, tiny_model
from tests.backends.support import GEMMA3, LLAMA3_ROPE, PHI4, YARN

HERE = Path(__file__).parent
VOCAB_SIZE, NUM_TOKENS, NUM_LOGITS = 96, 40, 4
LINEAR = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 2.0}
SMALL = {"intermediate_size": 32}
GEMMA = SMALL | GEMMA3 | {"head_dim": 4, "query_pre_attn_scalar": 4, "layer_types": None, "num_hidden_layers": 6}
MODELS = {
    "llama": ("llama", "f16", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rope_parameters": LINEAR}),
    "llama3": ("llama", "bf16", SMALL | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", "f32", SMALL | {"sliding_window": None, "num_hidden_layers": 1}),
    "mistral3": ("mistral", "f16", SMALL | {"sliding_window": None}),
    "qwen2": ("qwen2", "f16", SMALL | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "f16", SMALL | {"head_dim": 16, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", "bf16", GEMMA | {"final_logit_softcapping": 3.0, "tie_word_embeddings": True}),
    "phi3": ("phi3", "f16", SMALL | {"sliding_window": 9}),
    "phi4": ("phi3", "f16", SMALL | PHI4),
    "smollm3": ("smollm3", "f16", SMALL | {"num_hidden_layers": 4}),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 8, "num_hidden_layers": 1}
"""K-quants need rows of 256 weights."""

PRE_TOKENIZERS = ["gpt-2", "smollm", "gpt-4o", "dbrx", "smaug-bpe", "llama-bpe", "tekken", "qwen2"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXTS = [
    "The cat's hat isn't there. I'M sure THEY'VE seen camelCase and HTTPServer names.",
    " In 2024, 1234567 cats paid 3.50 each:  12   apples",
    "def f(x):\n    return x / 2;\n\n\n\tpath = a;\n/b  \n",
    "Grüße, 你好 🦙 नमस्ते",
    "<|im_start|>user\nhello zebra<|im_end|>\n<|im_start|> <think>the end<|endoftext|> the",
    "  the   ",
]


def convert(folder, out, *options, pre=None):
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # The converter recognises a pre-tokenizer by a hash of some token ids, so it knows only published vocabularies.
    arguments = ["convert", str(folder), "--outfile", str(out), *options]
    with patch.object(sys, "argv", arguments), patch.object(TextModel, "get_vocab_base_pre", return_value=pre):
        convert_hf_to_gguf.main()


def quantize(source, out, kind):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.allow_requantize = getattr(llama_cpp, f"LLAMA_FTYPE_{kind}"), True
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(options)) == 0


def save_sentencepiece(folder, vocab_size, **options):
    lines = [" ".join(text.split()) for text in TEXTS[:2]] if vocab_size == VOCAB_SIZE else TEXTS[:3]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type="bpe", vocab_size=vocab_size,
            normalization_rule_name="identity", remove_extra_whitespaces=False, allow_whitespace_only_pieces=True,
            control_symbols=CONTROLS, **options,
        )  # fmt: skip
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": CHATML_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_byte_level(folder):
    """It is trained on uncut text, so that a wrong cut changes the ids. No merge leads to " zebra"."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(TEXTS[:4], trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet))
    saved = json.loads(core.to_str())
    saved["model"]["vocab"]["Ġzebra"] = core.get_vocab_size()
    core = Tokenizer.from_str(json.dumps(saved))
    core.add_special_tokens(CONTROLS)
    core.add_tokens(["<think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=CONTROLS[0], eos_token=CONTROLS[2])
    tokenizer.save_pretrained(folder)


def save_model(folder, model_type, vocab_size=VOCAB_SIZE, **settings):
    """The weights fit both fp16 and bf16, so that the conversion is lossless."""
    model = tiny_model(model_type, vocab_size, **deepcopy(settings), bos_token_id=1, eos_token_id=2)
    for weight in model.parameters():
        scale = 0.25 if weight.ndim > 1 and weight.shape[1] == 256 else 1  # A long row adds up more terms.
        weight.data = (scale * weight.data).half().bfloat16().float()
    model.save_pretrained(folder)
    return model


def llama_cpp_logits(file, ids, scratch):
    """llama.cpp rounds the activations unless the weights are in F32, so it first dequantizes the file."""
    quantize(file, scratch / "f32.gguf", "ALL_F32")
    peer = llama_cpp.Llama(str(scratch / "f32.gguf"), n_ctx=256, logits_all=True, type_k=0, type_v=0, verbose=False)
    peer.eval(ids.tolist())
    return torch.tensor(peer.scores[NUM_TOKENS - NUM_LOGITS : NUM_TOKENS])


def make_models(scratch, out):
    ids = torch.randint(VOCAB_SIZE, (NUM_TOKENS,), generator=torch.Generator().manual_seed(0))
    logits = {"input_ids": ids}
    for name, (model_type, kind, settings) in (MODELS | {"wide": ("llama", "f16", WIDE)}).items():
        model = save_model(scratch / name, model_type, **settings)
        save_sentencepiece(scratch / name, VOCAB_SIZE)
        if name == "mistral3":  # The text model of Mistral Small 3.
            config = json.loads((scratch / name / "config.json").read_text())
            config = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": config}
            config["text_config"].pop("architectures")
            (scratch / name / "config.json").write_text(json.dumps(config | {"model_type": "mistral3"}))
        convert(scratch / name, (scratch if name == "wide" else out) / f"{name}.gguf", "--outtype", kind)
        if name != "wide":
            logits[f"{name}/original"] = model(ids[None]).logits[0, -NUM_LOGITS:].detach()
    quantize(out / "llama.gguf", out / "llama-Q4_0.gguf", "MOSTLY_Q4_0")
    quantize(out / "llama.gguf", out / "llama-Q8_0.gguf", "MOSTLY_Q8_0")
    quantize(scratch / "wide.gguf", out / "wide-Q4_K_M.gguf", "MOSTLY_Q4_K_M")
    quantize(scratch / "wide.gguf", out / "wide-Q2_K.gguf", "MOSTLY_Q2_K")
    for file in sorted(out.glob("*.gguf")):
        logits[f"{file.stem}/llama.cpp"] = llama_cpp_logits(file, ids, scratch)
    save_file(logits, HERE / "logits.safetensors")
    (out / "split").mkdir(exist_ok=True)
    convert(scratch / "qwen3", out / "split/qwen3.gguf", "--split-max-tensors", "16", "--no-tensor-first-split")


def make_vocabularies(scratch, out):
    save_model(scratch / "bytes", "llama", 440)
    save_byte_level(scratch / "bytes")
    for pre in PRE_TOKENIZERS:
        convert(scratch / "bytes", out / f"{pre}.gguf", "--vocab-only", pre=pre)
    for name in ("llama", "phi3", "gemma3"):
        model_type, _, settings = MODELS[name]
        save_model(scratch / f"{name}-vocabulary", model_type, 400, **settings)
        symbols = ["<think>", "\n", "\n\n"] if name == "gemma3" else ["<think>"]
        save_sentencepiece(scratch / f"{name}-vocabulary", 390, byte_fallback=True, user_defined_symbols=symbols)
        convert(scratch / f"{name}-vocabulary", out / f"{name}.gguf", "--vocab-only", "--model-name", name)
    ids = {}
    for file in sorted(out.glob("*.gguf")):
        peer = llama_cpp.Llama(str(file), vocab_only=True, verbose=False)
        ids[file.stem] = [peer.tokenize(text.encode(), add_bos=True, special=True) for text in TEXTS]
    (HERE / "tokens.json").write_text(json.dumps({"texts": TEXTS, "ids": ids}) + "\n")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for make, folder in [(make_models, HERE / "models"), (make_vocabularies, HERE / "vocabularies")]:
        folder.mkdir(exist_ok=True)
        with TemporaryDirectory() as scratch:
            make(Path(scratch), folder)
