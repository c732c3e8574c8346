"""An agent on the openai client. It imports nothing of steadyrl, and runs against any OpenAI-compatible server."""

import re

from openai import OpenAI
from tools import NAMES, lookup

SYSTEM = """Goal: Find the locker of Tim.
Answer: lookup("Tim")

Goal: Find the locker of Sue.
Answer: lookup("Sue")"""


def run(task, endpoint):
    """Returns the reward: 1 for the right number, and 0.25 for having looked it up."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Goal: {task['prompt']}\nAnswer:"}]
    has_looked = False
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(3):
            reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message.content
            call = re.search(r'lookup\("(\w+)"\)', reply)
            if call is None:
                break
            is_known = call[1].lower() in NAMES
            has_looked |= is_known
            result = f"Result: {lookup(call[1])}" if is_known else "Nobody has that name."
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    return 1.0 if re.findall(r"\d+", reply) == [str(task["answer"])] else 0.25 * has_looked
