"""A vision model's processor, set to the recipe's pixel limits: what an image costs in tokens, and its pixels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoProcessor, PreTrainedConfig

from steadyrl.core.errors import InputError, first_line
from steadyrl.core.images import ImageRef
from steadyrl.core.recipe import Vision

_PLACEHOLDER = re.compile(r"<.*(image|img|video|vision|row_\d+_col_\d+).*>|\[IMG.*\]", re.IGNORECASE)
_NOT_PIXELS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class ImageSizeError(ValueError):
    """The processor refuses an image of this shape."""


@dataclass(frozen=True)
class Footprint:
    text: str  # what the placeholder expands to
    grid: Tensor | None  # [3]: frames, rows and columns of patches, for multimodal rotary positions


class ImageReader:
    def __init__(self, processor: Any, config: PreTrainedConfig, limits: Vision) -> None:
        self.processor = processor
        self.placeholder: str = processor.image_token
        self.image_id: int = config.image_token_id
        added = processor.tokenizer.get_added_vocab()
        self.placeholder_ids = frozenset(
            {self.image_id, *(id_ for t, id_ in added.items() if _PLACEHOLDER.fullmatch(t))}
        )
        self._footprints: dict[tuple[int, int], Footprint] = {}
        if limits.max_pixels or limits.min_pixels:
            _limit_pixels(processor, config, limits)

    def footprint(self, image: ImageRef) -> Footprint:
        """It depends on the size alone, so checking a dataset processes one image of each size."""
        size = (image.width, image.height)
        if size not in self._footprints:
            tiled = {"return_row_col_info": True} if _cuts_tiles(self.processor) else {}
            try:
                pixels = self.processor.image_processor([[image.open()]], return_tensors="pt", **tiled)
                text = self.processor.replace_image_token(pixels, 0)
            except (ValueError, NotImplementedError) as error:
                raise ImageSizeError(
                    f"the model cannot take an image of {size[0]} x {size[1]}: {first_line(error)}"
                ) from None
            self._footprints[size] = Footprint(text, pixels.get("image_grid_thw", [None])[0])
        return self._footprints[size]

    def expand(self, text: str, images: Sequence[ImageRef]) -> str:
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(images):
            raise ValueError(
                f"it holds {self.placeholder} {len(rest)} times, for {len(images)} images. Remove it from the text, "
                "or give the images; if it is missing, the chat template does not show images."
            )
        return first + "".join(self.footprint(image).text + after for image, after in zip(images, rest, strict=True))

    def pixels(self, rows: Sequence[Sequence[ImageRef]]) -> dict[str, Tensor]:
        """What the stock model takes, beside the ids, for a batch with these images in its rows."""
        texts, images = [self.placeholder * len(row) for row in rows], [[one.open() for one in row] for row in rows]
        # Padding is a setting of the tokenizer, which another thread may be using while the next step is sampled.
        inputs = self.processor(text=texts, images=images, padding=len(rows) > 1, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name not in _NOT_PIXELS}

    def size_settings(self) -> dict[str, Any]:
        """The arguments that make another copy of the processor keep to the same limits."""
        images = self.processor.image_processor
        settings: dict[str, Any] = {"size": dict(images.size)}
        if _cuts_tiles(self.processor) and not images.do_image_splitting:
            settings |= {"do_image_splitting": False, "max_image_size": images.max_image_size}
            settings["image_seq_len"] = self.processor.image_seq_len
        return settings

    def save(self, folder: Path) -> None:
        """With the limits, so that the trained model is later shown images as it was in training."""
        self.processor.save_pretrained(folder)
        self.processor.image_processor.save_pretrained(folder)  # a video processor falls back on this file


def load_processor(name: str, config: PreTrainedConfig, hub_arguments: dict[str, Any]) -> Any:
    kind: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "video_processor" not in kind.get_attributes() or find_spec("torchvision"):
        return AutoProcessor.from_pretrained(name, **hub_arguments)

    class WithoutVideo(kind):  # type: ignore[misc]
        """Video processors need torchvision, and images do not."""

        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

        def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None) -> None:
            kind.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    WithoutVideo.__name__ = kind.__name__  # the name is saved
    return WithoutVideo.from_pretrained(name, **hub_arguments)


def _cuts_tiles(processor: Any) -> bool:
    return hasattr(processor.image_processor, "max_image_size")


def _limit_pixels(processor: Any, config: Any, limits: Vision) -> None:
    """The limits bound what the model sees, and not the file: SmolVLM would scale a small file up again."""
    images = processor.image_processor
    if hasattr(images, "merge_size") and images.size.shortest_edge and images.size.longest_edge:  # both are areas here
        unit_pixels = (images.patch_size * images.merge_size) ** 2
        most = limits.max_pixels or max(images.size.longest_edge, limits.min_pixels or 0)
        _refuse_below(unit_pixels, most)
        least = limits.min_pixels or min(images.size.shortest_edge, most)
        images.size = type(images.size)(shortest_edge=least, longest_edge=most)
    elif _cuts_tiles(processor):
        if limits.min_pixels:
            raise InputError("model.vision.min_pixels has no effect: this model scales every image up. Remove it.")
        unit, tile = config.vision_config.patch_size * config.scale_factor, config.vision_config.image_size
        _refuse_below(unit**2, limits.max_pixels or 0)
        edge = math.isqrt(limits.max_pixels or 0)
        if edge >= 2 * tile:
            edge = min(edge // tile * tile, images.size.longest_edge)
        else:
            edge = min(edge // unit * unit, tile)
            images.do_image_splitting, images.max_image_size = False, {"longest_edge": edge}
            processor.image_seq_len = (edge // unit) ** 2
        images.size = type(images.size)(longest_edge=edge)
    else:
        raise InputError(f"A {config.model_type} model has no pixel limits to set. Remove them from model.vision.")


def _refuse_below(token_pixels: int, max_pixels: int) -> None:
    if max_pixels < token_pixels:
        raise InputError(
            f"model.vision.max_pixels is {max_pixels}, below the {token_pixels} of one image token. "
            "It is an area: for 512 x 512, give 262144."
        )
