# A pool of desktops behind HTTP, with GiGPO's credit for each turn. It needs the `constraints` extra.
# Start the machines first: python examples/desktop/server.py 5001 & python examples/desktop/server.py 5002
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, vision: {max_pixels: 147456}}
data: {train: desktop/tasks}
env:
  name: desktop/env.py:Desktop
  instances: [{url: "http://127.0.0.1:5001"}, {url: "http://127.0.0.1:5002"}]
  max_turns: 2
  timeout_reward: 0
algorithm: {preset: gigpo}
batch: {prompts_per_step: 2, group_size: 8}
sampling: {max_new_tokens: 24, constraint: {regex: ' ?(CLICK\(x=0\.[0-9]{2}, y=0\.[0-9]{2}\)|DONE\(\))'}}
optimizer: {lr: 1.0e-5}
run: {steps: 10}
