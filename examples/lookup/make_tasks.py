"""Writes the quickstart's tasks, each three facts and a question about one of them, and a few demonstrations."""

import json
import random
from pathlib import Path

NAMES = ["Ana", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo", "Mia", "Noor", "Omar"]
THINGS = ["apples", "books", "coins", "cards", "pens", "shells", "stamps", "keys"]


def make_task(draw: random.Random) -> dict[str, str]:
    names, counts, thing = draw.sample(NAMES, 3), draw.sample(range(10, 100), 3), draw.choice(THINGS)
    facts = " ".join(f"{name} has {count} {thing}." for name, count in zip(names, counts, strict=True))
    asked = draw.randrange(3)
    return {"prompt": f"{facts} How many {thing} does {names[asked]} have?", "answer": str(counts[asked])}


if __name__ == "__main__":
    draw = random.Random(0)
    for name, rows in (("train", 200), ("held_out", 48)):
        lines = (json.dumps(make_task(draw)) + "\n" for _ in range(rows))
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))
    tasks = [make_task(draw) for _ in range(8)]
    lines = (json.dumps({"prompt": task["prompt"], "completion": f"count={task['answer']};"}) + "\n" for task in tasks)
    Path(__file__).with_name("demonstrations.jsonl").write_text("".join(lines))
