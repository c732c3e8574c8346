# SmolLM2-135M learns from SmolLM2-360M's opinion of its own tokens. It runs in a few minutes on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct, use_rewards: false}
data:
  train: lookup/train.jsonl
  eval: lookup/held_out.jsonl
  system_prompt: Answer in one short sentence.
rewards: [lookup/reward.py:right_number]  # only to measure the result
algorithm: {averaging: token}
batch: {prompts_per_step: 8, group_size: 4}
sampling: {max_new_tokens: 12}
optimizer: {lr: 2.0e-5, schedule: linear, final_lr_share: 0.2}
run: {steps: 25, seed: 0}
