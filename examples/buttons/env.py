"""A screen of three coloured buttons, each with a letter. The model presses one by saying its letter."""

import random
import re
from itertools import permutations, product

from PIL import Image, ImageDraw, ImageFont

from steadyrl import Observation

COLOURS = {"red": (220, 40, 40), "green": (30, 160, 60), "blue": (40, 80, 220)}
LAYOUTS = list(product(permutations(COLOURS), permutations("ABC")))
HELD_OUT = random.Random(0).sample(LAYOUTS, 12)  # never shown in training


class Buttons:
    guidance = "Answer with that letter only."
    pattern = " ?[ABC]"

    def reset(self, task, seed):
        draw = random.Random(seed)
        held_out = task.get("screens") == "held-out"
        colours, letters = draw.choice([layout for layout in LAYOUTS if (layout in HELD_OUT) == held_out])
        self._right = letters[colours.index(task["colour"])]
        return Observation(image=screen(colours, letters, draw))

    def step(self, reply):
        if not (pressed := re.search(r"\b[ABC]\b", reply)):
            return Observation(unparseable=True)
        return Observation(reward=float(pressed[0] == self._right), done=True)

    def close(self):
        pass


def screen(colours, letters, draw):
    image = Image.new("RGB", (256, 256), "white")
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(40)
    for row, (colour, letter) in enumerate(zip(colours, letters, strict=True)):
        left, top = draw.randint(20, 70), 12 + 80 * row + draw.randint(0, 10)
        canvas.rounded_rectangle((left, top, left + 160, top + 62), 10, COLOURS[colour])
        canvas.text((left + 80, top + 31), letter, "white", font, anchor="mm")
    return image
