# A function as a tool, shown and called in the model's own format.
model: {name: Qwen/Qwen3-0.6B, lora: true}
data: {train: lockers/train.jsonl, eval: lockers/held_out.jsonl, chat_template_args: {enable_thinking: false}}
env: {tools: [lockers/tools.py:lookup], tool_format: native, max_turns: 3}
rewards: [{function: exact_match, args: {pattern: '\d+'}}]
optimizer: {lr: 1.0e-5}
run: {steps: 20}
