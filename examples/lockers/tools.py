"""A tool is a plain function. Run this file to write the tasks again."""

import json
import random
from pathlib import Path

NAMES = (  # noqa: SIM905
    "ada ben cara dan eva finn gus hana ivan jo kim leo mia ned olga pia ray sam tom una vic will yan zoe "
    "abe bea carl dora eli fay gil hugo ida jack kate lily max nora otto pam rosa seth tina val walt amy bob cleo"
).split()


def lookup(name: str) -> int:
    """The number of a person's locker.

    Args:
        name: The person's first name.
    """
    if name.lower() not in NAMES:
        raise ValueError("nobody has that name")
    return random.Random(name.lower()).randint(10, 99)


if __name__ == "__main__":
    milestones = [{"name": "looked up", "pattern": "^Result"}]
    for file, names in (("train", NAMES[:24]), ("held_out", NAMES[24:])):
        rows = (
            {"prompt": f"Find the locker of {name.title()}.", "answer": lookup(name), "milestones": milestones}
            for name in names
        )
        Path(__file__).with_name(f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
