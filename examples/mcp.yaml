# The tools of an MCP server, which each worker starts for itself. It needs the `mcp` extra.
model: {name: Qwen/Qwen3-0.6B, lora: true}
data: {train: lockers/train.jsonl, eval: lockers/held_out.jsonl, chat_template_args: {enable_thinking: false}}
env:
  mcp: [{command: python, args: [lockers/mcp_server.py]}]
  max_turns: 3
  workers: 4
rewards: [{function: exact_match, args: {pattern: '\d+'}}]
optimizer: {lr: 1.0e-5}
run: {steps: 20}
