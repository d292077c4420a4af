"""What lesson 06's cases and mistakes both use."""

BITS = ["load_in_4bit", "load_in_8bit"]
FOUR_BIT = ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"]
