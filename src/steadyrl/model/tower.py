"""The part of a vision model in front of its language model: image features, and where they go in a prompt."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import PreTrainedModel

from steadyrl.core.episodes import Prompt, TokenIds
from steadyrl.core.images import ImageRef
from steadyrl.model.cpu.host import host_bytes
from steadyrl.model.image_reader import ImageReader
from steadyrl.model.parts import tower_weights

CACHE_SHARE_OF_MEMORY = 1 / 8


class Tower:
    def __init__(self, model: PreTrainedModel, reader: ImageReader) -> None:
        self.reader = reader
        self._model: Any = model
        self._frozen = not any(weight.requires_grad for weight in tower_weights(model))
        self._rotates_in_3d = hasattr(model.base_model, "get_rope_index")
        self.is_seen_both_ways = model.config.model_type == "gemma3"  # an image's tokens also see its later ones
        # On the host, where a step's images fit even if the device is full.
        size_bytes = int(host_bytes() * CACHE_SHARE_OF_MEMORY)
        self._kept: LRUCache[str, Tensor] = LRUCache(size_bytes, getsizeof=lambda features: features.nbytes)

    def on(self, model: PreTrainedModel) -> "Tower":
        """For another copy of the model, with which it shares the features that it keeps."""
        other = copy.copy(self)
        other._model = model
        return other

    def embed(self, ids: Tensor, images: Sequence[ImageRef]) -> dict[str, Any]:
        """The language model's inputs for [rows, tokens] of ids whose image tokens show `images`, in order."""
        distinct = {image: self._features(image) for image in dict.fromkeys(images)}
        embedded = self._model.get_input_embeddings()(ids)
        first, *deeper = torch.cat([distinct[image] for image in images], dim=1).to(embedded)
        places = ids == self.reader.image_id
        inputs = {"inputs_embeds": embedded.masked_scatter(places[..., None], first)}
        return inputs | ({"visual_pos_masks": places, "deepstack_visual_embeds": deeper} if deeper else {})

    def positions(self, ids: TokenIds, images: Sequence[ImageRef]) -> Tensor | None:
        """[3, tokens], counted from 0, where images take positions by row and column."""
        if not (images and self._rotates_in_3d):
            return None
        row = torch.tensor([ids])
        grids = torch.stack([torch.as_tensor(self.reader.footprint(image).grid) for image in images])
        kinds = (row == self.reader.image_id).int()
        found: Tensor = self._model.base_model.get_rope_index(row, mm_token_type_ids=kinds, image_grid_thw=grids)[0]
        return found[-3:, 0]

    def stock_inputs(self, ids: Tensor, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """What the whole stock model needs beside these rows of ids."""
        if self._rotates_in_3d:
            self._model.base_model.rope_deltas = None  # left over from its last call
        if not any(prompt.images for prompt in prompts):
            return {}
        inputs = self.reader.pixels([prompt.images for prompt in prompts])
        for name in {"mm_token_type_ids", "token_type_ids"} & set(self.reader.processor.model_input_names):
            inputs[name] = (ids == self.reader.image_id).long()
        return {name: value.to(ids.device) for name, value in inputs.items()}

    def _features(self, image: ImageRef) -> Tensor:
        if not self._frozen:
            return self._encode(image)
        features = self._kept.get(image.digest)
        if features is None:
            features = self._kept[image.digest] = self._encode(image).cpu()
        return features

    def _encode(self, image: ImageRef) -> Tensor:
        """[1 + deep layers, image tokens, width]: the embeddings, then what Qwen3-VL adds after its first layers.

        One image at a time, so that its features never depend on its neighbours, even by rounding.
        """
        pixels = {name: value.to(self._model.device) for name, value in self.reader.pixels([[image]]).items()}
        output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        joined = (layer if isinstance(layer, Tensor) else torch.cat(list(layer)) for layer in layers)
        return torch.stack([layer.flatten(0, -2) for layer in joined])
