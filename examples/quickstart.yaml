# Teaches a 135M model to look a number up and say only that. It runs in a few minutes on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train: lookup/train.jsonl
  eval: lookup/held_out.jsonl
  system_prompt: Answer in one short sentence.
rewards: [lookup/reward.py:right_number]
algorithm: {preset: grpo}
batch: {prompts_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 12, temperature: 1.0}
optimizer: {lr: 1.0e-5, schedule: linear, final_lr_share: 0.2}
run: {steps: 25, seed: 0}
