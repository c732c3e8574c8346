# Trains an agent that is written on the openai client. It runs in a few minutes on two CPU cores: pip install openai
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {train: lockers/train.jsonl, eval: lockers/held_out.jsonl}
env: {agent: lockers/agent.py:run, workers: 16}
batch: {prompts_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 12, temperature: 0.7}
optimizer: {lr: 1.0e-5, schedule: linear, final_lr_share: 0.2}
run: {steps: 15, seed: 0, save_every: 0}
