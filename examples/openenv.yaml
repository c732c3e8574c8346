# An OpenEnv server as the environment, with credit for each turn. It needs the `openenv` and `constraints` extras.
# Start the server first: python examples/guess/server.py 8000
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {train: guess/tasks.jsonl}
env: {name: "openenv:http://127.0.0.1:8000", workers: 4, max_turns: 4}
algorithm: {credit: return, gamma: 0.9}
batch: {prompts_per_step: 1, group_size: 16}
sampling: {max_new_tokens: 2, constraint: {regex: "[1-8]"}}
optimizer: {lr: 1.0e-5}
run: {steps: 20}
