"""Tiny random vision models with a byte-level tokenizer, and their inputs as plain transformers would make them."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from steadyrl.core.recipe_file import load_recipe
from tests.support.tiny import DELTA_NET_LAYERS, DEVICE, lengthen_memory

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
MERGES = [("a", "b"), ("ab", "c")]  # so that one text has several spellings in tokens
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 2048}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def _tokenizer(special):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", *special])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>")


@functools.cache
def vision_folder(family="idefics3", padding=3):
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tokenizer = _tokenizer(QWEN_TOKENS if family.startswith("qwen") else TILE_TOKENS)
    id_of, eos = tokenizer.convert_tokens_to_ids, tokenizer.eos_token_id
    text = _TEXT | {
        "vocab_size": len(tokenizer) + padding,
        "eos_token_id": eos,
        "bos_token_id": None,
        "pad_token_id": eos,
    }
    if family.startswith("qwen"):
        tower = _QWEN_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
        if family == "qwen3_vl":
            tower = _QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        rope = _ROPE
        if family == "qwen3_5":
            tower = _QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 16}
            text |= DELTA_NET_LAYERS
            rope = {"rope_parameters": _ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        ids = dict(zip(names, id_of(QWEN_TOKENS), strict=True))
        config = AutoConfig.for_model(family, text_config=text | rope, vision_config=tower, **ids)
        tokenizer.chat_template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
        tokenizer.save_pretrained(folder)
        size = {"shortest_edge": 64, "longest_edge": 1024}
        transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
    else:
        parts = {"text_config": text | {"model_type": "llama"}, "vision_config": _TOWER | {"image_size": 16}}
        template = TEMPLATE.replace("IMAGE", "<image>")
        if family == "llava":
            parts["vision_config"]["model_type"] = "clip_vision_model"
            config = AutoConfig.for_model(family, **parts, image_token_index=id_of("<image>"), vision_feature_layer=-1)
            images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
            options = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
            processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template, **options)
        else:
            config = AutoConfig.for_model(family, **parts, image_token_id=id_of("<image>"), pad_token_id=eos)
            sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
            images = transformers.Idefics3ImageProcessorPil(**sizes)
            processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
        processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # the default scale leaves attention almost uniform, which would hide a wrong position
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    lengthen_memory(model)
    model.save_pretrained(folder)
    return folder


def vision_recipe(family="idefics3", **sections):
    model = {"name": str(vision_folder(family)), "dtype": "float64", "device": DEVICE}
    if family == "qwen3_5":  # which is loaded for text alone unless the data or the recipe speaks of images
        model["vision"] = True
    return load_recipe(settings=[{"model": model, "data": "unused.jsonl", "rewards": ["regex"]}, sections])


class Stock:
    """The whole untouched model, called as reference.py calls one, on whichever images `show` was last given."""

    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float64).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._qwen = self.model.config.model_type.startswith("qwen")
        load = transformers.Qwen2VLImageProcessorPil if self._qwen else transformers.AutoProcessor
        self._processor = load.from_pretrained(folder)
        special = QWEN_TOKENS if self._qwen else [token for token in TILE_TOKENS if token != "<end_of_utterance>"]
        padding = range(len(self.tokenizer), self.model.config.get_text_config().vocab_size)
        self.placeholder_ids = [*self.tokenizer.convert_tokens_to_ids(special), *padding]

    def encode(self, text, images):
        """The ids, and the other inputs."""
        if not images:
            return self.tokenizer.encode(text), {}
        if not self._qwen:
            inputs = dict(self._processor(text=[text], images=[images], return_tensors="pt"))
            return inputs["input_ids"][0].tolist(), {k: v for k, v in inputs.items() if k.startswith("pixel")}
        inputs = dict(self._processor(images, return_tensors="pt"))
        first, *rest = text.split("<|image_pad|>")
        counts = (int(grid.prod()) // 4 for grid in inputs["image_grid_thw"])
        expanded = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        return self.tokenizer.encode(expanded), inputs

    def logprobs(self, turn, temperature=1.0):
        """From the prompt's ids as they are, since a transcript's are never made from its text."""
        _, inputs = self.encode(turn.prompt.text, [image.open() for image in turn.prompt.images])
        ids = torch.tensor([turn.prompt.ids + turn.sampled_ids])
        if self._qwen:
            self.model.model.rope_deltas = None
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].double()
        logits = self.model(input_ids=ids, use_cache=False, **inputs).logits[0, len(turn.prompt.ids) - 1 : -1]
        logits = logits.index_fill(1, torch.tensor(self.placeholder_ids), -torch.inf)
        return (logits / temperature).log_softmax(-1)[range(len(logits)), list(turn.sampled_ids)]
