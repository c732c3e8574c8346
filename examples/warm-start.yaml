# No prompt describes the form that earns a reward, so GRPO alone never finds it. Eight demonstrations teach the form,
# and RL then teaches the model to get the number right. It runs in a few minutes on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {train: lookup/train.jsonl, eval: lookup/held_out.jsonl}
warm_start: {data: lookup/demonstrations.jsonl, steps: 6, lr: 5.0e-5}
rewards: [lookup/reward.py:right_record]
batch: {prompts_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 12}
optimizer: {lr: 1.0e-5, schedule: linear, final_lr_share: 0.2}
run: {steps: 25, seed: 0}
