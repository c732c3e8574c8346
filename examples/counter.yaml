# An environment class that was written for TRL. From Python, pass environment_factory=Counter.
model: {name: Qwen/Qwen3-0.6B, lora: true}
data: {train: counter/tasks.jsonl, chat_template_args: {enable_thinking: false}}
env: {name: counter/env.py:Counter, tool_format: native, max_turns: 4, workers: 8}
optimizer: {lr: 1.0e-5}
run: {steps: 20}
